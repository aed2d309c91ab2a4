package mesh

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/testenv"
)

// A fleet has an entry for each port. Port R of host H has the address 10.R.0.H.
type fleet struct {
	entries []string
	cards   []*card
}

func newFleet(hosts, rails int) (f fleet) {
	for h := range hosts {
		c := &card{Host: fmt.Sprint("node", h), Ports: make([]cardPort, rails)}
		for rail := range rails {
			c.Entries = append(c.Entries, fmt.Sprintf("10.%d.0.%d", rail, h))
		}
		c.Self = c.Entries[0]
		f.entries, f.cards = append(f.entries, c.Entries...), append(f.cards, c)
	}
	return f
}

// watchers returns how many hosts probe each entry.
func (f fleet) watchers(d *directory) map[string]int {
	subnetOf := func(entry string) netip.Prefix { return netip.MustParsePrefix(entry + "/16").Masked() }
	counts := make(map[string]int)
	for _, c := range f.cards {
		r := newRing(f.entries, c.Entries, c.Self, subnetOf)
		probed, _ := r.walk(func(entry string) (*card, string) { return d.cardOf(entry, r.isListed) })
		for _, entry := range probed {
			counts[entry]++
		}
	}
	return counts
}

func TestEveryPortHasItsWatchersInAListOfPorts(t *testing.T) {
	for hosts, want := range map[int]int{16: 15, maxPeers + 1: maxPeers, 80: sampleSize} {
		f, d := newFleet(hosts, 4), &directory{records: make(map[string]*record)}
		watchers := f.watchers(d)
		for _, entry := range f.entries {
			testenv.Equal(t, "the watchers of a port with no card", watchers[entry], want)
		}
		for _, c := range f.cards {
			for _, entry := range c.Entries {
				d.records[entry] = &record{card: c}
			}
		}
		watchers = f.watchers(d)
		testenv.Equal(t, "the hosts that are probed", len(watchers), hosts)
		for _, c := range f.cards {
			testenv.Equal(t, "the watchers of a host", watchers[c.Self], want)
		}
	}
}

func TestPortsArePairedBySubnetAndThenByName(t *testing.T) {
	for _, c := range []struct{ name, own, theirs, want string }{
		{"names that are swapped", "a=10.0.0.1 b=10.1.0.1", "a=10.1.0.2 b=10.0.0.2", "a-b b-a"},
		{"one subnet", "a=10.0.0.1 b=10.0.0.3", "b=10.0.0.4 a=10.0.0.2", "a-a b-b"},
		{"routed", "a=10.0.0.1 b=10.1.0.1", "b=10.1.9.2 a=10.0.9.2", "a-a b-b"},
		{"routed, with other names", "a=10.0.0.1 b=10.1.0.1", "c=10.0.9.2 d=10.1.9.2", "a-c b-d"},
		{"a rail that the peer lacks", "a=10.0.0.1 b=10.1.0.1", "b=10.1.9.2", "b-b"},
		{"another family", "a=10.0.0.1", "a=2001:db8::2", ""},
	} {
		var own []host.Endpoint
		for text := range strings.FieldsSeq(c.own) {
			name, addr, _ := strings.Cut(text, "=")
			own = append(own, host.Endpoint{Device: name, Port: 1, Addrs: []netip.Prefix{netip.MustParsePrefix(addr + "/24")}})
		}
		to := peer{entry: "peer", card: new(card)}
		for text := range strings.FieldsSeq(c.theirs) {
			name, addr, _ := strings.Cut(text, "=")
			to.card.Ports = append(to.card.Ports, cardPort{Device: name, Addrs: []netip.Addr{netip.MustParseAddr(addr)}})
		}
		var got []string
		for _, pair := range pairPorts(own, to) {
			got = append(got, pair.device+"-"+pair.peerDevice)
		}
		testenv.Equal(t, c.name, strings.Join(got, " "), c.want)
	}
}

// openDesk serves a card on loopback until the test ends.
func openDesk(t *testing.T, c *card) (*desk, netip.AddrPort) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	d := new(desk)
	d.card.Store(c)
	var server sync.WaitGroup
	server.Go(func() { d.serve(t.Context(), listener) })
	t.Cleanup(server.Wait)
	return d, netip.MustParseAddrPort(listener.Addr().String())
}

func TestABadCardIsRefusedAndTheLastGoodOneIsKept(t *testing.T) {
	t.Parallel()
	d, at := openDesk(t, &card{Host: "node02"})
	var r record
	ask := func(ctx context.Context) { r.ask(ctx, []netip.Addr{at.Addr()}, at.Port()) }
	ask(t.Context())
	testenv.Must(t, r.err)
	for name, bad := range map[string]*card{
		"no card":            nil,
		"too many ports":     {Ports: make([]cardPort, maxCardPorts+1)},
		"too long":           {Host: strings.Repeat("x", maxCardBytes)},
		"a name with spaces": {Ports: []cardPort{{Device: "a b"}}},
		"a loopback address": {Ports: []cardPort{{Device: "a", Addrs: []netip.Addr{loopback}}}},
	} {
		d.card.Store(bad)
		ask(t.Context())
		testenv.Equal(t, name+" is refused", r.err != nil, true)
		testenv.Equal(t, "the host", r.card.hostName("entry"), "node02")
	}
	testenv.Equal(t, "a name with a quote", (&card{Host: `a"b`}).hostName("entry"), "entry")
}

func TestIdleCallersKeepNobodyFromTheDesk(t *testing.T) {
	t.Parallel()
	_, at := openDesk(t, &card{Host: "node02"})
	for range maxCallers + 1 {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", at.String())
		testenv.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
	}
	_, err := fetchCard(t.Context(), at)
	testenv.Must(t, err)
}

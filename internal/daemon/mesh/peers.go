package mesh

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// A peer has its addresses, or else why it has none.
type peer struct {
	entry string
	addrs []netip.Addr
	err   error
	// card is nil unless the peer has told its ports. rank is the peer's place after this node in the ring, from 0.
	card *card
	rank int
}

// A chooser finds this node and its peers among the entries, and looks each name up only now and then.
type chooser struct {
	networks  []netip.Prefix
	answers   map[string]answer
	directory directory

	// entries and subnets are those of which the ring was made. places has the index of each entry.
	subnets map[netip.Addr]netip.Prefix
	entries []string
	places  map[string]int
	ring    ring
	expires time.Time
	// chosen has the entries that are probed.
	chosen []string
}

type answer struct {
	addrs   []netip.Addr
	err     error
	expires time.Time
}

const answerLife, failureLife = time.Minute, 5 * time.Second

func (c *chooser) isOwn(addr netip.Addr) bool { return c.subnets[addr].IsValid() || addr.IsLoopback() }

// follow finds this node in the list, and makes the ring.
func (c *chooser) follow(ctx context.Context, entries []string, subnets map[netip.Addr]netip.Prefix) {
	isSameList := slices.Equal(entries, c.entries)
	if isSameList && maps.Equal(subnets, c.subnets) && time.Now().Before(c.expires) {
		return
	}
	if !isSameList && !haveSameHosts(entries, c.entries) {
		c.directory.doubt()
	}
	c.entries, c.subnets, c.expires = entries, subnets, time.Now().Add(10*answerLife)
	// If no entry is in the networks, the list has management addresses. The peers then tell their ports, as they do for names.
	if inside := slices.DeleteFunc(slices.Clone(entries), c.isOtherNetwork); len(inside) > 0 {
		entries = inside
	}
	c.places = make(map[string]int, len(entries))
	for i, entry := range entries {
		c.places[entry] = i
	}
	self, _ := os.Hostname()
	own := c.findOwn(ctx, entries, self)
	if len(own) > 0 {
		self = own[0]
	}
	c.ring = newRing(entries, own, self, c.subnetOf)
}

func (c *chooser) subnetOf(entry string) (found netip.Prefix) {
	for _, subnet := range c.subnets {
		if slices.ContainsFunc(c.answers[entry].addrs, subnet.Contains) && (!found.IsValid() || subnet.Compare(found) > 0) {
			found = subnet
		}
	}
	return found
}

// choose returns the peers in the order of the list. A software device cannot choose a port, so each entry is then a peer.
func (c *chooser) choose(ctx context.Context, isSoftware bool) (peers []peer) {
	cardOf := func(entry string) (*card, string) {
		if isSoftware {
			return nil, entry
		}
		return c.directory.cardOf(entry, c.ring.isListed)
	}
	_, consulted := c.ring.walk(cardOf)
	c.resolve(ctx, consulted)
	wanted := make(map[string][]netip.Addr, len(consulted))
	for _, entry := range consulted {
		wanted[entry] = within(c.answers[entry].addrs, c.networks)
		if len(wanted[entry]) == 0 {
			wanted[entry] = c.answers[entry].addrs
		}
	}
	maps.DeleteFunc(c.answers, func(entry string, _ answer) bool {
		_, isWanted := wanted[entry]
		return !isWanted && !slices.Contains(c.ring.own, entry)
	})
	c.directory.update(ctx, wanted)
	c.chosen, _ = c.ring.walk(cardOf)
	for _, entry := range c.chosen {
		// The new cards can lead to further entries, which wait for the next refresh.
		if a, isResolved := c.answers[entry]; isResolved && !slices.ContainsFunc(a.addrs, c.isOwn) {
			peers = append(peers, c.peerAt(entry, len(peers)))
		}
	}
	slices.SortFunc(peers, func(a, b peer) int { return c.places[a.entry] - c.places[b.entry] })
	return peers
}

// peerAt keeps only those addresses and entries of the peer's card that this node may use.
func (c *chooser) peerAt(entry string, rank int) peer {
	a := c.answers[entry]
	p := peer{entry: entry, addrs: within(a.addrs, c.networks), err: a.err, rank: rank}
	if len(a.addrs) > 0 && len(p.addrs) == 0 {
		p.err = fmt.Errorf("%s has no address in %v", entry, c.networks)
	}
	if given, _ := c.directory.cardOf(entry, c.ring.isListed); given != nil {
		p.card = &card{Host: given.Host, Ports: slices.Clone(given.Ports)}
		for i := range p.card.Ports {
			port := &p.card.Ports[i]
			port.Addrs = slices.DeleteFunc(within(port.Addrs, c.networks), c.isOwn)
			if !c.ring.isListed[port.Entry] {
				port.Entry = ""
			}
		}
	}
	return p
}

// entryAt returns this node's entry that has one of the addresses. It is empty if there is none.
func (c *chooser) entryAt(addrs []netip.Addr) string {
	for _, entry := range c.ring.own {
		if slices.ContainsFunc(c.answers[entry].addrs, func(addr netip.Addr) bool { return slices.Contains(addrs, addr) }) {
			return entry
		}
	}
	return ""
}

// staleAddress returns an error if a peer is probed at an address that its name may no longer have.
func (c *chooser) staleAddress() error {
	for _, entry := range c.chosen {
		if a := c.answers[entry]; a.err != nil && len(a.addrs) > 0 {
			return fmt.Errorf("%w, so its last address is in use", a.err)
		}
	}
	return nil
}

func (c *chooser) isOtherNetwork(entry string) bool {
	addr, err := netip.ParseAddr(hostOf(entry))
	return err == nil && len(within([]netip.Addr{addr}, c.networks)) == 0
}

// hostOf leaves out the user that an entry may have for ssh.
func hostOf(entry string) string { return entry[strings.IndexByte(entry, '@')+1:] }

// findOwn returns the entries that lead to this node. In a long list it looks every name up only if the addresses and the names
// that contain the host's name do not give exactly one entry.
func (c *chooser) findOwn(ctx context.Context, entries []string, hostname string) []string {
	ownAmong := func(candidates []string) []string {
		c.resolve(ctx, candidates)
		return slices.DeleteFunc(slices.Clone(candidates), func(entry string) bool {
			return entry != hostname && !slices.ContainsFunc(c.answers[entry].addrs, c.isOwn)
		})
	}
	if len(entries) > maxPeers+1 {
		short, _, _ := strings.Cut(strings.ToLower(hostname), ".")
		likely := slices.DeleteFunc(slices.Clone(entries), func(entry string) bool {
			_, notAddr := netip.ParseAddr(hostOf(entry))
			_, rest, hasName := strings.Cut(strings.ToLower(hostOf(entry)), short)
			return notAddr != nil && (!hasName || strings.IndexAny(rest, "0123456789") == 0)
		})
		if own := ownAmong(likely); len(own) == 1 {
			return own
		}
	}
	return ownAmong(entries)
}

// resolve renews the answers that are old, within a few seconds in all. A name that cannot be looked up keeps its last addresses.
func (c *chooser) resolve(ctx context.Context, entries []string) {
	const atOnce = 16
	ctx, cancel := context.WithTimeout(ctx, 2*lookUpLimit)
	defer cancel()
	due := slices.DeleteFunc(slices.Clone(entries), func(entry string) bool { return time.Now().Before(c.answers[entry].expires) })
	fresh := make([]answer, len(due))
	var lookers errgroup.Group
	lookers.SetLimit(atOnce)
	for i, entry := range due {
		if addr, err := netip.ParseAddr(hostOf(entry)); err == nil {
			fresh[i].addrs = []netip.Addr{addr.Unmap()}
			continue
		}
		lookers.Go(func() error {
			fresh[i].addrs, fresh[i].err = lookUp(ctx, hostOf(entry))
			return nil
		})
	}
	_ = lookers.Wait() // Each answer has its own error.
	for i, entry := range due {
		a, life := fresh[i], answerLife
		if a.err != nil {
			a.addrs, life = c.answers[entry].addrs, failureLife
		}
		a.expires = time.Now().Add(life)
		c.answers[entry] = a
	}
}

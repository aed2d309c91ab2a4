package mesh

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/rpc"
)

const (
	// askLimit is how long one refresh waits for the cards that it has asked for.
	askLimit = time.Second
	// A card is asked for about every cardLife. While a probe of its host is down, it is asked for about every troubledCardLife.
	cardLife, troubledCardLife = 3 * time.Minute, 6 * time.Second
)

// A directory keeps the last card that each entry has given. It belongs to the goroutine that refreshes.
type directory struct {
	// port is that of the peers' desks. If it is 0, nobody is asked.
	port    uint16
	records map[string]*record
	// mentioned has, for each entry that any card lists, that card.
	mentioned map[string]*card
	// troubled has the entries of which a probe is down, and ownPorts is how many ports this node has.
	troubled map[string]bool
	ownPorts int
}

type record struct {
	card *card
	// err is why the latest question had no answer.
	err error
	// failures counts the questions that had no answer. It chooses the next address to try.
	failures int
	// pause is the wait before the next question while the card is missing or doubtful. It doubles each time.
	pause time.Duration
	// askedAt and spread say when the next question is due. The spread differs among the records, so that their questions do not bunch.
	askedAt     time.Time
	spread      float64
	wasTroubled bool
}

// cardOf returns the card of the host behind an entry, and the entry that gives that host its place in the ring.
// The card is nil if it is not known.
func (d *directory) cardOf(entry string, isListed map[string]bool) (c *card, seat string) {
	c = cmp.Or(d.givenBy(entry), d.mentioned[entry])
	if c == nil || c.Self == entry || !isListed[c.Self] {
		return c, entry
	}
	seat = c.Self
	c = cmp.Or(d.givenBy(seat), c) // The card of the seat is asked for most often.
	if c.Self != seat || !slices.Contains(c.Entries, entry) {
		return nil, entry
	}
	return c, seat
}

func (d *directory) givenBy(entry string) *card {
	if r := d.records[entry]; r != nil {
		return r.card
	}
	return nil
}

// errorOf returns why an entry has never given a card, or nil.
func (d *directory) errorOf(entry string) error {
	if r := d.records[entry]; r != nil && r.card == nil {
		return r.err
	}
	return nil
}

// doubt makes every card due soon. It is for a new list, in which a host may have other entries.
func (d *directory) doubt() {
	for _, r := range d.records {
		r.pause, r.wasTroubled = 0, true
	}
}

func (d *directory) isDue(entry string, r *record) bool {
	life := cardLife
	if r.card == nil || len(r.card.Ports) != d.ownPorts || !slices.Contains(r.card.Entries, entry) { // The host may still be starting.
		life = r.pause
	}
	if d.troubled[entry] || r.wasTroubled {
		life = min(r.pause, troubledCardLife)
	}
	return time.Since(r.askedAt).Seconds() >= r.spread*life.Seconds()
}

// update asks for each card that is due, and forgets the entries that are not in wanted. wanted has the addresses of each entry.
func (d *directory) update(ctx context.Context, wanted map[string][]netip.Addr) {
	const atOnce = 64
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	maps.DeleteFunc(d.records, func(entry string, _ *record) bool { return wanted[entry] == nil })
	var askers errgroup.Group
	askers.SetLimit(atOnce)
	for entry, addrs := range wanted {
		if d.records[entry] == nil {
			d.records[entry] = new(record)
		}
		if r := d.records[entry]; d.port != 0 && len(addrs) > 0 && d.isDue(entry, r) {
			r.wasTroubled = d.troubled[entry]
			askers.Go(func() error {
				if ctx.Err() == nil { // Otherwise the card is still due at the next refresh.
					r.ask(ctx, addrs, d.port)
				}
				return nil
			})
		}
	}
	_ = askers.Wait() // Each record has its own error.
	d.mentioned = make(map[string]*card)
	for _, r := range d.records {
		if r.card != nil {
			for _, entry := range r.card.Entries {
				d.mentioned[entry] = r.card
			}
		}
	}
}

// ask tries one address of the host. After a failure it tries the next, so one dead rail does not hide the card.
func (r *record) ask(ctx context.Context, addrs []netip.Addr, port uint16) {
	if r.card != nil {
		for _, p := range r.card.Ports {
			addrs = slices.Concat(addrs, p.Addrs[:min(len(p.Addrs), 1)])
		}
	}
	c, err := fetchCard(ctx, netip.AddrPortFrom(addrs[r.failures%len(addrs)], port))
	r.err, r.askedAt, r.spread = err, time.Now(), timeout.Jitter(time.Second).Seconds()
	r.pause = min(max(2*r.pause, time.Second), cardLife)
	if err != nil {
		r.failures++
		return
	}
	if r.card == nil {
		r.pause = time.Second
	}
	r.card = c
}

var errNoCard = errors.New("it is still starting")

func fetchCard(ctx context.Context, from netip.AddrPort) (*card, error) {
	stream, err := new(net.Dialer).DialContext(ctx, "tcp", from.String())
	if err != nil {
		return nil, inet.Bare(err)
	}
	conn, err := rpc.Dial(ctx, stream, "its daemon", maxCardBytes)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	c, err := readCard.Call(ctx, conn, rpc.None{}, askLimit)
	if err != nil || c == nil {
		return nil, cmp.Or(err, errNoCard)
	}
	return c, c.check()
}

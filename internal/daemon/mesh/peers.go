package mesh

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// Past maxPeers a node probes sampleSize of them.
const maxPeers, sampleSize = 64, 16

// A peer has its addresses, or else why it has none.
type peer struct {
	entry string
	addrs []netip.Addr
	err   error
}

// sample returns the entries that follow self round a ring in the order of their hashes. Every node makes the same ring, so
// each is probed by sampleSize others, and one that comes or goes changes one probe of each of those.
func sample(entries []string, self string) []string {
	others := slices.DeleteFunc(slices.Clone(entries), func(entry string) bool { return entry == self })
	if len(others) <= maxPeers {
		return others
	}
	hash := func(entry string) uint64 {
		sum := sha256.Sum256([]byte(entry))
		return binary.BigEndian.Uint64(sum[:])
	}
	own, distances := hash(self), make(map[string]uint64, len(others))
	for _, entry := range others {
		distances[entry] = hash(entry) - own
	}
	slices.SortFunc(others, func(a, b string) int { return cmp.Compare(distances[a], distances[b]) })
	return others[:sampleSize]
}

// A chooser finds this node and its peers among the entries, and looks each name up only now and then.
type chooser struct {
	networks []netip.Prefix
	answers  map[string]answer

	// entries and subnets are those of the last call, of which self and chosen were made.
	subnets         map[netip.Addr]netip.Prefix
	entries, chosen []string
	self            string
	expires         time.Time
}

type answer struct {
	addrs   []netip.Addr
	err     error
	expires time.Time
}

const answerLife, failureLife = time.Minute, 5 * time.Second

func (c *chooser) choose(ctx context.Context, entries []string, subnets map[netip.Addr]netip.Prefix) (self string, peers []peer) {
	isOwn := func(addr netip.Addr) bool { return subnets[addr].IsValid() || addr.IsLoopback() }
	if !slices.Equal(entries, c.entries) || !maps.Equal(subnets, c.subnets) || time.Now().After(c.expires) {
		c.entries, c.subnets, c.expires = entries, subnets, time.Now().Add(10*answerLife)
		entries = slices.DeleteFunc(slices.Clone(entries), c.isOtherNetwork)
		c.self = c.findSelf(ctx, entries, isOwn)
		c.chosen = sample(entries, c.self)
		maps.DeleteFunc(c.answers, func(entry string, _ answer) bool { return !slices.Contains(c.chosen, entry) })
	}
	c.resolve(ctx, c.chosen)
	for _, entry := range c.chosen {
		a := c.answers[entry]
		p := peer{entry, within(a.addrs, c.networks), a.err}
		if len(a.addrs) > 0 && len(p.addrs) == 0 {
			p.err = fmt.Errorf("%s has no address in %v", entry, c.networks)
		}
		if !slices.ContainsFunc(a.addrs, isOwn) { // a node may be listed once for each port
			peers = append(peers, p)
		}
	}
	return c.self, peers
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

// findSelf looks every name up only if neither an address nor the host's name tells. That name stands in if no entry is this node.
func (c *chooser) findSelf(ctx context.Context, entries []string, isOwn func(netip.Addr) bool) string {
	hostname, _ := os.Hostname()
	short := func(name string) string { return strings.SplitN(name, ".", 2)[0] }
	likely := slices.DeleteFunc(slices.Clone(entries), func(entry string) bool {
		_, notAddr := netip.ParseAddr(hostOf(entry))
		return notAddr != nil && !strings.EqualFold(short(hostOf(entry)), short(hostname))
	})
	for _, candidates := range [][]string{likely, entries} {
		c.resolve(ctx, candidates)
		for _, entry := range candidates {
			if entry == hostname || slices.ContainsFunc(c.answers[entry].addrs, isOwn) {
				return entry
			}
		}
	}
	return hostname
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

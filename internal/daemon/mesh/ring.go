package mesh

// This file decides which hosts a node probes. It does no I/O.

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"
)

// Past maxPeers a node probes sampleSize of them.
const maxPeers, sampleSize = 64, 16

// following returns the other entries as they follow self round a ring, which is in the order of their hashes.
// Every node makes the same ring. An entry that comes or goes therefore changes one probe of each node just before it.
func following(entries []string, self string) []string {
	others := slices.DeleteFunc(slices.Clone(entries), func(entry string) bool { return entry == self })
	hash := func(entry string) uint64 {
		sum := sha256.Sum256([]byte(entry))
		return binary.BigEndian.Uint64(sum[:])
	}
	own, distances := hash(self), make(map[string]uint64, len(others))
	for _, entry := range others {
		distances[entry] = hash(entry) - own
	}
	slices.SortFunc(others, func(a, b string) int { return cmp.Compare(distances[a], distances[b]) })
	return others
}

// sample returns the entries that self probes, if each entry is a host of its own.
func sample(entries []string, self string) []string {
	others := following(entries, self)
	if len(others) <= maxPeers {
		return others
	}
	return others[:sampleSize]
}

// A ring is a list as one node sees it.
type ring struct {
	// own has the node's entries. self is the first of them, or the host's name if the node is not listed.
	own  []string
	self string
	// others has all other entries, in the order in which they follow self.
	others   []string
	isListed map[string]bool
	// withoutCard has the entries that are probed if their hosts give no card.
	withoutCard []string
}

// newRing calls subnetOf only if the node has several entries. It returns the node's subnet that an entry is in, or the zero prefix.
func newRing(entries, own []string, self string, subnetOf func(entry string) netip.Prefix) ring {
	r := ring{own: own, self: self, isListed: make(map[string]bool, len(entries))}
	groups, seats := make(map[netip.Prefix][]string), make(map[netip.Prefix]string)
	for _, entry := range entries {
		r.isListed[entry] = true
		var subnet netip.Prefix
		if len(own) > 1 { // The list has an entry for each port, so each rail needs a ring of its own.
			subnet = subnetOf(entry)
		}
		if slices.Contains(own, entry) {
			seats[subnet] = cmp.Or(seats[subnet], entry)
		} else {
			groups[subnet], r.others = append(groups[subnet], entry), append(r.others, entry)
		}
	}
	r.others = following(r.others, self)
	for subnet, group := range groups {
		r.withoutCard = append(r.withoutCard, sample(group, cmp.Or(seats[subnet], self))...)
	}
	return r
}

// A cardFinder returns the card of an entry's host, and the entry at which that host sits in the ring. The card may be nil.
type cardFinder func(entry string) (c *card, seat string)

// walk returns the entries to probe, in the order of the ring, and the entries whose cards decide that.
// A host that has given its card counts once, at the entry that it has chosen. Each host therefore has sampleSize watchers,
// however many entries it has.
func (r *ring) walk(cardOf cardFinder) (probed, consulted []string) {
	// The other hosts probably have as many entries as this one, so an entry that has no card counts as that share of a host.
	each := max(len(r.own), 1)
	room := sampleSize * each
	if len(r.others) <= maxPeers*each {
		room = maxPeers * each
	}
	for _, entry := range r.others {
		if room <= 0 {
			break
		}
		consulted = append(consulted, entry)
		if c, seat := cardOf(entry); !c.hasPorts() {
			room--
			if each == 1 || slices.Contains(r.withoutCard, entry) {
				probed = append(probed, entry)
			}
		} else if seat == entry {
			room, probed = room-each, append(probed, entry)
		}
	}
	for _, entry := range r.withoutCard {
		if slices.Contains(consulted, entry) {
			continue
		}
		consulted = append(consulted, entry)
		if c, _ := cardOf(entry); !c.hasPorts() {
			probed = append(probed, entry)
		}
	}
	return probed, consulted
}

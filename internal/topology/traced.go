package topology

// A switch answers from a different address on each link. This file works out which addresses belong to one switch.

import (
	"cmp"
	"net/netip"
	"slices"
)

// A Trace is the routers of one flow, from one end to another. The address of a router that has not answered is invalid.
type Trace struct {
	From, To int
	Hops     []netip.Addr
	// IsReached says that no router is missing from the end of Hops.
	IsReached bool
}

// sets is a union-find structure. Its members are the ends, each standing for its leaf, followed by the addresses.
type sets []int32

func (s sets) root(member int32) int32 {
	for s[member] != member {
		s[member], member = s[s[member]], s[member]
	}
	return member
}

// join keeps the lower root, so a leaf's root is one of its ends.
func (s sets) join(a, b int32) {
	a, b = s.root(a), s.root(b)
	s[max(a, b)] = min(a, b)
}

const silent int32 = -1

type builder struct {
	sets
	ends    int
	addrs   []netip.Addr
	members map[netip.Addr]int32
	traces  []numberedTrace
	longest int
}

type numberedTrace struct {
	from, to int32
	hops     []int32
	// isWhole says that the last hop is the leaf of the destination.
	isWhole bool
}

// FromTraces returns the graph that the traces show. subnets has the subnet of each end, and names has the results of reverse look-ups.
func FromTraces(subnets []netip.Prefix, traces []Trace, names map[netip.Addr]string) *Graph {
	b := newBuilder(len(subnets), traces)
	firstIn := make(map[netip.Prefix]int32)
	for end, subnet := range slices.Backward(subnets) {
		firstIn[subnet.Masked()] = int32(end)
	}
	for end, subnet := range subnets {
		b.join(int32(end), firstIn[subnet.Masked()])
	}
	b.joinLeaves()
	b.joinByName(names)
	for tier := 1; 2*tier < b.longest; tier++ {
		b.joinByNextHop(tier)
	}
	return b.graph(names)
}

func newBuilder(ends int, traces []Trace) *builder {
	b, longestReached := &builder{ends: ends, members: map[netip.Addr]int32{{}: silent}}, 0
	for _, t := range traces {
		numbered := numberedTrace{from: int32(t.From), to: int32(t.To), hops: make([]int32, len(t.Hops)), isWhole: t.IsReached}
		for i, addr := range t.Hops {
			member, isKnown := b.members[addr]
			if !isKnown {
				member = int32(ends + len(b.addrs))
				b.members[addr], b.addrs = member, append(b.addrs, addr)
			}
			numbered.hops[i] = member
		}
		b.traces, b.longest = append(b.traces, numbered), max(b.longest, len(t.Hops))
		if t.IsReached {
			longestReached = max(longestReached, len(t.Hops))
		}
	}
	// A host's firewall may drop the probes. No path is longer than the longest, and a path up and down a tree has an odd length.
	for i, t := range b.traces {
		if len(t.hops) == b.longest && (longestReached == b.longest || longestReached < b.longest && b.longest%2 == 1) {
			b.traces[i].isWhole = true
		}
	}
	b.sets = make(sets, ends+len(b.addrs))
	for i := range b.sets {
		b.sets[i] = int32(i)
	}
	return b
}

// joinLeaves gives each end the first router of its flows, and the last router of the flows to it.
func (b *builder) joinLeaves() {
	gateways := make([]int32, b.ends)
	for _, t := range b.traces {
		if len(t.hops) > 0 && t.hops[0] != silent {
			gateways[t.from] = t.hops[0]
		}
	}
	// All leaves may answer from one anycast address.
	isShared := make(map[int32]bool)
	for _, t := range b.traces {
		if t.isWhole && len(t.hops) > 1 && gateways[t.from] == gateways[t.to] {
			isShared[gateways[t.from]] = true
		}
	}
	for _, t := range b.traces {
		if len(t.hops) == 0 {
			continue
		}
		if first := t.hops[0]; first != silent && !isShared[first] {
			b.join(t.from, first)
		}
		switch last := t.hops[len(t.hops)-1]; {
		case t.isWhole && len(t.hops) == 1:
			b.join(t.from, t.to)
		case t.isWhole && last != silent && !isShared[last]:
			b.join(t.to, last)
		}
	}
}

// joinByName passes over a name that comes twice in one trace, or at two leaves, since that name is not of one switch.
func (b *builder) joinByName(names map[netip.Addr]string) {
	nameOf := make([]string, len(b.sets))
	for i, addr := range b.addrs {
		nameOf[b.ends+i] = names[addr]
	}
	isGeneric := map[string]bool{"": true}
	for _, t := range b.traces {
		for i, hop := range t.hops {
			isSame := func(other int32) bool { return other != silent && nameOf[other] == nameOf[hop] }
			if hop != silent && nameOf[hop] != "" && slices.ContainsFunc(t.hops[:i], isSame) {
				isGeneric[nameOf[hop]] = true
			}
		}
	}
	first := make(map[string]int32)
	for member, name := range nameOf {
		earlier, isKnown := first[name]
		switch {
		case isGeneric[name]:
		case !isKnown:
			first[name] = int32(member)
		case !b.isLeaf(earlier) || !b.isLeaf(int32(member)):
			b.join(earlier, int32(member))
		}
	}
}

func (b *builder) isLeaf(member int32) bool { return int(b.root(member)) < b.ends }

// A step is three hops in a row. The first is the source's leaf if it begins the path.
type step struct{ before, hop, after int32 }

func (b *builder) stepsAt(tier int) (steps []step) {
	for _, t := range b.traces {
		for i := 1; i < len(t.hops)-1 && t.isWhole; i++ {
			s := step{t.hops[i-1], t.hops[i], t.hops[i+1]}
			if i == 1 {
				s.before = b.root(t.from)
			}
			if min(i, len(t.hops)-1-i) == tier && s.hop != silent && !b.isLeaf(s.hop) {
				steps = append(steps, s)
			}
		}
	}
	return steps
}

// joinByNextHop joins the addresses that come before the same address. That is right if each address belongs to one link.
// If switches answer from a loopback address, it would make one switch of a whole tier, so that outcome is thrown away.
func (b *builder) joinByNextHop(tier int) {
	steps, trial := b.stepsAt(tier), slices.Clone(b.sets)
	firstBefore, choices := make(map[int32]int32), make(map[int32][]int32)
	for _, s := range steps {
		if !slices.Contains(choices[s.before], s.hop) && s.before != silent {
			choices[s.before] = append(choices[s.before], s.hop)
		}
		if s.after != silent {
			firstBefore[s.after] = cmp.Or(firstBefore[s.after], s.hop)
			trial.join(firstBefore[s.after], s.hop)
		}
	}
	lead := 0
	for _, hops := range choices {
		hasSeveral := func(s sets) bool {
			return slices.ContainsFunc(hops, func(h int32) bool { return s.root(h) != s.root(hops[0]) })
		}
		if hasSeveral(trial) {
			lead++
		} else if hasSeveral(b.sets) {
			lead--
		}
	}
	if lead < 0 {
		return
	}
	b.sets = trial
	// The other address of a /31 or a /127 is at the near end of the same link.
	for _, s := range steps {
		if s.after == silent {
			continue
		}
		mate, isKnown := b.members[mateOf(b.addrs[int(s.after)-b.ends])]
		if isKnown && (slices.Contains(choices[b.root(s.after)], mate) || slices.Contains(choices[s.after], mate)) {
			b.join(s.hop, mate)
		}
	}
}

func mateOf(addr netip.Addr) netip.Addr {
	if addr.As16()[15]%2 == 0 {
		return addr.Next()
	}
	return addr.Prev()
}

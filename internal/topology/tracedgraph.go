package topology

// This file makes a graph of traces whose addresses have been grouped, and follows further traces through it.

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
)

func (b *builder) graph(names map[netip.Addr]string) *Graph {
	g := &Graph{links: make(map[Link]bool), switchAt: make(map[netip.Addr]int), distances: make(map[[2]int]int), longest: b.longest}
	index := make(map[int32]int)
	switchOf := func(member int32) int {
		root := b.root(member)
		if _, isKnown := index[root]; !isKnown {
			index[root], g.Switches = len(g.Switches), append(g.Switches, Switch{})
		}
		return index[root]
	}
	for end := range b.ends {
		g.Leaves = append(g.Leaves, switchOf(int32(end)))
	}
	sorted := slices.SortedFunc(slices.Values(b.addrs), netip.Addr.Compare)
	for _, addr := range sorted {
		g.switchAt[addr] = switchOf(b.members[addr])
	}
	g.nameSwitches(sorted, names)
	for _, t := range b.traces {
		if t.isWhole {
			g.distances[g.leafPair(int(t.from), int(t.to))] = len(t.hops)
		}
	}
	gaps := make(map[[2]int]int)
	for _, t := range b.traces {
		hops := make([]netip.Addr, len(t.hops))
		for i, hop := range t.hops {
			if hop != silent {
				hops[i] = b.addrs[int(hop)-b.ends]
			}
		}
		path := g.Follow(int(t.from), int(t.to), hops)
		for i, l := range path {
			if l.From >= 0 && l.To >= 0 {
				g.links[l] = true
			} else if l.From >= 0 && l.To == Unknown && path[i+1].To >= 0 {
				gaps[[2]int{l.From, path[i+1].To}]++
			}
		}
	}
	g.addReverseLinks()
	if !g.isSplit {
		g.addHiddenLinks(gaps)
	}
	return g.finish()
}

// nameSwitches prefers a name to an address. If several switches have one name, the later ones get their address too.
func (g *Graph) nameSwitches(addrs []netip.Addr, names map[netip.Addr]string) {
	isTaken := make(map[string]bool)
	for _, addr := range addrs {
		if s, name := &g.Switches[g.switchAt[addr]], names[addr]; s.Name == "" && name != "" {
			s.Name = name
			if isTaken[name] {
				s.Name += " (" + addr.String() + ")"
			}
			isTaken[name] = true
		}
	}
	for _, addr := range addrs {
		s := &g.Switches[g.switchAt[addr]]
		s.Name = cmp.Or(s.Name, addr.String())
	}
}

// addReverseLinks adds the directions that no trace shows, because a dead link hides the switch behind it. If most links were seen
// in one direction only, the addresses of the switches have not been recognised. Only the links up from the leaves are then real.
func (g *Graph) addReverseLinks() {
	seen, both := slices.Collect(maps.Keys(g.links)), 0
	for _, l := range seen {
		if g.links[l.Reverse()] {
			both++
		}
	}
	g.isSplit = 2*both < len(seen)
	leaves := slices.Max(g.Leaves) + 1 // They have the lowest indexes.
	for _, l := range seen {
		if g.isSplit && l.From >= leaves {
			delete(g.links, l)
		} else if !g.isSplit && !g.links[l.Reverse()] {
			g.links[l.Reverse()] = false
		}
	}
}

// addHiddenLinks adds the cables of which no trace shows either direction, because one direction is dead and the answers for the
// other come back over it. gaps counts the traces that have one silent switch between two known switches. That switch is
// known if it is the only neighbour of the second that is no neighbour of the first.
func (g *Graph) addHiddenLinks(gaps map[[2]int]int) {
	const leastTraces = 2
	neighbours, isLeaf := make(map[int][]int), make(map[int]bool)
	for l := range g.links {
		neighbours[l.From] = append(neighbours[l.From], l.To)
	}
	for _, leaf := range g.Leaves {
		isLeaf[leaf] = true
	}
	hidden := make(map[Link]int)
	for gap, count := range gaps {
		strangers := slices.DeleteFunc(slices.Clone(neighbours[gap[1]]), func(s int) bool {
			return isLeaf[s] || s == gap[0] || slices.Contains(neighbours[gap[0]], s)
		})
		if len(strangers) == 1 {
			hidden[Link{From: gap[0], To: strangers[0]}] += count
		}
	}
	for l, count := range hidden {
		if count >= leastTraces {
			isAnswered := g.links[l.Reverse()]
			g.links[l], g.links[l.Reverse()] = false, isAnswered
		}
	}
}

func (g *Graph) leafPair(a, b int) [2]int {
	return [2]int{min(g.Leaves[a], g.Leaves[b]), max(g.Leaves[a], g.Leaves[b])}
}

// Follow returns the path of a flow from its trace, which may be empty or cut short.
func (g *Graph) Follow(from, to int, hops []netip.Addr) Path {
	length := cmp.Or(g.distances[g.leafPair(from, to)], g.longest)
	if len(hops) > 1 && g.switchOf(hops[len(hops)-1]) == g.Leaves[to] {
		length = len(hops)
	}
	if length < 2 || len(hops) > length || !g.AreApart(from, to) {
		return nil
	}
	path, at := make(Path, 0, length-1), g.Leaves[from]
	for i := 1; i < length; i++ {
		var next int
		switch {
		case g.isSplit && i > 1:
			next = untraced
		case i == length-1:
			next = g.Leaves[to]
		case i >= len(hops) || !slices.ContainsFunc(hops, netip.Addr.IsValid):
			next = untraced
		default:
			next = g.switchOf(hops[i])
		}
		if next == at && at >= 0 {
			return nil
		}
		path, at = append(path, Link{From: at, To: next}), next
	}
	return path
}

func (g *Graph) switchOf(addr netip.Addr) int {
	if s, isKnown := g.switchAt[addr]; isKnown {
		return s
	}
	return Unknown
}

// Package topology describes the switches between a rail's hosts, and the path that a flow takes through them.
//
// A [Graph] comes from traces (traced.go), or from the files of Slurm and InfiniBand (file.go). parts.go turns a path into
// the parts that could be at fault. Only file.go does I/O.
package topology

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
)

const (
	// Unknown stands for a switch that has not answered, or for the leaf of an end that has none.
	Unknown = -1
	// untraced stands for a switch on the path of a flow for which no switch has answered. Its silence tells nothing.
	untraced = -2
)

// A Graph is the switches of one rail. An end is one port of one host. Ends and switches are named by their indexes.
type Graph struct {
	Switches []Switch
	// Leaves has the switch of each end.
	Leaves []int

	// links says whether a trace has crossed each link and been answered at its far end. In a graph from files all values are true.
	links map[Link]bool
	// next has the links that leave each switch.
	next [][]Link
	// switchAt and distances are set in a graph from traces. distances has the number of switches between two leaves.
	switchAt  map[netip.Addr]int
	distances map[[2]int]int
	longest   int
	// isSplit says that a switch above the leaves may be in Switches several times, once for each of its addresses.
	isSplit bool
	// routes is set if files have given forwarding tables. It has the port for each LID, for each switch.
	routes [][]uint8

	parts   []Part
	partIDs map[Part]int32
	// guesses keeps the parts of each path that has unknown switches.
	guesses map[string][]weighted
}

// A Switch has Tier 0 if hosts are connected to it, and otherwise its distance from the nearest such switch.
type Switch struct {
	// Name is empty for a leaf that has never answered.
	Name string
	Tier int
	// Ends counts the ends that are connected to it.
	Ends int
}

// A Link is one direction of a cable between two switches. The ports are 0 if they are not known, and parallel cables are then one Link.
type Link struct{ From, To, FromPort, ToPort int }

// Reverse returns the other direction of the cable.
func (l Link) Reverse() Link { return Link{l.To, l.From, l.ToPort, l.FromPort} }

func (l Link) endsUnknown() bool { return l.To < 0 }

func compareLinks(a, b Link) int { return cmp.Or(a.From-b.From, a.To-b.To, a.FromPort-b.FromPort) }

// Links returns both directions of every cable that is known.
func (g *Graph) Links() []Link { return slices.SortedFunc(maps.Keys(g.links), compareLinks) }

// LinkCount returns the length of Links.
func (g *Graph) LinkCount() int { return len(g.links) }

// UplinkCount returns how many links are known to leave the leaf of an end.
func (g *Graph) UplinkCount(end int) int { return len(g.next[g.Leaves[end]]) }

// A Path is the links from one leaf to another. It is nil if not even its length is known.
type Path []Link

// IsCertain reports whether every switch of the path is known.
func (p Path) IsCertain() bool {
	return p != nil && !slices.ContainsFunc(p, Link.endsUnknown)
}

// LeafCount returns how many switches have ends.
func (g *Graph) LeafCount() (count int) {
	for _, s := range g.Switches {
		count += min(s.Ends, 1)
	}
	return count
}

// AreApart reports whether two ends are known to have different leaves.
func (g *Graph) AreApart(a, b int) bool {
	return g.Leaves[a] != g.Leaves[b] && g.Leaves[a] != Unknown && g.Leaves[b] != Unknown
}

// finish works out everything that follows from the switches' names, the leaves and the links.
func (g *Graph) finish() *Graph {
	g.next, g.partIDs, g.guesses = make([][]Link, len(g.Switches)), make(map[Part]int32), make(map[string][]weighted)
	for _, l := range g.Links() {
		g.next[l.From] = append(g.next[l.From], l)
	}
	for _, leaf := range g.Leaves {
		if leaf != Unknown {
			g.Switches[leaf].Ends++
		}
	}
	var queue []int
	isPlaced := make([]bool, len(g.Switches))
	for i, s := range g.Switches {
		if s.Ends > 0 {
			queue, isPlaced[i] = append(queue, i), true
		} else {
			g.Switches[i].Tier = 1
		}
	}
	for ; len(queue) > 0; queue = queue[1:] {
		for _, l := range g.next[queue[0]] {
			if !isPlaced[l.To] {
				g.Switches[l.To].Tier, isPlaced[l.To], queue = g.Switches[l.From].Tier+1, true, append(queue, l.To)
			}
		}
	}
	return g
}

// FromLeafNames returns a graph that has only leaves. An empty name is that of an unknown leaf.
func FromLeafNames(names []string) *Graph {
	g, index := new(Graph), map[string]int{"": Unknown}
	for _, name := range names {
		if _, isKnown := index[name]; !isKnown {
			index[name], g.Switches = len(g.Switches), append(g.Switches, Switch{Name: name})
		}
		g.Leaves = append(g.Leaves, index[name])
	}
	return g.finish()
}

// NameLeaves takes a name for the leaf of each end. A leaf gets a name only if all its ends, and no others, have that name.
func (g *Graph) NameLeaves(names []string) {
	counts, votes := make(map[string]int), make(map[int]int)
	first := make(map[int]string)
	for end, name := range names {
		leaf := g.Leaves[end]
		first[leaf] = cmp.Or(first[leaf], name)
		counts[name]++
		if name == first[leaf] {
			votes[leaf]++
		}
	}
	for leaf, name := range first {
		if ends := g.Switches[leaf].Ends; name != "" && votes[leaf] == ends && counts[name] == ends {
			g.Switches[leaf].Name = name
		}
	}
}

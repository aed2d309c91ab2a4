package topology

// This file lists the parts that could be at fault for a flow. Some parts follow from the flow's path. Others depend only on its
// two ends, and these explain the failures if the traces are wrong: a NIC may choose its own ports, and a switch may spray packets.

import (
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/locate"
)

// A Kind is a kind of part.
type Kind uint8

// The kinds of part.
const (
	// HostLink is the cable of an end, and SwitchLink is a cable between two switches.
	HostLink Kind = iota
	SwitchLink
	WholeSwitch
	// Uplinks is all the cables between one leaf and the switches above it.
	Uplinks
	// SilentSwitch is any switch that does not answer, and Core is everything between the leaves.
	SilentSwitch
	Core
)

// A Direction is Up for the packets that leave an end or a leaf, and for those that follow a Link from its From to its To.
type Direction uint8

// The directions.
const (
	Both Direction = iota
	Up
	Down
)

// A Part is something that can fail.
type Part struct {
	Kind      Kind
	Direction Direction
	// Index is the end of a HostLink, or the switch of a WholeSwitch or of Uplinks.
	Index int
	// Link is that of a SwitchLink. Its From is the lower index, so that both directions have the same Link.
	Link Link
}

func linkPart(l Link) Part {
	if l.From > l.To {
		return Part{Kind: SwitchLink, Direction: Down, Link: l.Reverse()}
	}
	return Part{Kind: SwitchLink, Direction: Up, Link: l}
}

// Cable returns the part without its direction.
func (p Part) Cable() Part {
	p.Direction = Both
	return p
}

// Part returns the part that [locate.Find] has named.
func (g *Graph) Part(id locate.Part) Part { return g.parts[id] }

// PartCount returns how many parts [Graph.Crossings] has named so far.
func (g *Graph) PartCount() int { return len(g.parts) }

// Costs returns the cost of each part that [Graph.Crossings] has named so far. A single cable or switch is the usual fault.
// Anything else must be more than [locate.Margin] less likely, or it would be a rival of every fault that the counts cannot tell it from.
func (g *Graph) Costs() []locate.Cost {
	const usual, rare = 12, 12 + locate.Margin + 2
	costs := make([]locate.Cost, len(g.parts))
	for i, p := range g.parts {
		switch p.Kind {
		case HostLink, SwitchLink:
			costs[i] = locate.Cost{Whole: usual, Partial: rare + 1}
		case WholeSwitch, SilentSwitch:
			costs[i] = locate.Cost{Whole: usual + 1, Partial: rare + 1}
		case Uplinks, Core:
			costs[i] = locate.Cost{Whole: rare, Partial: rare}
		}
		if p.Direction == Both && p.Kind <= SwitchLink {
			costs[i].Whole += 0.5
		}
	}
	return costs
}

type weighted struct {
	Part
	chance float64
}

// Crossings returns the parts that a flow passes through.
func (g *Graph) Crossings(from, to int, path Path) []locate.Crossing {
	const fixedParts = 9
	crossings := make([]locate.Crossing, 0, fixedParts+3*len(path))
	add := func(p Part, chance float64) {
		id, isKnown := g.partIDs[p]
		if !isKnown {
			id = int32(len(g.parts))
			g.partIDs[p], g.parts = id, append(g.parts, p)
		}
		crossings = append(crossings, locate.Crossing{Part: locate.Part(id), Chance: float32(chance)})
	}
	for i, end := range [2]int{from, to} {
		direction, leaf := Up+Direction(i), g.Leaves[end]
		add(Part{Kind: HostLink, Direction: direction, Index: end}, 1)
		add(Part{Kind: HostLink, Index: end}, 1)
		add(Part{Kind: Uplinks, Direction: direction, Index: leaf}, 1)
		if g.Switches[leaf].Ends > 1 { // Otherwise nothing can tell the leaf from the host's cable.
			add(Part{Kind: WholeSwitch, Index: leaf}, 1)
		} else {
			add(Part{Kind: Uplinks, Index: leaf}, 1)
		}
	}
	add(Part{Kind: Core}, 1)
	switch {
	case path.IsCertain():
		eachPartOf(path, func(p Part) { add(p, 1) })
	case g.isSplit && path != nil && !path[0].endsUnknown():
		add(linkPart(path[0]), 1)
	case !g.isSplit && path != nil:
		for _, w := range g.guess(path) {
			add(w.Part, w.chance)
		}
	}
	return crossings
}

// eachPartOf leaves out the two leaves, and whatever is unknown. It names each part once, even if the path has a loop.
func eachPartOf(path Path, each func(Part)) {
	for i, l := range path {
		if slices.ContainsFunc(path[:i+1], func(earlier Link) bool { return earlier.From == l.To }) || l.endsUnknown() {
			continue
		}
		if l.From >= 0 {
			each(linkPart(l))
			each(linkPart(l).Cable())
		}
		if l.To != path[len(path)-1].To {
			each(Part{Kind: WholeSwitch, Index: l.To})
		}
	}
}

// guess weighs the ways in which the unknown switches of a path can be filled in. The first of them is far more likely to
// be behind a link that has never answered than behind one that usually does. If there is no such link, it is a switch that never answers.
func (g *Graph) guess(path Path) []weighted {
	const (
		answeringWeight = 0.02
		mostPaths       = 4096
		leastChance     = 0.01
	)
	key := fmt.Sprint(path)
	if parts, isKnown := g.guesses[key]; isKnown {
		return parts
	}
	var order []Part
	weights, total, hasUnanswered, budget := make(map[Part]float64), 0.0, false, mostPaths*len(path)
	weigh := func(p Part, weight float64) {
		if weights[p] == 0 {
			order = append(order, p)
		}
		weights[p] += weight
	}
	firstUnknown := slices.IndexFunc(path, Link.endsUnknown)
	isSilent := path[firstUnknown].To == Unknown
	var fill func(filled Path, at int)
	fill = func(filled Path, at int) {
		if len(filled) == len(path) {
			weight := answeringWeight
			if isSilent && !g.links[filled[firstUnknown]] {
				weight, hasUnanswered = 1, true
			}
			total += weight
			eachPartOf(filled, func(p Part) { weigh(p, weight) })
			return
		}
		wanted := path[len(filled)].To
		for _, l := range g.next[at] {
			if budget > 0 && (l.To == wanted || wanted < 0 && g.Switches[l.To].Ends == 0) {
				budget--
				fill(append(filled, l), l.To)
			}
		}
	}
	fill(make(Path, 0, len(path)), path[0].From)
	if !hasUnanswered && len(g.links) > 0 {
		weight := answeringWeight // An untraced flow is as likely to pass a silent switch as any other.
		if isSilent {
			weight = max(total/answeringWeight, 1)
		}
		total += weight
		weigh(Part{Kind: SilentSwitch}, weight)
		eachPartOf(path, func(p Part) { weigh(p, weight) })
	}
	var parts []weighted
	for _, p := range order {
		if chance := min(weights[p]/total, 1); chance >= leastChance {
			parts = append(parts, weighted{p, chance})
		}
	}
	g.guesses[key] = parts
	return parts
}

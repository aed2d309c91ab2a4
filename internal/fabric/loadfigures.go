package fabric

// This file turns the streams of a round into figures, and compares each figure with its siblings.

import (
	"cmp"
	"maps"
	"slices"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/locate"
	"github.com/krpingd/krpingd/internal/topology"
)

// A role is what a gauge measures.
type role int

const (
	carrying role = iota
	sending
	receiving
	// typical is the median port of the rail.
	typical
)

// A gauge is something that has a figure in many rounds: a port's traffic in one direction, a link's, or the rail's.
type gauge struct {
	pattern report.Pattern
	role    role
	port    *port
	link    locate.Part
}

// A loadFigure is one gauge in one round.
type loadFigure struct {
	gauge
	gbps float64
	// local counts the port's streams that stay within its leaf. Only figures that have the same count are siblings.
	local int
	// crowd is the most streams with which one of the port's streams shares the uplinks of a leaf.
	crowd int
	// partner is set if the port had only one partner. flows has the flows that cross a link.
	partner *port
	flows   []*strand
	// short is zero if the figure is good enough. Otherwise least is the figure that would have been.
	short shortfall
	least float64
}

// The figures of a load may fall to these shares of their siblings, and of their own start. The senders of an incast have a
// margin of their own, because switches do not share a full port evenly.
type loadMargins struct{ siblings, start, incastSenders float64 }

var (
	nicLoadMargins      = loadMargins{siblings: 0.75, start: 0.85, incastSenders: 0.25}
	softwareLoadMargins = loadMargins{siblings: 0.6, start: 0.6, incastSenders: 0.15}
	// If software has used up the CPUs, its figures show the whims of the scheduler, which can last for many seconds.
	cpuBoundMargins = loadMargins{siblings: 0.2, start: 0.2, incastSenders: 0.03}
)

// leastSiblings includes the figure itself.
const leastSiblings = 3

// chooseMargins does not take busy CPUs for the limit if some port still gets what a pair had, since other work may keep them busy.
func (l *loadedRail) chooseMargins(streams []*stream) {
	const nearlyAll = 0.8
	received, most := make(map[*port]float64), 0.0
	for _, s := range streams {
		received[s.to] += s.gbps
		most = max(most, received[s.to])
	}
	switch isAtPairsRate := most > nearlyAll*l.pairGbps && nearlyAll*most < l.pairGbps; {
	case l.ports[0].Kind == host.NIC:
		l.margins = nicLoadMargins
	case !isAtPairsRate && slices.ContainsFunc(l.ports, (*port).isCPUBound):
		l.margins, l.wasCPUBound = cpuBoundMargins, true
	default:
		l.margins = softwareLoadMargins
	}
}

// portFigures returns what each port has sent or received in all. It leaves out a port that has a stream for which isSpoiled is true.
func portFigures(pattern report.Pattern, of role, streams []*stream, isSpoiled func(*stream) bool) (figures []*loadFigure) {
	leaving, entering := make(map[string]int), make(map[string]int)
	for _, s := range streams {
		if s.crossesLeaves() {
			leaving[s.from.leaf]++
			entering[s.to.leaf]++
		}
	}
	byPort, isLeftOut := make(map[*port]*loadFigure), make(map[*port]bool)
	for _, s := range streams {
		own, other := s.from, s.to
		if of == receiving {
			own, other = other, own
		}
		f := byPort[own]
		if f == nil {
			f = &loadFigure{gauge: gauge{pattern: pattern, role: of, port: own}, crowd: 1, partner: other}
			byPort[own], figures = f, append(figures, f)
		} else {
			f.partner = nil
		}
		f.gbps, isLeftOut[own] = f.gbps+s.gbps, isLeftOut[own] || own.isBlamed || isSpoiled(s)
		if s.crossesLeaves() {
			f.crowd = max(f.crowd, leaving[s.from.leaf], entering[s.to.leaf])
		} else {
			f.local++
		}
	}
	return slices.DeleteFunc(figures, func(f *loadFigure) bool { return isLeftOut[f.port] })
}

// at returns what is left of a figure, at worst, if more streams share its uplinks.
func (f *loadFigure) at(crowd int) float64 { return f.gbps * min(float64(f.crowd)/float64(crowd), 1) }

// usualQuantile is the median, unless there are so few ports that one slow port spoils half of their streams.
func usualQuantile(ports int) float64 {
	const fewPorts = 4
	if ports <= fewPorts {
		return upperQuartile
	}
	return median
}

// compareSiblings finds the figures that are under that share of the median of their siblings.
func compareSiblings(figures []*loadFigure, margin float64) {
	expected := make(map[[2]int]float64)
	for _, f := range figures {
		kind := [2]int{f.local, f.crowd}
		if _, isKnown := expected[kind]; !isKnown {
			var rates []float64
			for _, other := range figures {
				if other.local == f.local {
					rates = append(rates, other.at(f.crowd))
				}
			}
			expected[kind] = 0
			if len(rates) >= leastSiblings {
				expected[kind] = quantile(rates, usualQuantile(len(rates)))
			}
		}
		f.compare(ofOthers, expected[kind], margin)
	}
}

// compare replaces an earlier shortfall only if that was against the siblings, which says least.
func (f *loadFigure) compare(with standard, expected, margin float64) {
	if (f.short.standard == 0 || f.short.standard == ofOthers) && f.gbps < margin*expected {
		f.short, f.least = shortfall{standard: with, got: f.gbps, expected: expected}, max(f.least, margin*expected)
	}
}

// typicalOf returns the median of the ports that have the most streams to other leaves. It returns nil if there is no port.
func typicalOf(figures []*loadFigure) *loadFigure {
	if len(figures) == 0 {
		return nil
	}
	fewest := slices.MinFunc(figures, func(a, b *loadFigure) int { return a.local - b.local }).local
	sorted := slices.DeleteFunc(slices.Clone(figures), func(f *loadFigure) bool { return f.local > fewest })
	slices.SortStableFunc(sorted, func(a, b *loadFigure) int { return cmp.Compare(a.gbps, b.gbps) })
	middle := sorted[int(usualQuantile(len(sorted)/2)*float64(len(sorted)))]
	return &loadFigure{gauge: gauge{pattern: middle.pattern, role: typical}, gbps: middle.gbps, crowd: 1, partner: middle.port}
}

// linkFigures compares each link with the other links of its switch in the same direction. A link falls short only if its total
// is low and its flows are slow, because a link that has been given fewer flows has only one of those signs.
func (l *loadedRail) linkFigures(streams []*stream) (figures []*loadFigure) {
	byLink, streamCounts := make(map[locate.Part]*loadFigure), make(map[locate.Part]int)
	for _, s := range streams {
		isCounted := make(map[locate.Part]bool)
		for _, one := range s.strands {
			if one.flow == nil || s.from.isBlamed || s.to.isBlamed || one.crossesOneOf(l.slowLinks) {
				continue
			}
			for _, link := range l.chart.linksOf(one.flow) {
				f := cmp.Or(byLink[link], &loadFigure{gauge: gauge{pattern: report.Bisection, role: carrying, link: link}})
				f.gbps, f.flows, byLink[link] = f.gbps+one.gbps, append(f.flows, one), f
				if !isCounted[link] {
					isCounted[link], streamCounts[link] = true, streamCounts[link]+1
				}
			}
		}
	}
	families := make(map[topology.Part][]*loadFigure)
	for _, link := range slices.Sorted(maps.Keys(byLink)) {
		if part := l.chart.Part(link); streamCounts[link] > 1 { // With only one stream, the link cannot be told from its hosts.
			family := topology.Part{Direction: part.Direction, Index: part.Link.From}
			figures, families[family] = append(figures, byLink[link]), append(families[family], byLink[link])
		}
	}
	for _, family := range families {
		compareLinks(family, l.margins.siblings)
	}
	return figures
}

func compareLinks(family []*loadFigure, margin float64) {
	var totals, flowRates []float64
	for _, f := range family {
		totals, flowRates = append(totals, f.gbps), append(flowRates, f.fastFlowGbps())
	}
	usualTotal, usualFlow := quantile(totals, median), quantile(flowRates, median)
	for _, f := range family {
		if f.fastFlowGbps() < margin*usualFlow {
			f.compare(ofOthers, usualTotal, margin)
		}
	}
}

func (f *loadFigure) fastFlowGbps() float64 {
	var rates []float64
	for _, one := range f.flows {
		rates = append(rates, one.gbps)
	}
	return quantile(rates, upperQuartile)
}

func (s *strand) crossesOneOf(links map[locate.Part]bool) bool {
	return s.flow != nil && slices.ContainsFunc(s.flow.crossings, func(c locate.Crossing) bool { return links[c.Part] })
}

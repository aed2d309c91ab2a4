package fabric

// This file adds the rounds up for the report. Its memory does not grow with their number.

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/host"
)

// A mean is an average of figures, weighted by their times.
type mean struct{ sum, seconds float64 }

func (m *mean) add(figure, seconds float64) {
	m.sum, m.seconds = m.sum+figure*seconds, m.seconds+seconds
}

// value returns 0 if nothing has been added.
func (m *mean) value() float64 { return m.sum / cmp.Or(m.seconds, 1) }

type patternAt struct {
	pattern report.Pattern
	port    *port
}

// A loadSum becomes one report.Load. Its port is the receiver of an incast, and is nil for another pattern.
type loadSum struct {
	patternAt
	total   mean
	senders map[*port]*mean
	// acrossLeaves is the bandwidth of the streams between leaves, and loaded is the latency of the bystander in microseconds.
	acrossLeaves, loaded mean
	bystander            *watch
	counters             host.Congestion
}

type loadSums struct {
	sums      []*loadSum
	sumOf     map[patternAt]*loadSum
	hasRun    map[patternAt]bool
	histories map[report.Pattern]*history
}

func newLoadSums() loadSums {
	return loadSums{sumOf: make(map[patternAt]*loadSum), hasRun: make(map[patternAt]bool), histories: make(map[report.Pattern]*history)}
}

func (l *loadedRail) addRound(pattern report.Pattern, began time.Time, streams []*stream) {
	if streams == nil {
		return
	}
	var gbps float64
	if pattern == report.Incast {
		for _, group := range byReceiver(streams) {
			gbps += l.addStreams(patternAt{pattern, group[0].to}, group)
		}
	} else {
		gbps = l.addStreams(patternAt{pattern: pattern}, streams)
	}
	l.histories[pattern] = cmp.Or(l.histories[pattern], &history{roundsPerPoint: 1})
	l.histories[pattern].add(report.Point{Seconds: began.Sub(l.run.Started).Seconds(), Rounds: 1, Gbps: gbps, LowestGbps: gbps})
}

// addStreams returns their total bandwidth.
func (l *loadedRail) addStreams(key patternAt, streams []*stream) (gbps float64) {
	sum := l.sumOf[key]
	if sum == nil {
		sum = &loadSum{patternAt: key, senders: make(map[*port]*mean), counters: make(host.Congestion)}
		l.sumOf[key], l.sums = sum, append(l.sums, sum)
	}
	seconds := slices.MinFunc(streams, func(a, b *stream) int { return cmp.Compare(a.seconds, b.seconds) }).seconds
	sent, members := make(map[*port]float64), make(map[*port]bool)
	for _, s := range streams {
		gbps, sent[s.from], members[s.from], members[s.to] = gbps+s.gbps, sent[s.from]+s.gbps, true, true
		if s.crossesLeaves() {
			sum.acrossLeaves.add(s.gbps, seconds)
		}
	}
	sum.total.add(gbps, seconds)
	for p, own := range sent {
		sum.senders[p] = cmp.Or(sum.senders[p], new(mean))
		sum.senders[p].add(own, seconds)
	}
	for p := range members {
		l.hasRun[patternAt{key.pattern, p}] = true
		p.addCongestion(sum.counters)
	}
	if key.port != nil {
		sum.addBystander(streams, seconds)
	}
	return gbps
}

// addBystander takes a watch that leaves from a sender and does not go to the receiver. Pauses that spread would delay that watch.
func (sum *loadSum) addBystander(streams []*stream, seconds float64) {
	for _, s := range streams {
		for _, w := range s.from.watches {
			if sum.bystander == nil && w.from == s.from && w.to != s.to && w.idle > 0 {
				sum.bystander = w
			}
		}
	}
	if w := sum.bystander; w != nil && w.latency.seconds > 0 {
		sum.loaded.add(w.latency.value(), seconds)
	}
}

// A history has at most mostPoints. When it is full, every two points become one.
type history struct {
	points         []report.Point
	roundsPerPoint int
}

const mostPoints = 128

func joined(a, b report.Point) report.Point {
	rounds := a.Rounds + b.Rounds
	gbps := (a.Gbps*float64(a.Rounds) + b.Gbps*float64(b.Rounds)) / float64(rounds)
	return report.Point{Seconds: a.Seconds, Rounds: rounds, Gbps: gbps, LowestGbps: min(a.LowestGbps, b.LowestGbps)}
}

func (h *history) add(round report.Point) {
	if len(h.points) == mostPoints && h.points[mostPoints-1].Rounds == h.roundsPerPoint {
		for i := range mostPoints / 2 {
			h.points[i] = joined(h.points[2*i], h.points[2*i+1])
		}
		h.points, h.roundsPerPoint = h.points[:mostPoints/2], 2*h.roundsPerPoint
	}
	if last := len(h.points) - 1; last >= 0 && h.points[last].Rounds < h.roundsPerPoint {
		h.points[last] = joined(h.points[last], round)
	} else {
		h.points = append(h.points, round)
	}
}

// addLoads writes the sums into the report. names is as in addRail.
func (l *loadedRail) addLoads(out *report.Report, names []string) {
	for _, sum := range l.sums {
		out.Loads = append(out.Loads, l.describeSum(sum, names))
	}
	for _, pattern := range l.run.Loads {
		if h := l.histories[pattern]; h != nil {
			for i, p := range h.points {
				h.points[i].Seconds, h.points[i].Gbps, h.points[i].LowestGbps = float64(int(p.Seconds)), stats.Round(p.Gbps), stats.Round(p.LowestGbps)
			}
			out.History = append(out.History, report.History{Pattern: pattern, Rail: escape.Line(l.name), Points: h.points})
		}
	}
}

func (l *loadedRail) describeSum(sum *loadSum, names []string) report.Load {
	load := report.Load{
		Pattern: sum.pattern, Rail: escape.Line(l.name), Seconds: stats.Round(sum.total.seconds), Gbps: stats.Round(sum.total.value()),
		Counters: sum.counters,
	}
	for _, p := range slices.SortedFunc(maps.Keys(sum.senders), func(a, b *port) int { return cmp.Or(a.host.index-b.host.index, a.id-b.id) }) {
		sender := report.Sender{Name: names[p.id], Gbps: stats.Round(sum.senders[p].value())}
		if sum.port != nil && sum.total.sum > 0 {
			sender.Share = stats.Round(sum.senders[p].sum / sum.total.sum)
		}
		load.Senders = append(load.Senders, sender)
	}
	if sum.port != nil {
		load.Receiver = names[sum.port.id]
	}
	if across := sum.acrossLeaves.value(); sum.pattern == report.Bisection && across > 0 && l.usual.gbps > 0 {
		load.Oversubscription = stats.Round(max(l.usual.gbps/across, 1))
	}
	if w := sum.bystander; sum.loaded.seconds > 0 {
		load.Bystander = &report.Bystander{From: names[w.from.id], To: names[w.to.id], IdleUS: stats.Round(w.idle), LoadedUS: stats.Round(sum.loaded.value())}
	}
	return load
}

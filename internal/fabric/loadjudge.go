package fabric

// One round proves nothing, because flows collide by chance and a port shares the bad luck of its partner. A gauge is
// therefore blamed only if it falls short in several rounds in a row, each with other partners. The more often that
// healthy gauges have fallen short, the more rounds it takes.

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/locate"
)

// A record is the history of one gauge.
type record struct {
	// latest is the figure of the gauge's latest round, and start is that of its first.
	latest, start *loadFigure
	rounds        int
	// streak counts the latest rounds in which it has fallen short. The first of them began at since.
	streak int
	since  time.Time
	// partner is set if the port has had only one partner in all those rounds.
	partner *port
	// isReported says that a finding covers it.
	isReported bool
	// trials counts the rounds of its trial in which it has fallen short. excusedGbps, unless 0, is a figure that a trial has excused.
	isOnTrial   bool
	trials      int
	excusedGbps float64
}

// noise says how often the gauges of one kind have fallen short, and have then recovered.
type noise struct{ judged, recovered int }

type loadJudge struct {
	// records has them in the order of their first rounds.
	records  []*record
	recordOf map[gauge]*record
	// noises has a gauge without its port and its link as its key.
	noises    map[gauge]*noise
	slowLinks map[locate.Part]bool
	// isUneven says that a leaf or the whole rail has been found slow.
	isUneven bool
	// tried has the records that are on trial in this round, and excused has those that have passed a trial, as they were then.
	tried   []*record
	excused []record
	// pairGbps is what a typical pair had before the loads. declines has the findings of a retested report that have a FirstGbps.
	pairGbps float64
	declines finding.List
	// margins are those of the latest round.
	margins     loadMargins
	wasCPUBound bool
	// ended is when the planned rounds were over. Further rounds are only for the suspects of that time.
	ended time.Time
}

func newLoadJudge() loadJudge {
	return loadJudge{recordOf: make(map[gauge]*record), noises: make(map[gauge]*noise), slowLinks: make(map[locate.Part]bool)}
}

const (
	// leastShareOfPair is low, because a port under load may share its PCIe link with another port.
	leastShareOfPair = 0.4
	// falseAlarms is the chance that some healthy gauge of one kind has a streak that is long enough to be blamed.
	falseAlarms                   = 0.002
	shortestStreak, longestStreak = 3, 16
)

func (g gauge) kind() gauge { return gauge{pattern: g.pattern, role: g.role} }

// neededStreak returns the number of rounds that chance does not explain.
func (n *noise) neededStreak() int {
	if n.recovered == 0 {
		return shortestStreak
	}
	chance := float64(n.recovered) / float64(n.judged+1)
	return min(max(int(math.Ceil(math.Log(falseAlarms/float64(n.judged))/math.Log(chance))), shortestStreak), longestStreak)
}

func (r *record) isSuspect() bool {
	p := r.latest.port
	return r.streak > 0 && !r.isReported && (p == nil || !p.isBlamed && p.isUp() && !p.isCutOff())
}

// hasSuspect reports whether more rounds of a pattern are needed to settle a gauge.
func (l *loadedRail) hasSuspect(pattern report.Pattern) bool {
	return slices.ContainsFunc(l.records, func(r *record) bool { return r.latest.pattern == pattern && l.isUnsettled(r) }) ||
		pattern == report.Incast && len(l.suspectReceivers()) > 0
}

// evidence rises whenever a round has told something about a gauge that is unsettled.
func (l *loadedRail) evidence() (count int) {
	for _, r := range l.records {
		if r.since.Before(l.ended) && r.streak > 0 {
			count += r.rounds + r.trials
		}
	}
	return count + len(l.run.findings) + len(l.excused)
}

func (l *loadedRail) isUnsettled(r *record) bool { return l.isOpen(r) && r.since.Before(l.ended) }

// isOpen leaves out the suspects that are no longer judged, because a finding explains them.
func (l *loadedRail) isOpen(r *record) bool {
	return r.isSuspect() && l.isJudged(r.latest.gauge) && !l.isOutageOpen
}

// isJudged is false for a gauge that a slow link would spoil, once such a link is known.
func (l *loadedRail) isJudged(g gauge) bool {
	const fewSenders = 8
	needsEveryPort := g.pattern == report.AllToAll && g.role == typical || // Every port may have a stream to the one at fault.
		g.pattern == report.Incast && g.role != sending && len(l.ports) <= fewSenders // The other senders cannot make up for it.
	if needsEveryPort && slices.ContainsFunc(l.ports, func(p *port) bool { return p.isBlamed }) {
		return false
	}
	return len(l.slowLinks) == 0 && !l.isUneven || g.pattern == report.Bisection && g.role != typical
}

func (l *loadedRail) hasLongSuspect() bool {
	return slices.ContainsFunc(l.records, func(r *record) bool {
		return r.latest.pattern == report.Bisection && r.streak >= shortestStreak && r.isSuspect()
	})
}

// receiverFigures returns the latest total of each port that has been the receiver of an incast, compared with the others.
func (l *loadedRail) receiverFigures(fresh []*loadFigure) []*loadFigure {
	all := slices.Clone(fresh)
	for _, r := range l.records {
		f := r.latest
		if f.pattern == report.Incast && f.role == receiving && !f.port.isBlamed && f.port.isUp() && !f.port.isCutOff() &&
			!slices.ContainsFunc(fresh, func(other *loadFigure) bool { return other.port == f.port }) {
			all = append(all, new(*f))
		}
	}
	compareSiblings(all, l.margins.siblings)
	return all
}

// suspectReceivers includes the receivers whose turn came before there were other receivers to compare them with.
func (l *loadedRail) suspectReceivers() map[*port]bool {
	suspects := make(map[*port]bool)
	for _, f := range l.receiverFigures(nil) {
		if f.short.standard != 0 && l.isJudged(f.gauge) && !l.isOutageOpen && l.recordOf[f.gauge].excusedGbps == 0 {
			suspects[f.port] = true
		}
	}
	return suspects
}

func (l *loadedRail) judgeRound(pattern report.Pattern, began time.Time, streams []*stream) {
	l.chooseMargins(streams)
	var figures []*loadFigure
	if pattern == report.Incast {
		figures = l.incastFigures(streams)
	} else {
		figures = l.evenFigures(pattern, streams)
	}
	for _, f := range figures {
		if l.isJudged(f.gauge) {
			l.note(f, began)
		}
	}
	// The links come first, because a slow link explains the ports behind it.
	for _, r := range slices.SortedStableFunc(slices.Values(l.records), func(a, b *record) int { return int(a.latest.role - b.latest.role) }) {
		if l.isOpen(r) && r.streak >= l.noises[r.latest.kind()].neededStreak() {
			l.blame(r)
		}
	}
}

// evenFigures is for the patterns in which every port sends and receives.
func (l *loadedRail) evenFigures(pattern report.Pattern, streams []*stream) []*loadFigure {
	figures, badLinks := l.linkFigures(streams), maps.Clone(l.slowLinks)
	for _, f := range figures {
		if f.short.standard != 0 {
			badLinks[f.link] = true
		}
	}
	isSpoiled := func(s *stream) bool {
		return pattern == report.Bisection && (s.from.isBlamed || s.to.isBlamed) ||
			slices.ContainsFunc(s.strands, func(one *strand) bool { return one.crossesOneOf(badLinks) })
	}
	sent, received := portFigures(pattern, sending, streams, isSpoiled), portFigures(pattern, receiving, streams, isSpoiled)
	compareSiblings(sent, l.margins.siblings)
	compareSiblings(received, l.margins.siblings)
	ports := slices.Concat(sent, received)
	return slices.Concat(figures, ports, l.compareWithStandards(typicalOf(ports), ports))
}

func (l *loadedRail) incastFigures(streams []*stream) (figures []*loadFigure) {
	never := func(*stream) bool { return false }
	for _, group := range byReceiver(streams) {
		if shares := portFigures(report.Incast, sending, group, never); !group[0].to.isBlamed {
			compareSiblings(shares, l.margins.incastSenders)
			figures = append(figures, shares...)
		}
	}
	totals := portFigures(report.Incast, receiving, streams, never)
	for _, f := range totals {
		f.local, f.crowd = min(f.local, 1), 1 // A receiver that has no sender at its own leaf depends on the uplinks alone.
	}
	all := l.receiverFigures(totals)
	return slices.Concat(figures, totals, l.compareWithStandards(typicalOf(all), totals))
}

// compareWithStandards compares the typical port with the user's bound and with its own start. A port is compared with
// those only if the typical port meets them, since otherwise the fault is the rail's. It returns the typical figure, if there is one.
func (l *loadedRail) compareWithStandards(usual *loadFigure, ports []*loadFigure) []*loadFigure {
	if usual == nil {
		return nil
	}
	bounds, margin := l.run.Bounds, l.margins.start
	boundOf := func(p *port) float64 { return max(bounds.MinGbps, bounds.MinShare*p.Gbps) }
	var usualStart float64
	if r := l.recordOf[usual.gauge]; r != nil {
		usualStart = r.start.gbps
	}
	usual.compare(ofBounds, boundOf(usual.partner), 1)
	usual.compare(ofStart, max(usualStart, l.earlierStart(usual.gauge)), margin)
	// No design gives an incast less than one pair has, or has uplinks between so few hosts.
	if usual.partner.Kind == host.NIC && (usual.pattern == report.Incast || len(l.ports) <= leastSiblings) {
		usual.compare(ofPairs, l.pairGbps, leastShareOfPair)
	}
	usual.compare(ofNothing, math.SmallestNonzeroFloat64, 1)
	usual.partner = nil
	for _, f := range ports {
		if usual.short.standard != 0 {
			break
		}
		f.compare(ofBounds, boundOf(f.port), 1)
		f.compare(ofStart, l.earlierStart(f.gauge), margin)
		// A lucky start sets no standard.
		if r := l.recordOf[f.gauge]; r != nil && r.start.local == f.local {
			f.compare(ofStart, min(r.start.at(f.crowd), usualStart), margin)
		}
		f.compare(ofNothing, math.SmallestNonzeroFloat64, 1)
	}
	return []*loadFigure{usual}
}

// earlierStart returns the figure from which a gauge has declined in the report that is retested, or 0.
func (l *loadedRail) earlierStart(g gauge) float64 {
	for _, f := range l.declines {
		isRails := g.port == nil && (f.Rail == l.name || f.IsShared && l.run.isCable(l.rail))
		isPorts := g.port != nil && (slices.Contains(f.Endpoints, g.port.host.name) || slices.Contains(f.Endpoints, g.port.host.name+"/"+g.port.Interface))
		if f.Load == string(g.pattern) && (isRails || isPorts) {
			return f.FirstGbps
		}
	}
	return 0
}

// note adds a figure to the record of its gauge.
func (l *loadedRail) note(f *loadFigure, began time.Time) {
	r := l.recordOf[f.gauge]
	if r == nil {
		r = &record{start: f}
		l.recordOf[f.gauge], l.records = r, append(l.records, r)
	}
	n := cmp.Or(l.noises[f.kind()], new(noise))
	r.latest, l.noises[f.kind()] = f, n
	r.rounds++
	n.judged++
	if r.excusedGbps > 0 && f.gbps >= l.margins.siblings*r.excusedGbps {
		f.short = shortfall{}
	}
	switch {
	case f.short.standard == 0:
		n.recovered, r.streak, r.trials, r.isOnTrial = n.recovered+r.streak, 0, 0, false
	case r.streak == 0:
		r.streak, r.since, r.partner = 1, began, f.partner
	case r.partner != f.partner:
		r.streak, r.partner = r.streak+1, nil
	default:
		r.streak++
	}
}

package fabric

// This file has the words of the findings about a gauge that falls short under load.

import (
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/topology"
)

// finding returns the finding without its place. lead says what is at fault, and subject begins the sentence that has the figure.
func (r *record) finding(lead, subject string) finding.Finding {
	f := r.latest
	verb := map[role]string{carrying: "carries", sending: "sends", receiving: "receives", typical: "has"}[f.role]
	text := fmt.Sprintf("%s Under the load %s, %s %s %v. It fell short in %d rounds in a row, from %s.",
		lead, f.pattern, subject, verb, f.short, r.streak, timeInWords(r.since))
	out := finding.Finding{Cause: finding.Slow, Text: text, Load: string(f.pattern), Time: reportTime(r.since)}
	if f.short.standard == ofStart {
		out.FirstGbps = stats.Round(f.short.expected)
	}
	return out
}

func (l *loadedRail) blame(r *record) {
	switch r.latest.role {
	case carrying:
		l.blameLoadedLink(r)
	case typical:
		l.blameLoadedRail(r)
	case sending, receiving:
		l.blamePort(r)
	}
}

// blameLoadedLink also names each link that the very same flows have crossed.
func (l *loadedRail) blameLoadedLink(r *record) {
	var parts []topology.Part
	for _, other := range l.records {
		if other.latest.role == carrying && other.streak >= r.streak && slices.Equal(other.latest.flows, r.latest.flows) {
			other.isReported, l.slowLinks[other.latest.link] = true, true
			parts = append(parts, l.chart.Part(other.latest.link))
		}
	}
	var placed finding.Finding
	l.chart.place(parts, culprit{}, &placed)
	f := r.finding(fmt.Sprintf("In the rail %s, the fault is in %s.", l.name, placed.Place), "it")
	f.Links, f.Place, f.Cure = placed.Links, placed.Place, l.chart.cureFor(finding.Slow)
	l.findInRail(f)
	for _, other := range l.records { // The link may have caused their streaks, so they start again.
		other.streak, other.trials, other.isOnTrial = 0, 0, false
	}
}

// blameLoadedRail waits for a port that lags behind its siblings. In a small rail, that port may slow all the others down.
func (l *loadedRail) blameLoadedRail(r *record) {
	if r.streak < longestStreak && slices.ContainsFunc(l.records, func(other *record) bool {
		return other.latest.port != nil && other.latest.pattern != report.Incast && other.streak > 1 && l.isOpen(other)
	}) {
		return
	}
	l.isUneven = true
	f := r.finding(fmt.Sprintf("Most of the rail %s is slow.", l.name), "a typical port")
	f.Cure = l.loadCure()
	if l.run.isCable(l.rail) {
		f.IsShared = true
		l.findAt(f, l.ports...)
	} else {
		l.findInRail(f)
	}
}

// blamePort blames the uplinks if all ports of the leaf fall short. Otherwise it puts the port on trial.
func (l *loadedRail) blamePort(r *record) {
	p := r.latest.port
	if r.isOnTrial || l.hasWiderSuspect(r) && r.streak < longestStreak { // That suspect gets the chance to explain the port first.
		return
	}
	leaf := slices.DeleteFunc(l.livePorts(), func(other *port) bool { return other.leaf != p.leaf || other.isBlamed })
	isWholeLeaf := p.leaf != "" && len(leaf) > 1 && !slices.ContainsFunc(leaf, func(other *port) bool {
		own := l.recordOf[gauge{pattern: r.latest.pattern, role: r.latest.role, port: other}]
		return own == nil || 2*own.streak < r.streak
	})
	if isWholeLeaf && r.latest.pattern != report.Incast {
		l.blameLoadedLeaf(r, leaf)
	} else {
		r.isOnTrial = true
	}
}

// hasWiderSuspect reports whether a link has fallen short more than once in a row. For an incast the whole rail counts too,
// because its receivers are compared with figures of earlier rounds.
func (l *loadedRail) hasWiderSuspect(than *record) bool {
	return slices.ContainsFunc(l.records, func(r *record) bool {
		isWider := r.latest.role == carrying || r.latest.role == typical && than.latest.pattern == report.Incast
		return isWider && r.streak > 1 && l.isOpen(r)
	})
}

// convict blames both ports if the port has had only one partner.
func (l *loadedRail) convict(r *record) {
	p := r.latest.port
	if r.partner != nil {
		f := r.finding(fmt.Sprintf("%v, %v or the link between them is at fault.", p, r.partner), p.host.name)
		f.Cure, f.IsShared = slowCure(p.endpoint), true
		l.findAt(f, p, r.partner)
		return
	}
	f := r.finding(fmt.Sprintf("%v is at fault.", p), "it")
	f.Text, f.Cure = f.Text+" It also fell short while the other hosts sent nothing else.", slowCure(p.endpoint).NarrowedTo(p.host.name)
	l.findAt(f, p)
}

// blameLoadedLeaf names both leaves of a rail that has only two, because all their traffic crosses the uplinks of both.
func (l *loadedRail) blameLoadedLeaf(r *record, members []*port) {
	var leaves []string
	for _, p := range l.ports {
		leaves = append(leaves, p.leaf)
	}
	leaves, place := slices.Compact(leaves), "the uplinks of "+members[0].leaf
	if len(leaves) == 2 {
		members, place = l.ports, fmt.Sprintf("the uplinks of %s or of %s", leaves[0], leaves[1])
	} else {
		leaves = []string{members[0].leaf}
	}
	f := r.finding(fmt.Sprintf("In the rail %s, the fault is in %s, because all hosts of the leaf fall short.", l.name, place), r.latest.port.host.name)
	f.Switches, f.Place = leaves, place
	f.Cure = l.run.rerunAfter("check that all uplinks are up, and have their full speed")
	l.findInRail(f)
	l.isUneven = true
	for _, p := range members {
		p.isBlamed = true
	}
}

// findAt adds an error that names ports.
func (l *loadedRail) findAt(f finding.Finding, ports ...*port) {
	l.run.find(f, endpointsOf(ports)...)
	for _, p := range ports {
		p.isBlamed = p.isBlamed || f.IsError()
	}
}

// reportUnsettled keeps a gauge from passing that fell short to the end, but in too few rounds to be blamed.
func (l *loadedRail) reportUnsettled() {
	for _, r := range l.records {
		if !l.isUnsettled(r) || r.latest.port == nil {
			continue
		}
		f := r.finding(fmt.Sprintf("%v may be slow, but the further rounds could not settle that.", r.latest.port), "it")
		f.Cause, f.Cure = finding.NotTested, l.run.rerun("Give a longer time", "--duration", "TIME")
		l.findAt(f, r.latest.port)
	}
}

// byReceiver keeps the order of the streams.
func byReceiver(streams []*stream) (groups [][]*stream) {
	places := make(map[*port]int)
	for _, s := range streams {
		if _, isKnown := places[s.to]; !isKnown {
			places[s.to], groups = len(groups), append(groups, nil)
		}
		groups[places[s.to]] = append(groups[places[s.to]], s)
	}
	return groups
}

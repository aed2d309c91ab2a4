package fabric

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
)

// A loadedRail is one rail under load. Its size does not depend on how long the loads run.
type loadedRail struct {
	*rail
	run *run
	// ports has the endpoints that were up when the loads began, leaf by leaf.
	ports  []*port
	portOf map[*endpoint]*port
	random *rand.Rand
	// isFaulty says that the earlier tests have found a fault between the hosts, which would spoil any comparison.
	isFaulty bool

	loadPlan
	loadJudge
	loadSums
	vigil

	// broken counts the connections that have failed for no known reason, and firstBreak describes the first.
	broken     int
	firstBreak finding.Finding
	// limited says why a port had no room for a probe.
	limited map[*port]string
}

func (r *run) newLoadedRail(rail *rail) *loadedRail {
	l := &loadedRail{
		rail: rail, run: r, portOf: make(map[*endpoint]*port), random: rand.New(rand.NewPCG(2, uint64(len(rail.endpoints)))),
		loadPlan: newLoadPlan(), loadJudge: newLoadJudge(), loadSums: newLoadSums(), limited: make(map[*port]string),
	}
	var lackGPUs []*endpoint
	for _, e := range rail.endpoints {
		if e.isUp() && r.LoadsGPUs && e.withGPU().Gbps == 0 {
			lackGPUs = append(lackGPUs, e)
		} else if e.isUp() {
			l.portOf[e] = &port{endpoint: e}
			l.ports = append(l.ports, l.portOf[e])
		}
	}
	if lackGPUs != nil {
		text := fmt.Sprintf("%s of %s had no load, because --gpu needs a NIC that works with the memory of its nearest GPU. The first is %v.",
			finding.Count(len(lackGPUs), "port"), rail.name, lackGPUs[0])
		r.find(finding.Finding{Cause: finding.NotTested, Cure: finding.NewCure(lackGPUs[0].host.name, "", "krpingd doctor --loopback"), Text: text}, lackGPUs...)
	}
	slices.SortStableFunc(l.ports, func(a, b *port) int { return cmp.Compare(a.leaf, b.leaf) })
	if pairs := rail.byBandwidth(); len(pairs) > 0 {
		l.pairGbps = slowerOf(pairs[len(pairs)/2].directions)
	}
	if r.Retested != nil {
		l.declines = slices.DeleteFunc(slices.Clone(r.Retested.Findings), func(f finding.Finding) bool { return f.FirstGbps == 0 })
	}
	for _, f := range r.findings {
		if !f.IsError() {
			continue
		}
		l.isFaulty = l.isFaulty || f.rail == rail && f.Hosts == nil
		for _, e := range f.endpoints {
			if p := l.portOf[e]; p != nil {
				p.isBlamed = true
			}
		}
	}
	return l
}

// livePorts leaves out the ports that have no agent, and those that nobody can reach at present.
func (l *loadedRail) livePorts() []*port {
	return slices.DeleteFunc(slices.Clone(l.ports), func(p *port) bool { return !p.isUp() || p.isCutOff() })
}

func (l *loadedRail) hasTwoAgents() bool {
	first := slices.IndexFunc(l.ports, (*port).isUp)
	return first >= 0 && slices.ContainsFunc(l.ports, func(p *port) bool { return p.isUp() && p.host != l.ports[first].host })
}

func endpointsOf(ports []*port) (ends []*endpoint) {
	for _, p := range ports {
		ends = append(ends, p.endpoint)
	}
	return ends
}

// endRound takes the figures of the round's streams. A round that was cut short is counted, but is not judged.
func (l *loadedRail) endRound(pattern report.Pattern, began time.Time, isWhole bool) {
	var measured []*stream
	for _, s := range l.streams {
		if s.seconds > 0 && s.from.isUp() && l.checkConnections(s, pattern, began) {
			measured = append(measured, s)
		}
	}
	l.streams = nil
	if l.tried == nil {
		l.addRound(pattern, began, measured)
	}
	switch {
	case !isWhole || measured == nil || l.isFaulty || l.isOutageOpen:
	case l.tried != nil:
		l.judgeTrial(measured)
	default:
		l.judgeRound(pattern, began, slices.DeleteFunc(measured, func(s *stream) bool { return s.from.isCutOff() || s.to.isCutOff() }))
	}
}

// checkConnections notes the failures of a stream. It returns false if a host had no room for the stream.
func (l *loadedRail) checkConnections(s *stream, pattern report.Pattern, began time.Time) bool {
	for _, one := range s.strands {
		switch {
		case one.Failure == nil || one.Breaks == 0 && one.Bytes > 0:
		case one.Failure.IsLimit:
			l.limited[s.from] = one.Failure.Text
			return false
		case !l.isFaulty && !s.from.isBlamed && !s.to.isBlamed:
			l.broken++
			if l.broken == 1 {
				l.firstBreak = finding.Finding{Load: string(pattern), Time: reportTime(began),
					Text: fmt.Sprintf("The first was from %v to %v, in %s at %s: %s.", s.from, s.to, pattern, timeInWords(began), one.Failure.Text)}
			}
		}
	}
	return true
}

// conclude adds the findings that sum up the whole time under load.
func (l *loadedRail) conclude(isStopped bool) {
	l.findOutages(time.Now().Add(2 * shortestOutage))
	l.reportOutages()
	l.reportFlaps()
	l.reportCorruption()
	l.reportCongestion()
	l.reportExcused()
	if l.broken > 0 && l.outages == nil && !l.hasLostAgent() {
		f := l.firstBreak
		f.Cause, f.Cure = finding.Disconnected, l.loadCure()
		f.Text = fmt.Sprintf("In the rail %s, %s failed under load. %s", l.name, finding.Count(l.broken, "connection"), f.Text)
		l.findInRail(f)
	}
	if l.isFaulty && len(l.sums) > 0 {
		l.run.note("%s: the figures under load were not judged, because the network has a fault", l.name)
	}
	if l.wasCPUBound {
		l.run.note("%s: the hosts' CPUs were the bottleneck, so the figures under load do not show the speed of the network", l.name)
	}
	if !isStopped {
		l.reportUnsettled()
		l.reportUnloaded()
	}
}

func (l *loadedRail) hasLostAgent() bool {
	return slices.ContainsFunc(l.ports, func(p *port) bool { return !p.isUp() })
}

func (l *loadedRail) findInRail(f finding.Finding) {
	l.run.findings = append(l.run.findings, located{Finding: f, rail: l.rail})
}

// reportUnloaded names the healthy ports that some pattern has left out.
func (l *loadedRail) reportUnloaded() {
	var missed []*endpoint
	var reason string
	for _, p := range l.ports {
		isMissed := slices.ContainsFunc(l.run.Loads, func(pattern report.Pattern) bool { return !l.hasRun[patternAt{pattern, p}] })
		if p.isUp() && !p.isBlamed && (isMissed || l.limited[p] != "") {
			missed, reason = append(missed, p.endpoint), cmp.Or(reason, l.limited[p])
		}
	}
	if missed == nil {
		return
	}
	cure := doctor.LimitsCure("those hosts")
	if reason == "" {
		reason, cure = "there was no partner that answered", l.run.rerun("Run this after the other findings are mended")
	}
	text := fmt.Sprintf("%s of %s could not be tested under every load: %s.", finding.Count(len(missed), "port"), l.name, reason)
	l.run.find(finding.Finding{Cause: finding.NotTested, Cure: cure, Text: text}, missed...)
}

func reportTime(t time.Time) time.Time { return t.UTC().Truncate(100 * time.Millisecond) }

func timeInWords(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 MST") }

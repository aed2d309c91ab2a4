package fabric

// A healthy port can fall short in every round, if fixed routes give it a link that it must share. So a port is blamed
// only after a trial, which is rounds in which only the hosts on trial have streams.

import (
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/hostlist"
)

const (
	// trialRounds is two, because the first partner may have been the slow one.
	trialRounds = 2
	// One port in trialShare may be on trial at a time. So few are unlikely to share a link.
	trialShare = 16
)

// narrowToTrial leaves only the streams of the hosts that are on trial, if the pattern has any such hosts.
func (l *loadedRail) narrowToTrial(pattern report.Pattern) {
	l.tried = nil
	isTried, hasLeaf := make(map[*node]bool), make(map[string]bool)
	for _, i := range l.random.Perm(len(l.records)) {
		r := l.records[i]
		p := r.latest.port
		if !r.isOnTrial || r.latest.pattern != pattern || !l.isOpen(r) || len(isTried) > len(l.ports)/trialShare || hasLeaf[p.leaf] {
			continue
		}
		if slices.ContainsFunc(l.streams, r.isAbout) {
			l.tried, isTried[p.host], hasLeaf[p.leaf] = append(l.tried, r), true, p.leaf != ""
		}
	}
	if l.tried != nil {
		l.streams = slices.DeleteFunc(slices.Clone(l.streams), func(s *stream) bool { return !isTried[s.from.host] && !isTried[s.to.host] })
	}
}

// isAbout reports whether a stream counts for the gauge of a port.
func (r *record) isAbout(s *stream) bool {
	return r.latest.role == sending && s.from == r.latest.port || r.latest.role == receiving && s.to == r.latest.port
}

// judgeTrial excuses each port that does well alone. Such a port is suspected again only if its figure falls further.
func (l *loadedRail) judgeTrial(streams []*stream) {
	for _, r := range l.tried {
		var gbps float64
		own := slices.DeleteFunc(slices.Clone(streams), func(s *stream) bool { return !r.isAbout(s) })
		for _, s := range own {
			gbps += s.gbps
		}
		switch {
		case len(own) == 0 || !l.isOpen(r) || len(own) == 1 && (own[0].from.isBlamed || own[0].to.isBlamed):
		case gbps >= r.latest.least:
			l.excused = append(slices.DeleteFunc(l.excused, func(old record) bool { return old.latest.gauge == r.latest.gauge }), *r)
			r.excusedGbps, r.streak, r.trials, r.isOnTrial = r.latest.gbps, 0, 0, false
		default:
			r.trials++
			if r.trials == trialRounds {
				l.convict(r)
			}
		}
	}
}

// reportExcused gives an error only if the ports have missed a bound, or have declined. Otherwise the network is merely uneven.
func (l *loadedRail) reportExcused() {
	if l.excused == nil || l.wasCPUBound {
		return
	}
	var ports []*port
	worst := l.excused[0]
	for _, r := range l.excused {
		ports = append(ports, r.latest.port)
		if worst.latest.short.standard == ofOthers {
			worst = r
		}
	}
	lead := fmt.Sprintf("In the rail %s, %.200s fell short only while other hosts were sending, so the cause is in links that they share.",
		l.name, hostlist.Compress(hostNames(endpointsOf(ports))))
	f := worst.finding(lead, worst.latest.port.host.name)
	if worst.latest.short.standard == ofOthers {
		l.run.note("%s", f.Text)
		return
	}
	f.Cure = l.run.rerunAfter("check the routes and the speeds of the uplinks")
	l.findInRail(f.As(finding.Error))
}

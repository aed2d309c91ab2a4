package fabric

// Watches are gentle pings that run beside the loads, and also between the rounds. Every byte of them is checked.
// Each port has several, to different partners, and so does each link whose flows are known.

import (
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/locate"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

const (
	watchSize, watchInterval = 4096, 100 * time.Millisecond
	// linkWatchSize is small, because the watches of the links are many, and must not take their bandwidth from the load.
	linkWatchSize = 64
	// watchesPerLink is enough to tell a link from the others on their paths. A port takes part in at most mostWatches.
	watchesPerLink, mostWatches = 3, 24
	// idleTime gives a watch its latency with no load.
	idleTime = 5 * watchInterval
)

type watch struct {
	from, to *port
	// flow is nil unless the path of its pings is known. The path of the answers is never known.
	flow    *flow
	answers int
	// latency is in microseconds, in this round. idle is the latency with no load.
	latency mean
	idle    float64
	// silence is set while the watch has no answer.
	silence   *silence
	isCorrupt bool
}

// A vigil is the watches of one rail, with what they have seen.
type vigil struct {
	watches []*watch
	// watchedPorts is how many ports were up when the watches were planned.
	watchedPorts int
	// pending has the recent silences that are not yet part of an outage.
	pending []*silence
	outages []*outage
	// isOutageOpen says that some path is dead at present, between ports that take part in the loads.
	isOutageOpen bool
	corrupted    []corruption
}

func (w *watch) spec() probe.Spec {
	spec := probe.Spec{Path: probe.PathTo(w.to.server, w.from.Endpoint, w.from.rail.class.Class)}
	spec.Traffic = probe.Traffic{Kind: krping.Ping, Size: watchSize, Validate: true, Interval: watchInterval, Timeout: loadTimeout}
	if w.from.Kind == host.NIC {
		spec.AckTimeout = nicAckTimeout
	}
	if w.flow != nil {
		spec.Size = linkWatchSize
	}
	if w.flow != nil && w.from.Transport == verbs.RoCE {
		spec.SourcePort = w.flow.port()
	}
	return spec
}

func (w *watch) isUp() bool { return w.from.isUp() && w.to.isUp() }

func (w *watch) isStarting() bool { return w.isUp() && w.answers == 0 && !w.silence.isLong() }

// isCutOff reports whether all watches of a port have long been silent.
func (p *port) isCutOff() bool {
	return !slices.ContainsFunc(p.watches, func(w *watch) bool { return w.isUp() && !w.silence.isLong() })
}

func (l *loadedRail) upPorts() []*port {
	return slices.DeleteFunc(slices.Clone(l.ports), func(p *port) bool { return !p.isUp() })
}

// needsNewWatches is true once a host has been lost, because its partners then have too few watches.
func (l *loadedRail) needsNewWatches() bool { return len(l.upPorts()) != l.watchedPorts }

// planWatches has each port ping the next host, which is usually at its own leaf, and a port that is far away.
// A port that is at fault gets watches too, but is nobody's only partner.
func (l *loadedRail) planWatches() {
	l.findOutages(time.Now().Add(2 * shortestOutage))
	ports := l.upPorts()
	l.watches, l.watchedPorts = nil, len(ports)
	for _, p := range l.ports {
		p.watches = nil
	}
	healthy := slices.DeleteFunc(slices.Clone(ports), func(p *port) bool { return p.isBlamed })
	if len(hostNames(endpointsOf(healthy))) < 2 {
		healthy = ports
	}
	next := 0
	for i, from := range ports {
		if next < len(healthy) && healthy[next] == from {
			next++
		}
		first := next
		if from.isBlamed { // Their watches are spread over all healthy ports.
			first = i
		}
		near, far := partnerFrom(healthy, first, from), partnerFrom(healthy, first-1+len(healthy)/2, from)
		l.addWatch(from, near, nil)
		if far != near {
			l.addWatch(from, far, nil)
		}
	}
	if l.chart != nil && len(ports) > 0 && ports[0].Transport != verbs.IWARP {
		l.watchLinks()
	}
}

// partnerFrom returns the first port of another host, from that place in the ring onwards. It returns nil if there is none.
func partnerFrom(ring []*port, place int, of *port) *port {
	for i := range ring {
		if p := ring[(place+i+len(ring))%len(ring)]; p.host != of.host {
			return p
		}
	}
	return nil
}

func (l *loadedRail) addWatch(from, to *port, f *flow) {
	if to == nil {
		return
	}
	w := &watch{from: from, to: to, flow: f}
	l.watches, from.owner.watches = append(l.watches, w), append(from.owner.watches, w)
	from.watches, to.watches = append(from.watches, w), append(to.watches, w)
}

// watchLinks takes flows of the survey. The watches of one link come from different pairs, as long as there are enough pairs.
func (l *loadedRail) watchLinks() {
	counts, isTaken := make(map[locate.Part]int), make(map[*flow]bool)
	for wanted := 1; wanted <= watchesPerLink; wanted++ {
		for _, i := range l.random.Perm(len(l.chart.bundles)) {
			for f := range flowsOf(l.chart.bundles[i : i+1]) {
				from, to, links := l.portOf[f.from()], l.portOf[f.to()], l.chart.linksOf(f)
				isUsable := func(p *port) bool { return p != nil && p.isUp() && !p.isBlamed && len(p.watches) < mostWatches }
				if isTaken[f] || !f.isCertain || !isUsable(from) || !isUsable(to) ||
					!slices.ContainsFunc(links, func(link locate.Part) bool { return counts[link] < wanted }) {
					continue
				}
				isTaken[f] = true
				l.addWatch(from, to, f)
				for _, link := range links {
					counts[link]++
				}
			}
		}
	}
}

// noteWatch takes a reading that arrived at that time.
func (l *loadedRail) noteWatch(w *watch, r agent.WatchReading, at time.Time) {
	hadAnswers, open := w.answers > 0, w.silence
	w.answers, w.silence = w.answers+r.Answers, nil
	w.latency.add(float64(r.Latency)/float64(time.Microsecond), float64(r.Answers))
	isLimited := r.Failure != nil && r.Failure.IsLimit && w.answers == 0
	if isLimited {
		l.limited[w.from] = r.Failure.Text
	}
	for i, reported := range r.Silences {
		s := open
		if i > 0 || s == nil {
			s = &silence{watch: w, began: at.Add(-reported.Began)}
			// A watch that has never had an answer adds nothing to what is known of a faulty part.
			s.isExplained = !hadAnswers && i == 0 && (l.isFaulty || w.from.isBlamed || w.to.isBlamed)
			l.pending = append(l.pending, s)
		}
		s.until, s.hasEnded, s.isExplained = at.Add(-reported.Ended), reported.Ended > 0, s.isExplained || isLimited
		if !s.hasEnded {
			w.silence = s
		}
	}
	if r.Failure != nil && r.Failure.Cause == finding.Corruption && !w.isCorrupt && !w.from.isBlamed && !w.to.isBlamed {
		w.isCorrupt = true
		l.noteCorruption(w, r.Failure.Text, at)
	}
}

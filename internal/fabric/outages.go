package fabric

// An outage is silences of several watches at one time. It is a port's if all watches of that port were silent, and
// otherwise it is in the network.

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/locate"
)

const (
	// shortestOutage is longer than a few lost packets in a row can keep a watch waiting.
	shortestOutage = 1500 * time.Millisecond
	// mostTimes is how many times of one outage are listed, and mostPlaces is how many places in the network get a finding of their own.
	mostTimes, mostPlaces = 5, 32
)

// A silence is a time in which a watch had no answer. The times are those of the coordinator.
type silence struct {
	*watch
	began, until time.Time
	hasEnded     bool
	// isExplained says that an outage or an earlier finding covers it.
	isExplained bool
}

// isLong is false for nil.
func (s *silence) isLong() bool { return s != nil && s.until.Sub(s.began) >= shortestOutage }

// An outage is all the times at which one place has been silent.
type outage struct {
	// Finding has the place, if the outage is in the network. ports has the ports, if it is theirs.
	finding.Finding
	ports []*port
	count int
	// times has the silences of the first few times, and latest has those of the latest time.
	times  [][]*silence
	latest []*silence
}

func (l *loadedRail) hasFreshSilence() bool {
	return slices.ContainsFunc(l.watches, func(w *watch) bool { return w.isUp() && w.silence != nil && !w.silence.isLong() })
}

// findOutages looks at the silences that every host has had the time to report, in a poll that began at polled.
func (l *loadedRail) findOutages(polled time.Time) {
	l.isOutageOpen = slices.ContainsFunc(l.watches, func(w *watch) bool {
		return w.isUp() && w.silence.isLong() && !w.from.isBlamed && !w.to.isBlamed && !w.from.isCutOff() && !w.to.isCutOff()
	})
	slices.SortStableFunc(l.pending, func(a, b *silence) int { return a.began.Compare(b.began) })
	for _, s := range l.pending {
		s.isExplained = s.isExplained || !s.isUp() && !s.hasEnded // The finding about the lost host has the time.
	}
	for _, first := range l.pending {
		end := first.began.Add(shortestOutage)
		if first.isExplained || !first.isLong() || polled.Sub(end) < shortestOutage {
			continue
		}
		together := slices.DeleteFunc(slices.Clone(l.pending), func(s *silence) bool {
			return s.isExplained || s.began.After(end) || s.until.Before(first.began)
		})
		l.placeSilences(together)
		for _, s := range together {
			s.isExplained = true
		}
	}
	l.pending = slices.DeleteFunc(l.pending, func(s *silence) bool {
		return s.isExplained || s.hasEnded && !s.isLong() && polled.Sub(s.until) > 3*shortestOutage
	})
}

// placeSilences takes silences that began at about one time.
func (l *loadedRail) placeSilences(together []*silence) {
	silenceOf := make(map[*watch]*silence)
	for _, s := range together {
		silenceOf[s.watch] = s
	}
	// A watch that was already dead says nothing about its ports.
	hasAnswered := func(w *watch) bool {
		return silenceOf[w] == nil && w.isUp() && (w.silence == nil || w.silence.began.After(together[0].began))
	}
	dead := slices.DeleteFunc(l.upPorts(), func(p *port) bool {
		return slices.ContainsFunc(p.watches, hasAnswered) || !slices.ContainsFunc(p.watches, func(w *watch) bool { return silenceOf[w].isLong() })
	})
	l.placeDeadPorts(dead, silenceOf)
	isDead := make(map[*port]bool)
	for _, p := range dead {
		isDead[p] = true
	}
	rest := slices.DeleteFunc(slices.Clone(together), func(s *silence) bool { return isDead[s.from] || isDead[s.to] })
	if slices.ContainsFunc(rest, (*silence).isLong) {
		l.addOutage(l.placeInNetwork(rest), nil, rest)
	}
}

// placeDeadPorts blames the rail if most of its ports were silent, and a leaf if all of its ports were.
func (l *loadedRail) placeDeadPorts(dead []*port, silenceOf map[*watch]*silence) {
	silencesAt := func(ports ...*port) (all []*silence) {
		for _, p := range ports {
			for _, w := range p.watches {
				if silenceOf[w] != nil {
					all = append(all, silenceOf[w])
				}
			}
		}
		return all
	}
	up, sizes, byLeaf := l.upPorts(), make(map[string]int), make(map[string][]*port)
	switch {
	case len(dead) == 2 && len(up) == 2:
		l.addOutage(finding.Finding{IsShared: true}, dead, silencesAt(dead...))
		return
	case 2*len(dead) > len(up):
		l.addOutage(finding.Finding{Place: "the switches of the rail " + l.name}, nil, silencesAt(dead...))
		return
	}
	for _, p := range up {
		sizes[p.leaf]++
	}
	for _, p := range dead {
		byLeaf[p.leaf] = append(byLeaf[p.leaf], p)
	}
	for _, p := range dead {
		if members := byLeaf[p.leaf]; p.leaf == "" || len(members) == 1 || len(members) < sizes[p.leaf] {
			l.addOutage(finding.Finding{}, []*port{p}, silencesAt(p))
		} else if p == members[0] {
			l.addOutage(finding.Finding{Switches: []string{p.leaf}, Place: "the switch " + p.leaf}, nil, silencesAt(members...))
		}
	}
}

// placeInNetwork returns a finding with no place unless the paths of the watches single one out.
func (l *loadedRail) placeInNetwork(silent []*silence) (f finding.Finding) {
	const weight, healthySilence = 3, 0.02
	c := l.chart
	if c == nil {
		return f
	}
	isSilent := make(map[*watch]bool)
	for _, s := range silent {
		isSilent[s.watch] = true
	}
	evidence := locate.Evidence{Background: healthySilence}
	for _, w := range l.watches {
		if !w.isUp() || !c.joins(pair{w.from.endpoint, w.to.endpoint}) || w.silence != nil && !isSilent[w] {
			continue
		}
		one := locate.Flow{Crossings: c.roundTripOf(w), Sent: weight}
		if isSilent[w] {
			one.Lost = weight
		}
		evidence.Flows = append(evidence.Flows, one)
	}
	evidence.Costs = c.Costs()
	var places []string
	for _, fault := range locate.Find(evidence) {
		one := culprit{Fault: fault}
		if parts := slices.DeleteFunc(c.candidates(one), isHostLink); len(parts) > 0 {
			c.place(parts, one, &f)
			places = append(places, f.Place)
		}
	}
	f.Place = strings.Join(places, ", and ")
	return f
}

// roundTripOf returns the parts that the pings or their answers may pass through.
func (c *chart) roundTripOf(w *watch) []locate.Crossing {
	from, to := c.index[w.from.endpoint], c.index[w.to.endpoint]
	unknown := func(from, to *endpoint) []locate.Crossing {
		b := &bundle{pair: pair{from, to}}
		b.flows[0] = []flow{{bundle: b}}
		c.follow([]*bundle{b})
		return b.flows[0][0].crossings
	}
	there := unknown(c.ends[from], c.ends[to])
	if w.flow != nil {
		there = slices.Clone(w.flow.crossings)
	}
	for _, back := range unknown(c.ends[to], c.ends[from]) {
		if i := slices.IndexFunc(there, func(other locate.Crossing) bool { return other.Part == back.Part }); i >= 0 {
			there[i].Chance = 1 - (1-there[i].Chance)*(1-back.Chance)
		} else {
			there = append(there, back)
		}
	}
	return there
}

func (l *loadedRail) addOutage(at finding.Finding, ports []*port, silences []*silence) {
	if ports == nil && len(l.outages) >= len(l.ports)+mostPlaces {
		at = finding.Finding{}
	}
	i := slices.IndexFunc(l.outages, func(o *outage) bool { return o.Place == at.Place && slices.Equal(o.ports, ports) })
	if i < 0 {
		i, l.outages = len(l.outages), append(l.outages, &outage{Finding: at, ports: ports})
	}
	o := l.outages[i]
	o.count, o.latest = o.count+1, silences
	if len(o.times) < mostTimes {
		o.times = append(o.times, silences)
	}
}

// spanOf returns the time in which all of some long silences overlap. Each may be longer, since a connection is slow to recover.
func spanOf(silences []*silence) (began time.Time, length time.Duration, hasEnded bool) {
	var until time.Time
	for _, s := range silences {
		if !s.isLong() {
			continue
		}
		if s.began.After(began) {
			began = s.began
		}
		if until.IsZero() || s.hasEnded && (!hasEnded || s.until.Before(until)) {
			until, hasEnded = s.until, s.hasEnded
		}
	}
	return began, max(until.Sub(began), time.Second), hasEnded
}

// timesInWords lists when the outage came, and for how long.
func (o *outage) timesInWords() string {
	var times []string
	for _, silences := range o.times {
		began, length, hasEnded := spanOf(silences)
		if hasEnded {
			times = append(times, fmt.Sprintf("for about %v from %s", length.Round(time.Second), timeInWords(began)))
		} else {
			times = append(times, fmt.Sprintf("from %s onwards", timeInWords(began)))
		}
	}
	if began, _, _ := spanOf(o.latest); o.count > len(o.times) {
		times = append(times, fmt.Sprintf("and %s, last at %s", finding.Count(o.count-len(o.times), "more time"), timeInWords(began)))
	}
	return strings.Join(times, ", ")
}

func (l *loadedRail) reportOutages() {
	for _, o := range l.outages {
		f, first := o.Finding, o.times[0][0]
		began, _, _ := spanOf(o.times[0])
		f.Cause, f.Severity, f.Time = finding.Intermittent, finding.Error, reportTime(began)
		if _, _, hasEnded := spanOf(o.latest); !hasEnded {
			f.Cause = finding.Unreachable
		}
		f.Cure = l.run.rerunAfter("look in the logs of the switches for that time")
		switch {
		case o.ports != nil:
			f.Text = fmt.Sprintf("%v had an outage under load. None of its partners could reach it %s.", o.ports[0], o.timesInWords())
			if f.IsShared {
				f.Text = fmt.Sprintf("%v and %v could not reach each other under load, %s.", o.ports[0], o.ports[1], o.timesInWords())
			}
			f.Cure = finding.NewCure(strings.Join(hostNames(endpointsOf(o.ports)), " and "), "Look for that time there, and in the log of the switch",
				"sudo dmesg -T | tail -n 50")
			l.findAt(f, o.ports...)
			continue
		case f.Place != "":
			f.Text = fmt.Sprintf("In the rail %s, there was an outage under load in %s, %s.", l.name, f.Place, o.timesInWords())
		default:
			f.Text = fmt.Sprintf("In the rail %s, some paths had an outage under load, %s. One of them is from %v to %v. "+
				"Each of their hosts had answers on other paths.", l.name, o.timesInWords(), first.from, first.to)
		}
		if o.count == 1 && len(o.latest) == 1 && f.Cause == finding.Intermittent { // One connection may only have been unlucky.
			f.Severity = finding.Warning
		}
		l.findInRail(f)
	}
}

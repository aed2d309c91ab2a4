package fabric

// A retest replaces a pair's result, but a failure that has gone away is still a fault. So each rail keeps its
// incidents, and those that no other finding explains become a finding at the end of the run.

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/finding"
)

// A moment places a test in the order of all tests. Its numbers are ticks of model.clock.
type moment struct {
	began, ended int64
	// witness is when the latest test of the rail began that had passed before this test began.
	witness int64
	at      time.Time
}

func (r *model) begin(p pair) moment {
	return moment{witness: p[0].rail.latestPass.Load(), began: r.clock.Add(1), at: time.Now()}
}

// An incident is a test that has failed, or that has lost packets.
type incident struct {
	pair
	moment
	text string
	// cause is Loss if the pair worked and only lost some packets, Corruption if data arrived changed, and otherwise Intermittent.
	cause finding.Cause
	// lastPass is when each end had last passed a test.
	lastPass [2]int64
}

func (r *rail) remember(p pair, m measurement) {
	failure := failureOf(m.directions)
	if failure == "" && isFlawed(m.directions) {
		worse, cause := worseOf(m.directions), finding.Loss
		if m.directions[worse].survey.DeadFlows > 0 { // Each such flow has had an outage.
			cause = finding.Intermittent
		}
		p[0].hasLostPackets, p[1].hasLostPackets = true, true
		r.addIncident(p, m.moment, fmt.Sprintf("from %s to %s, %s", p[worse].place(), p[1-worse].place(), m.directions[worse].flaw()), cause)
	}
	if failure != "" {
		cause := finding.Intermittent
		if isCorrupt(m.directions) {
			cause = finding.Corruption
		}
		r.addIncident(p, m.moment, failure, cause)
		p[0].failuresInARow++
		p[1].failuresInARow++
		return
	}
	for _, e := range p {
		e.failuresInARow, e.lastPass = 0, m.ended
	}
	r.latestPass.Store(max(r.latestPass.Load(), m.began))
}

func (r *rail) addIncident(p pair, m moment, text string, cause finding.Cause) {
	r.incidents = append(r.incidents, incident{pair: p, moment: m, text: text, cause: cause, lastPass: [2]int64{p[0].lastPass, p[1].lastPass}})
}

// unexplainedIncidents leaves out those of an endpoint or a link that has a finding, and those of a pair that is still broken.
func (r *model) unexplainedIncidents(rail *rail) []incident {
	return slices.DeleteFunc(slices.Clone(rail.incidents), func(i incident) bool {
		res := r.results[i.key()]
		return !i.isUnblamed() || res != nil && res.isBroken() || r.blamedLinks[i.key()]
	})
}

// findIntermittent reports the failures and the losses that have gone away.
func (r *model) findIntermittent(rail *rail) {
	var failures, losses []incident
	for _, i := range r.unexplainedIncidents(rail) {
		if i.cause == finding.Loss {
			losses = append(losses, i)
		} else {
			failures = append(failures, i)
		}
	}
	slices.SortFunc(failures, func(a, b incident) int { return cmp.Compare(a.began, b.began) })
	// While other pairs are still broken for no known reason, these failures may only be a part of the same fault.
	if !slices.ContainsFunc(rail.results, func(res *result) bool { return res.isOpen() && res.failure() != "" }) {
		culprits := culpritsOfAll(failures)
		for _, e := range culprits {
			r.blameIntermittent(e, failures)
		}
		failures = slices.DeleteFunc(failures, func(i incident) bool { return slices.ContainsFunc(culprits, i.has) })
	}
	look := finding.NewCure("the hosts of these pairs", "Look for a link that flaps or a host that stalls, and read the logs of the switches",
		"sudo dmesg | tail")
	if len(failures) > 0 {
		f := finding.New(finding.Intermittent, nil, look,
			fmt.Sprintf("In %s, %s failed and then passed when retested. %s No one host explains that.",
				rail.name, finding.Count(len(failures), "test"), describeIncidents(failures)))
		if len(failures) > 1 {
			f.Severity = finding.Error
		}
		r.find(markCorruption(f, failures))
	}
	if len(losses) > 0 {
		r.find(finding.New(finding.Intermittent, nil, look,
			fmt.Sprintf("In %s, %s lost packets, and a longer retest at a gentle rate did not. %s",
				rail.name, finding.Count(len(losses), "test"), describeIncidents(losses))))
	}
}

// markCorruption makes an error of a finding if data arrived changed in any of its incidents. Wrong data is never forgiven.
func markCorruption(f finding.Finding, incidents []incident) finding.Finding {
	i := slices.IndexFunc(incidents, func(i incident) bool { return i.cause == finding.Corruption })
	if i < 0 {
		return f
	}
	p := incidents[i].pair
	return corruptionFinding(fmt.Sprintf("Data arrived changed between %v and %v: %s. %s", p[0], p[1], incidents[i].text, f.Text))
}

func (p pair) has(e *endpoint) bool { return p[0] == e || p[1] == e }

func (p pair) other(e *endpoint) *endpoint {
	if p[0] == e {
		return p[1]
	}
	return p[0]
}

// overlapping takes incidents in the order of their beginning, and divides them into outages. An outage goes on for as long
// as one of its endpoints fails again without having passed in between.
func overlapping(incidents []incident) (outages [][]incident) {
	// until has, for each incident, when the last of the failures ended that follow it in a row at one of its ends.
	until, lastOfRow := make([]int64, len(incidents)), make(map[rowOfFailures]int64)
	for i, one := range slices.Backward(incidents) {
		for end := range one.pair {
			row := rowOfFailures{one.pair[end], one.lastPass[end]}
			lastOfRow[row] = max(lastOfRow[row], one.ended)
			until[i] = max(until[i], lastOfRow[row])
		}
	}
	var end int64
	for i, one := range incidents {
		if one.began > end {
			outages = append(outages, nil)
		}
		outages[len(outages)-1], end = append(outages[len(outages)-1], one), max(end, until[i])
	}
	return outages
}

// A rowOfFailures names the failures of an endpoint that follow one of its passes.
type rowOfFailures struct {
	*endpoint
	lastPass int64
}

// culpritsOfAll returns the endpoints that explain the failures of a rail. It returns nil if more than one failure is left
// over, because a fault in the switches can look like that of an endpoint for a moment.
func culpritsOfAll(failures []incident) (culprits []*endpoint) {
	for _, outage := range overlapping(failures) {
		culprits = append(culprits, culpritsOf(outage)...)
	}
	left := slices.DeleteFunc(slices.Clone(failures), func(i incident) bool { return slices.ContainsFunc(culprits, i.has) })
	// An endpoint that flaps has passes between its failures, so its failures are in several outages.
	flapping := culpritsOf(left)
	if flapping == nil && len(left) > 1 {
		return nil
	}
	return slices.Compact(slices.SortedFunc(slices.Values(append(culprits, flapping...)), func(a, b *endpoint) int { return a.id - b.id }))
}

// culpritsOf returns the few endpoints that explain every failure of an outage, or nil if there are none.
func culpritsOf(outage []incident) (culprits []*endpoint) {
	own := make(map[*endpoint][]incident)
	for _, i := range outage {
		own[i.pair[0]], own[i.pair[1]] = append(own[i.pair[0]], i), append(own[i.pair[1]], i)
	}
	ranked := slices.SortedFunc(maps.Keys(own), func(a, b *endpoint) int { return cmp.Or(len(own[b])-len(own[a]), a.id-b.id) })
	isCulprit, left := make(map[*endpoint]bool), len(outage)
	for _, e := range ranked {
		unexplained := slices.DeleteFunc(slices.Clone(own[e]), func(i incident) bool { return isCulprit[i.other(e)] })
		if len(unexplained) > 1 && failedAlone(e, own[e]) {
			isCulprit[e], culprits, left = true, append(culprits, e), left-len(unexplained)
		}
	}
	// The same failures would be seen if the partners had been cut off together, so the culprits must be far fewer.
	if left > 0 || 2*len(culprits) > len(own)-len(culprits) {
		return nil
	}
	return culprits
}

// failedAlone reports whether an endpoint has failed with too many partners for chance, while the rest of its rail worked.
func failedAlone(e *endpoint, incidents []incident) bool {
	partners, inRow, longestRow := make(map[*endpoint]bool), make(map[int64]map[*endpoint]bool), 0
	for _, i := range incidents {
		lastPass := i.lastPass[slices.Index(i.pair[:], e)]
		if inRow[lastPass] == nil {
			inRow[lastPass] = make(map[*endpoint]bool)
		}
		partners[i.other(e)], inRow[lastPass][i.other(e)] = true, true
		longestRow = max(longestRow, len(inRow[lastPass]))
	}
	othersPassed := incidents[len(incidents)-1].witness > incidents[0].ended
	return othersPassed && (longestRow >= triesApart || len(partners) > triesApart)
}

func (r *model) blameIntermittent(e *endpoint, failures []incident) {
	own := slices.DeleteFunc(slices.Clone(failures), func(i incident) bool { return !i.has(e) })
	cure := finding.NewCure(e.host.name, "Look for a link that flaps, or a host that stalls",
		"ip -s -s link show dev %s; sudo dmesg | tail", e.Interface)
	text := fmt.Sprintf("%v failed %s while other hosts passed, and then passed when retested. %s", e, finding.Count(len(own), "test"),
		describeIncidents(own))
	r.find(markCorruption(finding.New(finding.Intermittent, nil, cure, text).As(finding.Error), own), e)
}

func describeIncidents(all []incident) string {
	const mostNamed = 4
	var pairs []string
	for _, i := range all {
		if name := i.pair[0].host.name + " with " + i.pair[1].host.name; len(pairs) <= mostNamed && !slices.Contains(pairs, name) {
			pairs = append(pairs, name)
		}
	}
	if len(pairs) > mostNamed {
		pairs[mostNamed] = "others"
	}
	first, last := all[0].at.UTC().Format(time.TimeOnly), all[len(all)-1].at.UTC().Format(time.TimeOnly)
	when := "at " + first
	if last != first {
		when = "from " + first + " to " + last
	}
	return fmt.Sprintf("That was %s UTC, for %s. The first: %s.", when, strings.Join(pairs, ", "), all[0].text)
}

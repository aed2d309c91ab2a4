package fabric

// The words of the findings that tests have led to.

import (
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
)

// A located is a finding with the endpoints that it is about. It has none if it is about whole hosts.
type located struct {
	finding.Finding
	endpoints []*endpoint
}

func (r *model) find(f finding.Finding, at ...*endpoint) {
	if at != nil {
		f.Hosts = hostNames(at)
	}
	r.findings = append(r.findings, located{f, slices.Clone(at)})
}

// explain returns why a pair is bad: what the doctor has found, or else what the test saw.
func (r *model) explain(p pair, found []finding.Finding) []finding.Finding {
	res := r.results[p.key()]
	isCorruption := func(f finding.Finding) bool { return f.Cause == finding.Corruption }
	if res != nil && res.isCorrupt() && !slices.ContainsFunc(found, isCorruption) {
		return append(found, finding.Finding{Cause: finding.Corruption,
			Text: fmt.Sprintf("Data arrived changed between %v and %v: %s.", p[0].Addr(), p[1].Addr(), res.failure()),
			Cure: finding.NewCure(finding.BothHosts, doctor.SwapParts, "sudo dmesg | tail")})
	}
	if found != nil || res == nil {
		return found
	}
	if res.failure() != "" {
		return []finding.Finding{{Cause: finding.Unexplained, Cure: doctor.KernelLogCure(),
			Text: fmt.Sprintf("The doctor finds no cause. The test between %v and %v says: %s.", p[0].Addr(), p[1].Addr(), res.failure())}}
	}
	s, direction := r.shortfall(res)
	return []finding.Finding{{Cause: finding.Slow, Cure: slowCure(p[0]),
		Text: fmt.Sprintf("Tested alone, the direction from %v to %v has %v.", res.pair[direction].Addr(), res.pair[1-direction].Addr(), s)}}
}

func slowCure(e *endpoint) finding.Cure {
	if e.Kind == host.NIC {
		return finding.NewCure(finding.BothHosts, "It shows the rate and the PCIe link. Check the speed and the counters of the switch port too",
			"krpingd devices")
	}
	return finding.NewCure(finding.BothHosts, "Check the load of the CPUs and the speed of the switch port too",
		"tc qdisc show dev %[1]s; ethtool %[1]s", e.Interface)
}

// blameGroup takes the endpoints at fault, and a pair of one of them with a good partner.
func (r *model) blameGroup(members []*endpoint, reference pair, found []finding.Finding) {
	e := reference[0]
	lead := fmt.Sprintf("%v is at fault, because its partners pass with other hosts.", e)
	if len(members) > 1 {
		lead = fmt.Sprintf("%s work with each other in %s, and not with the rest: look at what joins them to it.", hostlist.Compress(hostNames(members)), e.rail.name)
	}
	for _, f := range r.explain(reference, found) {
		if len(members) == 1 && slices.Equal(f.Hosts, []string{e.host.name}) { // the doctor has named it
			r.find(f, e)
			continue
		}
		f.Text, f.Cure = lead+" "+f.Text, f.Cure.NarrowedTo(e.host.name)
		r.find(f, members...)
	}
	blamed := &faultyGroup{size: len(members)}
	for _, member := range members {
		member.group = blamed
	}
}

func (r *model) blameLink(p pair, found []finding.Finding) {
	for _, f := range r.explain(p, found) {
		f.Text = fmt.Sprintf("The link between %v and %v is at fault. %s", p[0], p[1], f.Text)
		r.find(f, p[:]...)
	}
}

// blameRail is for endpoints of which no two work together. There is no good partner to tell them apart.
func (r *model) blameRail(all []*endpoint, reference pair, found []finding.Finding) {
	lead := fmt.Sprintf("None of the pairs of %d endpoints that were tried in %s is sound.", len(all), all[0].rail.name)
	if len(all) == 2 {
		lead = fmt.Sprintf("%v, %v or the link between them is at fault. A third host would tell which.", all[0], all[1])
	}
	for _, f := range r.explain(reference, found) {
		if i := slices.IndexFunc(all, func(e *endpoint) bool { return slices.Equal(f.Hosts, []string{e.host.name}) }); i >= 0 && len(all) == 2 {
			r.find(f, all[i])
			continue
		}
		f.Text = lead + " " + f.Text
		r.find(f, all...)
	}
	for _, e := range all {
		e.group = &faultyGroup{size: 1}
	}
}

// reportPutOff owns up to the bad pairs that were not traced. It names no host, since none has been shown to be at fault.
func (r *model) reportPutOff(results []*result) {
	failed, belowBound := 0, 0
	for _, res := range results {
		if res.failure() != "" {
			failed++
		} else if r.shortfallOf(res, 0).standard == ofBounds || r.shortfallOf(res, 1).standard == ofBounds {
			belowBound++
		}
	}
	again := finding.NewCure(finding.Here, "Run it with the same hosts and flags, once the other findings are mended",
		"krpingd fabric --parallel 1")
	if failed > 0 {
		r.find(finding.Finding{Cause: finding.Unexplained, Cure: again,
			Text: fmt.Sprintf("%d more pairs of %s failed, which is too many to retest each alone. The JSON and HTML reports have them.", failed, results[0].pair[0].rail.name)})
	}
	if belowBound > 0 {
		r.find(finding.Finding{Cause: finding.Slow, Cure: again,
			Text: fmt.Sprintf("%d pairs of %s missed a bound while the others ran, which is too many to retest each alone.", belowBound, results[0].pair[0].rail.name)})
	}
	if slow := len(results) - failed - belowBound; slow > 0 {
		r.find(finding.Finding{Cause: finding.Congestion, Cure: again,
			Text: fmt.Sprintf("%d pairs of %s were slow while the others ran, which is too many to retest each alone. The links between the switches may not carry all hosts at once.",
				slow, results[0].pair[0].rail.name)})
	}
}

// findIntermittent is for the pairs that failed, and passed when retested. One alone may be a busy moment of either end.
func (r *model) findIntermittent(rail *rail) {
	var recovered []*result
	counts := make(map[*endpoint]int)
	for _, res := range rail.results {
		if res.firstError != "" && res.failure() == "" && res.isUp() && res.isInOneGroup() {
			recovered = append(recovered, res)
			counts[res.pair[0]]++
			counts[res.pair[1]]++
		}
	}
	if recovered == nil {
		return
	}
	first := recovered[0]
	r.note("%s: %d pairs failed once, and passed when retested. The first, %v with %v: %s", rail.name, len(recovered), first.pair[0].Addr(),
		first.pair[1].Addr(), first.firstError)
	e := slices.MaxFunc(rail.endpoints, func(a, b *endpoint) int { return counts[a] - counts[b] })
	if counts[e] > 1 && 2*counts[e] > len(recovered) {
		cure := finding.NewCure(e.host.name, "Look for a link that flaps, or a host that stalls",
			"ip -s -s link show dev %s; sudo dmesg | tail", e.Interface)
		r.find(finding.Finding{Cause: finding.Intermittent, Cure: cure,
			Text: fmt.Sprintf("%v failed with %d partners, and passed with them when retested.", e, counts[e])}, e)
	}
}

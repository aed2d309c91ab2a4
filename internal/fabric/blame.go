package fabric

// The words of the findings that tests have led to.

import (
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/hostlist"
)

// A finding is about endpoints, or else about whole hosts.
type finding struct {
	doctor.Finding
	endpoints []*endpoint
}

func (r *run) find(f doctor.Finding, at ...*endpoint) {
	if at != nil {
		f.Hosts = hostNames(at)
	}
	r.findings = append(r.findings, finding{f, slices.Clone(at)})
}

// explain returns why a pair is bad: what the doctor has found, or else what the test saw.
func (r *run) explain(p pair, found []doctor.Finding) []doctor.Finding {
	res := r.results[p.key()]
	isCorruption := func(f doctor.Finding) bool { return f.Cause == doctor.Corruption }
	if res != nil && res.isCorrupt() && !slices.ContainsFunc(found, isCorruption) {
		return append(found, doctor.Finding{Cause: doctor.Corruption, Text: fmt.Sprintf("Data arrived changed between %v and %v: %s.", p[0].addr(), p[1].addr(), res.failure()),
			Cure: doctor.Cure("on both hosts. Damage that passes the CRC of the link is done inside a NIC or a switch: swap them in turn", "sudo dmesg | tail")})
	}
	if found != nil || res == nil {
		return found
	}
	if res.failure() != "" {
		return []doctor.Finding{{Cause: doctor.Unexplained, Cure: doctor.Cure("on both hosts, shows what the kernel saw", "sudo dmesg | tail"),
			Text: fmt.Sprintf("The doctor finds no cause. The test between %v and %v says: %s.", p[0].addr(), p[1].addr(), res.failure())}}
	}
	s, way := r.shortfall(res)
	return []doctor.Finding{{Cause: doctor.Slow, Cure: slowCure(p[0]),
		Text: fmt.Sprintf("Tested alone, the way from %v to %v has %v.", res.pair[way].addr(), res.pair[1-way].addr(), s)}}
}

func slowCure(e *endpoint) string {
	if e.Kind == agent.NIC {
		return doctor.Cure("on both hosts, shows the rate and the PCIe link. Check the speed and the counters of the switch port too", "krpingd devices")
	}
	return doctor.Cure("on both hosts. Check the load of the CPUs and the speed of the switch port too", "tc qdisc show dev %[1]s; ethtool %[1]s", e.Interface)
}

// blamePart takes the endpoints at fault, and a pair of one of them with a good partner.
func (r *run) blamePart(members []*endpoint, witness pair, found []doctor.Finding) {
	e := witness[0]
	lead := fmt.Sprintf("%v is at fault, since its partners work with others.", e)
	if len(members) > 1 {
		lead = fmt.Sprintf("%s work with each other in %s, and not with the rest: look at what joins them to it.", hostlist.Compress(hostNames(members)), e.rail.name)
	}
	for _, f := range r.explain(witness, found) {
		if len(members) == 1 && slices.Equal(f.Hosts, []string{e.host.name}) { // the doctor has named it
			r.find(f, e)
			continue
		}
		f.Text, f.Cure = lead+" "+f.Text, f.CureOn(e.host.name)
		r.find(f, members...)
	}
	blamed := &part{len(members)}
	for _, member := range members {
		member.part = blamed
	}
}

func (r *run) blameLink(p pair, found []doctor.Finding) {
	for _, f := range r.explain(p, found) {
		f.Text = fmt.Sprintf("The link between %v and %v is at fault. %s", p[0], p[1], f.Text)
		r.find(f, p[:]...)
	}
}

// blameRail is for endpoints of which no two work together. There is no good partner to tell them apart.
func (r *run) blameRail(all []*endpoint, witness pair, found []doctor.Finding) {
	lead := fmt.Sprintf("None of the pairs of %d endpoints that were tried in %s is sound.", len(all), all[0].rail.name)
	if len(all) == 2 {
		lead = fmt.Sprintf("%v, %v or the link between them is at fault. A third host would tell which.", all[0], all[1])
	}
	for _, f := range r.explain(witness, found) {
		if i := slices.IndexFunc(all, func(e *endpoint) bool { return slices.Equal(f.Hosts, []string{e.host.name}) }); i >= 0 && len(all) == 2 {
			r.find(f, all[i])
			continue
		}
		f.Text = lead + " " + f.Text
		r.find(f, all...)
	}
	for _, e := range all {
		e.part = &part{1}
	}
}

// reportPutOff owns up to the bad pairs that were not traced. It names no host, since none has been shown to be at fault.
func (r *run) reportPutOff(results []*result) {
	failed, belowBound := 0, 0
	for _, res := range results {
		if res.failure() != "" {
			failed++
		} else if r.shortfallOf(res, 0).standard == ofBounds || r.shortfallOf(res, 1).standard == ofBounds {
			belowBound++
		}
	}
	again := doctor.Cure("with the same hosts and flags, once the other findings are mended", "krpingd fabric --parallel 1")
	if failed > 0 {
		r.find(doctor.Finding{Cause: doctor.Unexplained, Cure: again,
			Text: fmt.Sprintf("%d more pairs of %s failed, which is too many to retest each alone. The JSON and HTML reports have them.", failed, results[0].pair[0].rail.name)})
	}
	if belowBound > 0 {
		r.find(doctor.Finding{Cause: doctor.Slow, Cure: again,
			Text: fmt.Sprintf("%d pairs of %s missed a bound while the others ran, which is too many to retest each alone.", belowBound, results[0].pair[0].rail.name)})
	}
	if slow := len(results) - failed - belowBound; slow > 0 {
		r.find(doctor.Finding{Cause: doctor.Congestion, Cure: again,
			Text: fmt.Sprintf("%d pairs of %s were slow while the others ran, which is too many to retest each alone. The links between the switches may not carry all hosts at once.",
				slow, results[0].pair[0].rail.name)})
	}
}

// findIntermittent is for the pairs that failed, and passed when retested. One alone may be a busy moment of either end.
func (r *run) findIntermittent(rail *rail) {
	var recovered []*result
	counts := make(map[*endpoint]int)
	for _, res := range rail.results {
		if res.firstError != "" && res.failure() == "" && res.isUp() && res.isInOnePart() {
			recovered = append(recovered, res)
			counts[res.pair[0]]++
			counts[res.pair[1]]++
		}
	}
	if recovered == nil {
		return
	}
	first := recovered[0]
	r.note("%s: %d pairs failed once, and passed when retested. The first, %v with %v: %s", rail.name, len(recovered), first.pair[0].addr(), first.pair[1].addr(), first.firstError)
	e := slices.MaxFunc(rail.endpoints, func(a, b *endpoint) int { return counts[a] - counts[b] })
	if counts[e] > 1 && 2*counts[e] > len(recovered) {
		r.find(doctor.Finding{Cause: doctor.Intermittent, Cure: doctor.Cure("on "+e.host.name+". Look for a link that flaps, or a host that stalls", "ip -s -s link show dev %s; sudo dmesg | tail", e.Interface),
			Text: fmt.Sprintf("%v failed with %d partners, and passed with them when retested.", e, counts[e])}, e)
	}
}

package fabric

// The words of the findings that tests have led to.

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
)

// A located is a finding with the endpoints that it is about. It has none if it is about whole hosts.
type located struct {
	finding.Finding
	endpoints []*endpoint
	// rail and evidence say where the tests have shown it. evidence is zero if no one pair has.
	rail     *rail
	evidence pair
}

func (r *model) find(f finding.Finding, at ...*endpoint) {
	l := located{Finding: f, endpoints: slices.Clone(at)}
	if at != nil {
		l.Hosts, l.rail = hostNames(at), at[0].rail
	}
	r.findings = append(r.findings, l)
}

// findIn adds a finding that the test of a pair has led to.
func (r *model) findIn(evidence pair, f finding.Finding, at ...*endpoint) {
	f.Hosts = nil
	r.find(f, at...)
	added := &r.findings[len(r.findings)-1]
	added.rail, added.evidence = evidence[0].rail, evidence
}

// explain returns why a pair is bad: what the doctor has found, or else what the test saw.
func (r *model) explain(p pair, found []finding.Finding) []finding.Finding {
	res := r.results[p.key()]
	if res == nil {
		return found
	}
	between := fmt.Sprintf("between %s and %s", p[0].place(), p[1].place())
	if isCorrupt(res.directions) && !finding.List(found).Has(finding.Corruption) {
		return append(found, corruptionFinding(fmt.Sprintf("Data arrived changed %s: %s.", between, res.failure())))
	}
	var f finding.Finding
	switch {
	case found != nil:
		return found
	case res.failure() != "":
		f = finding.Finding{Cause: finding.Unexplained, Cure: doctor.KernelLogCure(),
			Text: fmt.Sprintf("The doctor finds no cause. The test %s says: %s.", between, res.failure())}
	case res.isFlawed():
		f = res.flawFinding()
	default:
		s, direction := r.shortfall(res)
		f = finding.Finding{Cause: finding.Slow, Cure: slowCure(p[0]),
			Text: fmt.Sprintf("Tested alone, the direction from %s to %s has %v.", res.pair[direction].place(), res.pair[1-direction].place(), s)}
	}
	return []finding.Finding{doctor.InClass(f, p[0].rail.class.Class)}
}

func corruptionFinding(text string) finding.Finding {
	return finding.Finding{Cause: finding.Corruption, Text: text,
		Cure: finding.NewCure(finding.BothHosts, doctor.SwapParts, "sudo dmesg | tail")}
}

// flawFinding describes the worse direction of a survey. The doctor has fewer flows, and can miss a bad path that a survey has found.
func (res *result) flawFinding() finding.Finding {
	worse := worseOf(res.directions)
	direction, from, to := res.directions[worse], res.pair[worse], res.pair[1-worse]
	text := fmt.Sprintf("From %s to %s, %s.", from.place(), to.place(), direction.flaw())
	switch s := direction.survey; {
	case s.DeadFlows > 0:
		return finding.Finding{Cause: finding.BadPath, Cure: doctor.BadPathCure(to.Addr()), Text: text + " The flows differ only in a port."}
	case s.Corrupted > 0:
		return corruptionFinding(text)
	}
	return finding.Finding{Cause: finding.Loss, Cure: doctor.LossCure(to.Endpoint), Text: text, LossRate: direction.lossRate()}
}

func slowCure(e *endpoint) finding.Cure {
	if e.Kind == host.NIC {
		return finding.NewCure(finding.BothHosts, "It shows the rate and the PCIe link. Check the speed and the counters of the switch port too",
			"krpingd devices")
	}
	return finding.NewCure(finding.BothHosts, "Check the load of the CPUs and the speed of the switch port too",
		"tc qdisc show dev %[1]s; ethtool %[1]s", e.Interface)
}

// blamesNamedHost reports whether the doctor has traced the fault of a pair to a setting or a port of one of its hosts.
// That host may be the good partner, as when its neighbour table has a wrong entry for the suspect.
func (r *model) blamesNamedHost(p pair, found []finding.Finding) (hasBlamed bool) {
	for _, f := range found {
		for _, e := range p {
			if slices.Equal(f.Hosts, []string{e.host.name}) && e.isUp() {
				r.findIn(p, f, e)
				e.group, hasBlamed = &faultyGroup{size: 1}, true
			}
		}
	}
	return hasBlamed
}

// blameGroup takes the endpoints at fault, and a pair of one of them with a good partner.
func (r *model) blameGroup(members []*endpoint, reference pair, found []finding.Finding) {
	lead := fmt.Sprintf("%v is at fault, because its partners pass with other hosts.", reference[0])
	if len(members) > 1 {
		lead = fmt.Sprintf("%s work with each other in %s, and not with the rest: look at what joins them to it.",
			hostlist.Compress(hostNames(members)), reference[0].rail.name)
	}
	r.blame(members, reference, found, lead)
}

func (r *model) blameCommonEnd(e *endpoint, first pair, second link) {
	lead := fmt.Sprintf("%v is at fault, because its links with %s and with %s are both bad, and have only that end in common.",
		e, first.other(e).host.name, second.other(e).host.name)
	r.blame([]*endpoint{e}, pair{e, second.other(e)}, second.findings, lead)
}

func (r *model) blame(members []*endpoint, reference pair, found []finding.Finding, lead string) {
	named, leaves := members, wholeLeaves(members)
	if leaves != nil {
		named, lead = nil, fmt.Sprintf("%s They are all the hosts of %s.", lead, strings.Join(leaves, " and "))
	}
	for _, f := range r.explain(reference, found) {
		f.Text, f.Cure, f.IsShared = lead+" "+f.Text, f.Cure.NarrowedTo(reference[0].host.name), len(hostNames(named)) > 1
		if leaves != nil {
			f.Switches, f.Rail, f.Place = leaves, reference[0].rail.name, "the uplinks of "+strings.Join(leaves, " and ")
		}
		r.findIn(reference, f, named...)
	}
	blamed := &faultyGroup{size: len(members), isBlamed: true}
	for _, member := range members {
		member.group = blamed
	}
}

func (r *model) blameLink(p pair, found []finding.Finding) {
	for _, f := range r.explain(p, found) {
		f.Text = fmt.Sprintf("The link between %v and %v is at fault. %s", p[0], p[1], f.Text)
		f.IsShared = true
		r.findIn(p, f, p[:]...)
	}
	r.blamedLinks[p.key()] = true
}

// blameRail is for endpoints of which no two work together. There is no good partner to tell them apart, so it names
// them only if they are the two ends of a cable, or if each of them has missed a bound.
func (r *model) blameRail(all []*endpoint, reference pair, found []finding.Finding) {
	rail, named := all[0].rail, all
	lead := fmt.Sprintf("No pair of %s passes in %s, so the fault is in the switches or in nearly every host.",
		hostlist.Compress(hostNames(all)), rail.name)
	if len(all) == 2 {
		lead = fmt.Sprintf("%v, %v or the link between them is at fault. A third host would tell which.", all[0], all[1])
	}
	res := r.results[reference.key()]
	if s, _ := r.shortfall(res); (res.isBroken() || found != nil || s.standard == ofOthers) && !r.isCable(rail) {
		named = nil
	} else if len(all) > 2 && !r.isCable(rail) {
		lead = fmt.Sprintf("No pair of %s meets the bound in %s, so all of these hosts fail. Check the bound, and the switches that they share.",
			hostlist.Compress(hostNames(all)), rail.name)
	}
	for _, f := range r.explain(reference, found) {
		f.Text, f.IsShared = lead+" "+f.Text, named != nil
		r.findIn(reference, f, named...)
	}
	for _, e := range all {
		e.group = &faultyGroup{size: 1}
	}
}

// isCable reports whether only two hosts are meant to be in a rail. A fault of the rail is then that of one of them, or of their link.
func (r *model) isCable(rail *rail) bool { return rail.isCable || len(r.Hosts) == 2 }

// reportPutOff owns up to the bad pairs that were not traced. It names no host, since none has been shown to be at fault.
func (r *model) reportPutOff(results []*result) {
	const tooMany = "which is too many to retest each alone."
	texts := map[finding.Cause]string{
		finding.Unexplained:  "%d more pairs of %s failed, " + tooMany + " The JSON and HTML reports have them.",
		finding.Loss:         "%d more pairs of %s lost packets or had dead flows, " + tooMany + " The JSON and HTML reports have them.",
		finding.Intermittent: "%d more pairs of %s each lost a single packet, " + tooMany + " The JSON and HTML reports have them.",
		finding.Slow:         "%d pairs of %s missed a bound while the others ran, " + tooMany,
		finding.Congestion: "%d pairs of %s were slow while the others ran, " + tooMany +
			" The links between the switches may not carry all hosts at once.",
	}
	byCause := make(map[finding.Cause][]*result)
	for _, res := range results {
		cause := finding.Congestion
		switch {
		case res.failure() != "":
			cause = finding.Unexplained
		case res.isFlawed() && res.hasLostOnlyOne(): // A large, healthy cluster has many such pairs.
			cause = finding.Intermittent
		case res.isFlawed():
			cause = finding.Loss
		case r.shortfallOf(res, 0).standard == ofBounds || r.shortfallOf(res, 1).standard == ofBounds:
			cause = finding.Slow
		}
		byCause[cause] = append(byCause[cause], res)
	}
	for _, cause := range slices.Sorted(maps.Keys(byCause)) {
		first := byCause[cause][0].pair
		cure := r.rerun("Run this after the other findings are mended", "--parallel", "1")
		r.findIn(first, finding.New(cause, nil, cure, fmt.Sprintf(texts[cause], len(byCause[cause]), first[0].rail.name)))
	}
}

// findUnresolved is for the pairs that are still bad at the end, although nobody could be blamed. It keeps them from passing.
func (r *model) findUnresolved(rail *rail) {
	var worst *result
	count := 0
	for _, res := range rail.results {
		isTraced := res.isSettled && (!res.isBroken() || r.blamedLinks[res.pair] || res.isPutOff)
		if res.isUnblamed() && !isTraced && r.isBad(res) && (res.isBroken() || res.isRetested) {
			count++
			if worst == nil || res.failure() != "" && worst.failure() == "" || res.isFlawed() && !worst.isBroken() {
				worst = res
			}
		}
	}
	if worst == nil {
		return
	}
	for _, f := range r.explain(worst.pair, nil) {
		f.Text = fmt.Sprintf("In %s, %s did not pass, and the retests do not single out a host or a link. Suspect the switches. %s",
			rail.name, finding.Count(count, "pair"), strings.TrimPrefix(f.Text, "The doctor finds no cause. "))
		r.findIn(worst.pair, f)
	}
}

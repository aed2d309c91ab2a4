package fabric

// A pass means that everything in scope was tested. This file compares the plan with the results: it reports what is
// missing, and says what the verdict covers. It does no I/O.

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
)

// findUntestedPairs reports the scheduled pairs that have no result, unless another finding says why.
func (r *model) findUntestedPairs(rail *rail) {
	var untested []pair
	counts := make(map[*endpoint]int)
	for p := range r.schedule(rail) {
		if r.results[p] == nil && p.isUnblamed() {
			untested = append(untested, p)
			counts[p[0]]++
			counts[p[1]]++
		}
	}
	if untested == nil {
		return
	}
	// An endpoint that could not take part is named, and its partners are not.
	ends := make(map[*endpoint]bool)
	for _, p := range untested {
		ends[p[0]], ends[p[1]] = ends[p[0]] || counts[p[0]] >= counts[p[1]], ends[p[1]] || counts[p[1]] >= counts[p[0]]
	}
	maps.DeleteFunc(ends, func(_ *endpoint, isNamed bool) bool { return !isNamed })
	first := untested[0]
	text := fmt.Sprintf("%s of %s could not be tested. The first is %v with %v: %s.", finding.Count(len(untested), "pair"), rail.name,
		first[0], first[1], cmp.Or(r.gaps[first], "other failures left no chance to test it"))
	named := slices.SortedFunc(maps.Keys(ends), func(a, b *endpoint) int { return a.id - b.id })
	r.find(finding.Finding{Cause: finding.NotTested, Cure: doctor.LimitsCure("those hosts"), Text: text}, named...)
}

// findThinSamples reports the endpoints whose loss could not be counted as planned.
func (r *model) findThinSamples(rail *rail) {
	endsOf := func(matches func(*result) bool) (ends []*endpoint) {
		isThere := make(map[*endpoint]bool)
		for _, res := range rail.results {
			for _, e := range res.pair {
				if !isThere[e] && res.isUnblamed() && !r.isBad(res) && matches(res) {
					isThere[e], ends = true, append(ends, e)
				}
			}
		}
		return ends
	}
	if slow := endsOf(func(res *result) bool { return res.isCutShort }); slow != nil {
		text := fmt.Sprintf("The links of %s in %s were too slow for all the packets that count their loss.",
			hostlist.Compress(hostNames(slow)), rail.name)
		r.find(finding.Finding{Cause: finding.NotTested, Cure: slowCure(slow[0]), Text: text}, slow...)
	}
	filtered := endsOf(func(res *result) bool { return res.directions[0].survey.IsDead() || res.directions[1].survey.IsDead() })
	if filtered != nil {
		cure := r.rerun("Open that UDP port in the firewalls, and that TCP port and the next", "--port", "PORT")
		text := fmt.Sprintf("Connections work for %s in %s, but UDP does not. iWARP has no datagrams, "+
			"so its flows and its loss are tested with UDP.",
			hostlist.Compress(hostNames(filtered)), rail.name)
		r.find(finding.Finding{Cause: finding.NotTested, Cure: cure, Text: text}, filtered...)
	}
}

// lacksAddressOnMost counts the hosts that have a port of that name, and do not use it for lack of an address.
func lacksAddressOnMost(name string, hosts []*node) bool {
	count := 0
	for _, h := range hosts {
		if slices.ContainsFunc(h.Unused, func(p UnusedPort) bool { return p.PortName() == name && p.Reason == host.LacksAddress }) {
			count++
		}
	}
	return 2*count > len(hosts)
}

// leftOut collects the ports that are out of scope, with the hosts of each.
type leftOut map[finding.LeftOut][]string

func (l leftOut) add(h *node, port, reason string) {
	key := finding.LeftOut{Port: port, Reason: reason}
	l[key] = append(l[key], h.name)
}

// findLonelyPorts goes through the ports that have no partner. Each is out of scope, or else was not tested.
func (r *model) findLonelyPorts(hosts []*node, out leftOut) {
	var alike []located
	for _, rail := range r.rails {
		for _, e := range rail.endpoints {
			switch {
			case rail.isTestable() || e.host.lost != nil || e.IsUnusable || len(hosts) < 2 || r.isExpected(rail, len(hosts)):
			case rail.isLeftOut:
				out.add(e.host, e.PortName(), "it is no part of the fabric")
			case e.Kind == host.Software && !rail.isCable:
				out.add(e.host, e.PortName(), "no other host is in its network")
			case !rail.isCable && lacksAddressOnMost(e.PortName(), hosts):
				out.add(e.host, e.PortName(), "it has no IP address on most hosts")
			default:
				cure := finding.NewCure(e.host.name, "Add its partners to --hosts, or leave it out with --network or --device", "krpingd devices")
				text := fmt.Sprintf("%v is active, but no other host has a port to test it with.", e)
				alike = append(alike, located{Finding: finding.New(finding.NotTested, []string{e.host.name}, cure, text), endpoints: []*endpoint{e}})
			}
		}
	}
	r.findAlike(alike, len(hosts))
}

// findIslands reports the hosts to which no chain of cables leads from the first host. Two pairs that have each lost a different
// rail look just like two cables. A host that is lost or has a finding may be the missing link, and it already rules out a pass.
func (r *model) findIslands(hosts []*node) {
	if !r.hasCables() || slices.ContainsFunc(r.findings, func(f located) bool { return f.Level() != finding.Warning }) {
		return
	}
	isReached := map[*node]bool{hosts[0]: true}
	for queue := []*node{hosts[0]}; len(queue) > 0; queue = queue[1:] {
		for _, own := range queue[0].endpoints {
			for _, e := range own.rail.endpoints {
				if own.rail.isTestable() && !isReached[e.host] {
					isReached[e.host], queue = true, append(queue, e.host)
				}
			}
		}
	}
	names := make(map[bool][]string)
	for _, h := range hosts {
		names[isReached[h]] = append(names[isReached[h]], h.name)
	}
	if names[false] != nil {
		cure := finding.NewCure("each host", "Look for a missing port. If the groups are meant to be apart, give each a run of its own", "krpingd devices")
		r.find(finding.New(finding.NotTested, slices.Concat(names[true], names[false]), cure, fmt.Sprintf(
			"No network joins %s with %s, so the two groups were not tested with each other.",
			hostlist.Compress(names[true]), hostlist.Compress(names[false]))))
	}
}

// findUnusedSettings reports a class or a bound of the user's that no tested port could use.
func (r *model) findUnusedSettings(rails []*rail) {
	for _, class := range r.Classes {
		if len(rails) > 0 && !slices.ContainsFunc(rails, func(rail *rail) bool { return host.KindOfClass(rail.transport()) == class.Kind }) {
			r.find(doctor.ClassNotTested(class, r.Hosts))
		}
	}
	unrated := slices.DeleteFunc(slices.Clone(r.endpoints), func(e *endpoint) bool { return !e.isUp() || e.Gbps > 0 })
	if r.Bounds.MinShare > 0 && len(unrated) > 0 {
		text := fmt.Sprintf("--min-gbps is a percentage of each port's rate, and the rate of %v is not known.", unrated[0])
		if len(unrated) > 1 {
			text += fmt.Sprintf(" Nor is that of %d other ports.", len(unrated)-1)
		}
		cure := r.rerun("Give the bound in Gb/s", "--min-gbps", "X")
		r.find(finding.Finding{Cause: finding.NotTested, Cure: cure, Text: text}, unrated...)
	}
}

// findGaps adds the findings for what was in scope and has not been tested, and returns what has been.
func (r *model) findGaps(hosts []*node) *finding.Coverage {
	out, rails := make(leftOut), r.testableRails()
	gpus := 0
	for _, h := range hosts {
		if h.inside != nil {
			gpus += h.inside.GPUs
			for _, one := range h.inside.LeftOut {
				out.add(h, one.Port, one.Reason)
			}
		}
		for _, p := range h.Unused {
			if p.Reason != "" { // Otherwise the port has a finding.
				out.add(h, p.PortName(), string(p.Reason))
			}
		}
	}
	if r.stopped != nil {
		named := slices.DeleteFunc(slices.Clone(r.Hosts), func(name string) bool { return r.hosts[name].aliasOf != nil })
		r.find(finding.New(finding.NotTested, named, r.rerun("Let this run to its end"),
			fmt.Sprintf("The run was stopped before the test was over: %v.", r.stopped)))
	} else {
		for _, rail := range rails {
			r.findUntestedPairs(rail)
			r.findThinSamples(rail)
		}
		r.findLonelyPorts(hosts, out)
		r.findIslands(hosts)
		r.findUnusedSettings(rails)
	}
	c := r.covered()
	c.GPUs = gpus
	for port, names := range out {
		port.Hosts = hostlist.Compress(slices.Compact(names))
		c.LeftOut = append(c.LeftOut, port)
	}
	slices.SortFunc(c.LeftOut, func(a, b finding.LeftOut) int {
		return cmp.Or(cmp.Compare(a.Port, b.Port), cmp.Compare(a.Reason, b.Reason))
	})
	return c
}

// covered takes the smallest sample of any endpoint that is not at fault, in any class that is not optional.
func (r *model) covered() *finding.Coverage {
	c, packets := new(finding.Coverage), -1
	for _, rail := range r.rails {
		c.Links, c.KnownLinks = c.Links+rail.covered.links, c.KnownLinks+rail.covered.knownLinks
		c.UntracedFlows += rail.covered.untracedFlows
	}
	for _, m := range slices.Concat([]*model{r}, r.classes) {
		for _, rail := range m.rails {
			if class := doctor.Covered(rail.class); rail.results != nil && !slices.ContainsFunc(c.Classes, func(known finding.CoveredClass) bool {
				return known.Name == class.Name
			}) {
				c.Classes = append(c.Classes, class)
			}
		}
		for _, e := range m.endpoints {
			if m == r && (e.lastPass != 0 || e.failuresInARow > 0 || e.group != nil) {
				c.Ports++
			}
			if e.lastPass == 0 || e.group != nil && (e.group.size == 1 || e.group.isBlamed) || !e.isUp() || e.rail.class.IsOptional {
				continue
			}
			if packets < 0 || e.sample.packets < packets {
				packets = e.sample.packets
			}
			c.FlowsPerPair = min(cmp.Or(c.FlowsPerPair, e.sample.flows), cmp.Or(e.sample.flows, c.FlowsPerPair))
		}
	}
	c.SmallestLossRate = finding.SmallestLossRate(packets)
	return c
}

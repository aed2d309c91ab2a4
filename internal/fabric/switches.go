package fabric

// A fault between the switches spoils some flows of many healthy hosts, so tests of pairs cannot place it. A rail that has
// several leaves therefore first gets a survey of flows whose paths are known. Package locate finds the suspects in the
// counts. A suspect is blamed only if a second set of counts, taken at a gentle rate and with new flows, points to it too.

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/locate"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/topology"
)

const (
	// packetsPerLink expects 12 losses on a link that loses 0.3%. The tests of pairs find a smaller loss, and a second survey then
	// sends secondSurveyFactor times as many packets.
	packetsPerLink, quickPacketsPerLink, secondSurveyFactor = 4096, 1024, 8
	// healthyLoss is what a path may lose without being a suspect.
	healthyLoss = 2e-5
	// carefulAtOnce pairs cannot fill a switch's queue with their gentle bursts.
	carefulAtOnce = 2
	// mostRetests bounds the rounds in which suspects are told from their rivals.
	mostRetests = 4
)

// surveySwitches blames the links, switches and host cables that are at fault, and keeps the tests of pairs away from them.
func (r *run) surveySwitches(ctx context.Context, rail *rail, packets int) {
	rail.surveys, rail.surveyedEnds = rail.surveys+1, len(rail.endpoints)
	c := r.chartOf(ctx, rail)
	if c == nil {
		return
	}
	if rail.surveys == 1 && !r.isSurveyOnly {
		c.pairWithinLeaves()
	}
	r.screen(ctx, c, packets)
	if r.Loads != nil && len(c.ends) > rail.covered.ends {
		rail.chart = c
	}
	c.describe()
	if c.isCutApart() { // The tests of pairs, and the doctor, say more about that.
		return
	}
	culprits := r.findLosses(ctx, c)
	if !r.isSurveyOnly && packets <= packetsPerLink {
		slow := r.findSlowParts(ctx, c, culprits)
		if slow != nil { // One slow part may have hidden another.
			slow = append(slow, r.findSlowParts(ctx, c, slices.Concat(culprits, slow))...)
		}
		culprits = append(culprits, slow...)
	}
	r.blameParts(ctx, c, culprits)
	if !slices.ContainsFunc(culprits, func(one culprit) bool { return one.cause == finding.MTUBlackHole }) {
		r.findNarrowPaths(c)
	}
}

// isBrokenAcrossLeaves reports whether a pair has met a fault that may lie between the switches.
func (r *rail) isBrokenAcrossLeaves() bool {
	return slices.ContainsFunc(r.results, func(res *result) bool { return res.isUnblamed() && res.isBroken() && res.crossesLeaves() })
}

func (p pair) crossesLeaves() bool {
	return p[0].leaf != p[1].leaf && p[0].leaf != "" && p[1].leaf != ""
}

// screen sends so many packets through each link and each host's cable.
func (r *run) screen(ctx context.Context, c *chart, packets int) {
	const mostPerFlow = 2048
	counts, done := c.flowCounts(), 0
	packetsPerFlow := func(b *bundle) int {
		fewest := math.MaxInt
		for f := range flowsOf([]*bundle{b}) {
			for _, crossing := range f.crossings {
				fewest = min(fewest, max(counts[crossing.Part], flowsPerLink))
			}
		}
		return min((packets+fewest-1)/fewest, mostPerFlow)
	}
	r.countLoss(ctx, c.bundles, false, packetsPerFlow, func(b *bundle, counts doctor.FlowCounts) {
		for f := range flowsOf([]*bundle{b}) {
			f.screened = f.countIn(counts)
		}
		done++
		r.Progress("counting loss between the leaves of "+c.rail.name, done, len(c.bundles))
	})
}

// countIn takes a router's word that full-size packets do not pass. roce0 then sends smaller packets, but a RoCE NIC would not.
func (f *flow) countIn(counts doctor.FlowCounts) doctor.FlowCount {
	count := counts.Flows[f.direction][f.number]
	if f.isNarrow && !count.IsDead() {
		const asGoodAs = 4
		return doctor.FlowCount{Sent: asGoodAs, Lost: asGoodAs, PassesSmall: true}
	}
	return count
}

// countLoss does not call record for a bundle that could not be counted. The tests of pairs report the reason.
func (r *run) countLoss(ctx context.Context, bundles []*bundle, isCareful bool, packetsPerFlow func(*bundle) int,
	record func(*bundle, doctor.FlowCounts),
) {
	limit := 0
	if isCareful {
		limit = carefulAtOnce
	}
	dispatchEach(ctx, r, bundles, limit, func(b *bundle) pair { return b.pair }, func(b *bundle) func() {
		width := len(b.flows[0])
		plan := doctor.SurveyPlan{
			Class: b.pair[0].rail.class.Class, Flows: width, Packets: width * packetsPerFlow(b), IsGentle: isCareful, Limit: routineSurveyLimit,
		}
		counts, err := r.cluster.CountFlows(ctx, b.pair[0].member(), b.pair[1].member(), b.firstPort, plan)
		return func() {
			if err == nil {
				record(b, counts)
			} else {
				r.noteLoss(err)
			}
		}
	})
}

// isCutApart reports whether hardly any flow gets from one leaf to another.
func (c *chart) isCutApart() bool {
	all, alive := 0, 0
	for f := range flowsOf(c.bundles) {
		all++
		if f.screened.Lost < f.screened.Sent {
			alive++
		}
	}
	return 10*alive < all
}

// findLosses returns the faults that the careful counts show. A suspect that they do not confirm becomes an incident.
func (r *run) findLosses(ctx context.Context, c *chart) (culprits []culprit) {
	const leastPerFlow, mostPerFlow = 32, 1024
	suspects, packets := c.find(healthyLoss, func(f *flow) doctor.FlowCount { return f.screened }), leastPerFlow
	var faults []locate.Fault
	var questions []question
	isUnexplained := func(suspect locate.Fault) question {
		return func(f *flow) bool { return f.screened.Lost > 0 && f.crosses(suspect.Part) && !crossesAny(f, faults) }
	}
	for _, s := range suspects {
		questions = append(questions, isUnexplained(s), func(f *flow) bool { return f.crosses(s.Part) })
		packets = max(packets, int(min(2/s.Rate, mostPerFlow)))
	}
	questions = append(questions, r.questionsAbout(ctx, c, suspects)...)
	for round := 0; round < mostRetests && ctx.Err() == nil; round++ {
		flows := c.choose(questions, func(f *flow) int { return f.bundle.retests })
		if flows == nil {
			break
		}
		r.retestBundles(ctx, c, flows, packets)
		faults = c.find(healthyLoss, func(f *flow) doctor.FlowCount { return f.careful })
		questions = r.questionsAbout(ctx, c, withDroppedSuspects(faults, suspects))
		for _, s := range suspects {
			if round == 0 { // A small loss may not show at the first try.
				questions = append(questions, isUnexplained(s))
			}
		}
	}
	for _, s := range suspects {
		// A flow that was not retested must not be said to have passed.
		for _, f := range c.choose([]question{isUnexplained(s)}, func(f *flow) int { return min(f.careful.Sent, 1) - 1 }) {
			if ctx.Err() == nil {
				r.rememberLoss(f, c.name(c.Part(s.Part), culprit{Fault: s}, new(finding.Finding)))
			}
		}
	}
	for _, fault := range faults {
		culprits = append(culprits, c.lossCulprit(fault, faults))
	}
	return culprits
}

func (r *model) rememberLoss(f *flow, suspect string) {
	text, cause := "lost packets", finding.Loss
	if f.screened.IsDead() {
		text, cause = "carried no full-size packet", finding.Intermittent
	}
	when := r.begin(f.bundle.pair)
	when.witness, when.ended = 0, when.began // Nothing shows that other pairs passed at that time.
	f.from().rail.addIncident(f.bundle.key(), when,
		fmt.Sprintf("a flow from %s to %s %s, and the counts pointed to %s", f.from().place(), f.to().place(), text, suspect), cause)
}

// retestBundles counts the bundles of some flows again, together with new flows between the same endpoints.
func (r *run) retestBundles(ctx context.Context, c *chart, flows []*flow, packets int) {
	var old, fresh []*bundle
	for _, f := range flows {
		if slices.Contains(old, f.bundle) {
			continue
		}
		old = append(old, f.bundle)
		if !c.isInfiniBand() {
			width := cmp.Or(2*c.UplinkCount(c.index[f.from()]), probe.FlowCount/2)
			fresh = append(fresh, c.newBundle(f.bundle.pair, min(max(width, firstWidth), probe.FlowCount)))
		}
	}
	r.addBundles(ctx, c, fresh)
	r.Progress("retesting the suspect paths in "+c.rail.name, 0, 0)
	r.countLoss(ctx, slices.Concat(old, fresh), true, func(*bundle) int { return packets }, func(b *bundle, counts doctor.FlowCounts) {
		b.corrupted += counts.Corrupted[0] + counts.Corrupted[1]
		for f := range flowsOf([]*bundle{b}) {
			added := f.countIn(counts)
			f.careful = doctor.FlowCount{Sent: f.careful.Sent + added.Sent, Lost: f.careful.Lost + added.Lost, PassesSmall: added.PassesSmall}
		}
	})
	for _, b := range slices.Concat(old, fresh) {
		b.retests++
	}
}

// switchCoverage is what the survey of a rail's switches has covered.
type switchCoverage struct{ ends, links, knownLinks, untracedFlows int }

// describe gives the rail its coverage and its drawing, unless an earlier survey has had more endpoints.
func (c *chart) describe() {
	if len(c.ends) <= c.rail.covered.ends {
		return
	}
	covered, isCrossed := switchCoverage{ends: len(c.ends), knownLinks: c.LinkCount()}, make(map[locate.Part]bool)
	for f := range flowsOf(c.bundles) {
		if !f.isCertain && f.screened.Sent > 0 {
			covered.untracedFlows++
		}
		for _, crossing := range f.crossings {
			if f.screened.Sent > 0 && c.isLink(crossing.Part) && f.crosses(crossing.Part) {
				isCrossed[crossing.Part] = true
			}
		}
	}
	covered.links = min(len(isCrossed), covered.knownLinks)
	c.rail.covered, c.rail.drawing = covered, drawingOf(c.Graph)
}

// isSinglePart is true of one direction of a cable, and of one direction of the uplinks of a leaf whose flows cannot be traced.
func (c *chart) isSinglePart(f *flow, id locate.Part) bool {
	part := c.Part(id)
	return part.Direction != topology.Both && (part.Kind != topology.Uplinks || !f.isCertain) && f.crosses(id)
}

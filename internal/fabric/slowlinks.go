package fabric

// A slow link is found by connections that each take one known path. Connections that run at once share no link.

import (
	"cmp"
	"context"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/locate"
	"github.com/krpingd/krpingd/internal/topology"
	"github.com/krpingd/krpingd/verbs"
)

type flowSpeed struct {
	// gbps is 0 until it is measured.
	gbps float64
	// isJudged says that the flow was fast, or has been retested alone. isSlow is the outcome, unless gbps is 0.
	isJudged, isSlow bool
	// hasFailed says that its connection has failed, as it does if the handshake or the acknowledgements meet a dead link.
	hasFailed bool
}

// A judged flow counts as speedWeight packets, which are all lost if the flow is slow. With healthySlowness, it takes three
// slow flows to blame a part.
const speedWeight, healthySlowness = 3, 0.16

func (f *flow) speedCount() doctor.FlowCount {
	switch {
	case !f.speed.isJudged || f.speed.gbps == 0:
		return doctor.FlowCount{}
	case f.speed.isSlow:
		return doctor.FlowCount{Sent: speedWeight, Lost: speedWeight}
	}
	return doctor.FlowCount{Sent: speedWeight}
}

// A speedSurvey compares the flows of a chart with each other.
type speedSurvey struct {
	*run
	*chart
	// known has the faults that have been found already. A flow that meets one is slow for that reason.
	known      []locate.Fault
	packetSize int
	usualGbps  float64
	fastest    *flow
}

// findSlowParts leaves out iWARP, whose connections do not take the paths of its UDP flows.
func (r *run) findSlowParts(ctx context.Context, c *chart, found []culprit) (culprits []culprit) {
	const leastFigures = 6
	if c.ends[0].Transport == verbs.IWARP {
		return nil
	}
	s := &speedSurvey{run: r, chart: c}
	s.packetSize, _ = commonest(c.ends, (*endpoint).packetSize)
	for _, one := range found {
		s.known = append(s.known, one.Fault)
	}
	measured, hasFailure := s.measureEachLink(ctx)
	for try := 1; try < mostRetests && hasFailure; try++ {
		measured, hasFailure = s.measureEachLink(ctx)
	}
	countOf := func(f *flow) doctor.FlowCount {
		if !s.isUsable(f) {
			return doctor.FlowCount{}
		}
		return f.speedCount()
	}
	if len(measured) < leastFigures {
		return nil
	}
	s.fastest, s.usualGbps = measured[len(measured)-1], measured[int(upperQuartile*float64(len(measured)))].speed.gbps
	questions := s.judgeSlowest(ctx, measured)
	var faults []locate.Fault
	for round := 0; round < mostRetests && questions != nil && ctx.Err() == nil; round++ {
		for _, f := range c.choose(questions, s.costOf) {
			s.judge(ctx, f)
		}
		faults = c.find(healthySlowness, countOf)
		if faults != nil || found == nil && !s.hasUntracedSlowFlow() {
			questions = r.questionsAbout(ctx, c, faults)
		}
	}
	for _, fault := range faults {
		// A host that is slow only on some flows is left to the tests of pairs.
		if c.Part(fault.Part).Kind != topology.HostLink || fault.Share == 1 && fault.Rate > deadRate {
			culprits = append(culprits, c.slowCulprit(fault, s.usualGbps))
		}
	}
	return culprits
}

// judgeSlowest takes the measured flows, with the slowest first. It asks about each part on the path of a flow that is slow alone.
func (s *speedSurvey) judgeSlowest(ctx context.Context, measured []*flow) []question {
	const mostSuspects = 16
	for _, f := range measured { // A flow that was fast beside others needs no retest, and is evidence for its path.
		f.speed.isJudged = f.speed.isJudged || f.speed.gbps >= f.bundle.tolerance().gbps*s.usualGbps
	}
	var questions []question
	isAsked := make(map[locate.Part]bool)
	for _, f := range measured[:min(len(measured), mostSuspects)] {
		if !f.speed.isJudged {
			s.judge(ctx, f)
		}
		for _, crossing := range f.crossings {
			if part := crossing.Part; f.speed.isSlow && s.isSinglePart(f, part) && !isAsked[part] {
				isAsked[part], questions = true, append(questions, func(f *flow) bool { return f.crosses(part) })
			}
		}
	}
	return questions
}

// hasUntracedSlowFlow is a reason to go on, because it takes many flows to show that one unknown uplink is slow.
func (s *speedSurvey) hasUntracedSlowFlow() bool {
	return s.choose([]question{func(f *flow) bool { return f.speed.isSlow && !f.isCertain && s.isUsable(f) }}, func(*flow) int { return 0 }) != nil
}

func (s *speedSurvey) costOf(f *flow) int {
	if f.speed.isJudged || f.speed.hasFailed || !s.isUsable(f) {
		return -1
	}
	return f.bundle.failures
}

// isUsable also looks at the way back, which the acknowledgements of a NIC take.
func (s *speedSurvey) isUsable(f *flow) bool {
	back := &f.bundle.flows[1-f.direction][f.number]
	return min(f.from().packetSize(), f.to().packetSize()) >= s.packetSize && f.bundle.isUp() && !crossesAny(f, s.known) && !crossesAny(back, s.known)
}

// measureEachLink returns the flows that it has measured, with the slowest first. It does not measure a flow again.
func (s *speedSurvey) measureEachLink(ctx context.Context) (measured []*flow, hasFailure bool) {
	const perUntracedLeaf = 8
	// busyUntil has the first round in which each part is free.
	var rounds [][]*flow
	busyUntil, uses := make(map[locate.Part]int), make(map[locate.Part]int)
	for f := range flowsOf(slices.SortedStableFunc(slices.Values(s.bundles), func(a, b *bundle) int { return a.failures - b.failures })) {
		var own []locate.Part
		round, isNeeded := 0, false
		for _, crossing := range f.crossings {
			if part := crossing.Part; s.isSinglePart(f, part) {
				own, round = append(own, part), max(round, busyUntil[part])
				isNeeded = isNeeded || uses[part] == 0 || s.Part(part).Kind == topology.Uplinks && uses[part] < perUntracedLeaf
			}
		}
		if !isNeeded || f.speed.hasFailed || !s.isUsable(f) {
			continue
		}
		for _, part := range own {
			busyUntil[part], uses[part] = round+1, uses[part]+1
		}
		if round == len(rounds) {
			rounds = append(rounds, nil)
		}
		rounds[round] = append(rounds[round], f)
	}
	for i, flows := range rounds {
		flows = slices.DeleteFunc(flows, func(f *flow) bool {
			if f.speed.gbps > 0 { // An earlier survey has measured it.
				measured = append(measured, f)
			}
			return f.speed.gbps > 0
		})
		s.Progress("measuring the links of "+s.rail.name, i, len(rounds))
		dispatchEach(ctx, s.run, flows, 0, func(f *flow) pair { return f.bundle.pair }, func(f *flow) func() {
			gbps := s.gbpsOf(ctx, f)
			return func() {
				f.speed.gbps = gbps
				if gbps > 0 {
					measured = append(measured, f)
				} else {
					f.speed.hasFailed, hasFailure = true, true
					f.bundle.failures++
				}
			}
		})
	}
	slices.SortStableFunc(measured, func(a, b *flow) int { return cmp.Compare(a.speed.gbps, b.speed.gbps) })
	return measured, hasFailure
}

// gbpsOf returns 0 if the connection fails.
func (s *speedSurvey) gbpsOf(ctx context.Context, f *flow) float64 {
	test := Test{From: f.from().Endpoint, To: f.to().server, Class: s.rail.class.Class, SourcePort: f.port()}
	figures, err := s.cluster.Measure(ctx, f.from().host.name, test)
	if err != nil || figures.Error != "" {
		return 0
	}
	return figures.Gbps
}

// judge tests a flow alone. It is slow only if it is so twice, and the fastest flow does far better in between.
func (s *speedSurvey) judge(ctx context.Context, f *flow) {
	s.Progress("retesting the slow paths in "+s.rail.name, 0, 0)
	margin := f.bundle.tolerance().gbps
	f.speed = flowSpeed{gbps: s.gbpsOf(ctx, f), isJudged: true}
	if f.speed.gbps == 0 {
		f.bundle.failures++
	}
	if f.speed.gbps == 0 || f.speed.gbps >= margin*s.usualGbps {
		return
	}
	control := min(s.gbpsOf(ctx, s.fastest), s.usualGbps)
	f.speed.gbps = max(f.speed.gbps, s.gbpsOf(ctx, f))
	f.speed.isSlow = f.speed.gbps < margin*control
	if !f.speed.isSlow && f.speed.gbps < margin*s.usualGbps { // The machines are busy, so this tells nothing.
		f.speed.gbps = 0
	}
}

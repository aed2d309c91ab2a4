package fabric

// This file tests one pair, and stores the result.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/probe"
)

// A result is the last word on a pair, which is in the order of its key.
type result struct {
	pair
	// directions has first the one from pair[0]. One that is zero was not tested.
	directions [2]Figures
	// scale lowers what the others lead one to expect, for a retest at a moment when a good pair was slower too.
	scale      float64
	isRetested bool
	// isSettled says that it has been traced, or has been put off for good.
	isSettled, isPutOff bool
	// isCutShort says that its last routine or patient survey has run out of time.
	isCutShort bool
}

func (res *result) failure() string { return failureOf(res.directions) }

func failureOf(directions [2]Figures) string { return cmp.Or(directions[0].Error, directions[1].Error) }

func isCorrupt(directions [2]Figures) bool { return directions[0].IsCorrupt || directions[1].IsCorrupt }

func (res *result) isFlawed() bool { return isFlawed(res.directions) }

func isFlawed(directions [2]Figures) bool { return directions[0].isFlawed || directions[1].isFlawed }

func (res *result) hasLostOnlyOne() bool {
	a, b := res.directions[0].survey, res.directions[1].survey
	return a.Lost+b.Lost == 1 && a.DeadFlows+b.DeadFlows == 0 && a.Corrupted+b.Corrupted == 0
}

// isBroken reports whether the pair has failed or has lost packets, as against being only slow.
func (res *result) isBroken() bool { return res.failure() != "" || res.isFlawed() }

func (res *result) retransmissions() uint64 {
	return res.directions[0].Retransmissions + res.directions[1].Retransmissions
}

// A measurement is one test of a pair, in the order of its key.
type measurement struct {
	moment
	effort     effort
	directions [2]Figures
	// untested says why there are no figures: a host has gone or has no room for the test, or the run has ended.
	untested error
}

// measure surveys a pair, and then tests one direction after the other. Only a routine test goes on after a failure.
func (r *run) measure(ctx context.Context, p pair, how effort) (m measurement) {
	p = p.key()
	m.moment, m.effort = r.begin(p), how
	defer func() {
		m.ended = r.clock.Add(1)
		if ctx.Err() != nil && !isLoss(m.untested) { // The end of the run has cut it short, so its failures are not the pair's.
			m.untested = context.Cause(ctx)
		}
	}()
	plan := r.surveyPlan(p[0].rail, how)
	counts, err := r.cluster.Survey(ctx, p[0].member(), p[1].member(), plan)
	m.untested = r.applySurvey(&m, p, counts, err)
	if m.untested != nil || failureOf(m.directions) != "" {
		return m
	}
	// Datagrams are RDMA, so they are enough for a class that nothing is set up to use. UDP is not.
	isPingOnly := r.isSurveyOnly || how == glance
	isSurveyEnough := p[0].rail.class.IsOptional && !counts[0].IsPlainIP && how != glance
	if isSurveyEnough || how == deepSurvey || how == deep && isFlawed(m.directions) {
		return m
	}
	for i, from := range p {
		test := Test{
			From: from.Endpoint, To: p[1-i].server, Class: plan.Class, IsThorough: how >= thorough, IsPingOnly: isPingOnly, IsQuick: r.IsQuick,
		}
		f, err := r.cluster.Measure(ctx, from.host.name, test)
		switch {
		case f.IsLimit:
			m.untested = fmt.Errorf("on %s, %s", from.host.name, f.Error)
		case err != nil && (tellsNothing(err) || ctx.Err() != nil):
			m.untested = err
		case err != nil:
			f.Error = err.Error()
		}
		f.survey, f.isFlawed = m.directions[i].survey, m.directions[i].isFlawed
		m.directions[i] = f
		if m.untested != nil || how > patient && f.Error != "" {
			clear(m.directions[i+1:])
			break
		}
	}
	return m
}

// tellsNothing reports whether an error lies with a host's agent, and not with the link.
func tellsNothing(err error) bool {
	return isLoss(err) || probe.IsLimit(err) || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}

// applySurvey returns an error if the pair cannot be tested now. If no datagram arrives, the pair has failed, and no
// connection needs to wait for its timeout. A firewall may stop plain IP alone, so that proves nothing.
func (*model) applySurvey(m *measurement, p pair, counts [2]doctor.Surveyed, err error) error {
	if err != nil && tellsNothing(err) {
		return err
	}
	// One lost packet is a reason to look again. It takes two to confirm a loss.
	leastLost := uint32(1)
	if m.effort >= deep {
		leastLost++
	}
	var failure string
	for i, s := range counts {
		m.directions[i] = Figures{survey: s, isFlawed: !s.IsDead() && (s.DeadFlows > 0 || s.Lost+s.Corrupted >= leastLost)}
		if s.IsDead() && !s.IsPlainIP {
			failure = cmp.Or(failure, fmt.Sprintf("no full-size packet arrived from %s at %s, on any of %d flows",
				p[i].place(), p[1-i].place(), s.Flows))
		}
	}
	if err != nil {
		failure = err.Error()
	}
	if failure != "" {
		m.directions = [2]Figures{{Error: "survey: " + failure}, {Error: "survey: " + failure}}
	}
	return nil
}

// remember puts a measurement into the history, and reports whether it has figures.
func (r *model) remember(p pair, m measurement) bool {
	p = p.key()
	if m.untested != nil {
		if !r.noteLoss(m.untested) {
			r.gaps[p] = m.untested.Error()
		}
		return false
	}
	p[0].rail.remember(p, m)
	return true
}

// record returns nil if nothing was measured.
func (r *model) record(p pair, m measurement) *result {
	if !r.remember(p, m) {
		return nil
	}
	p = p.key()
	res := r.results[p]
	if res == nil {
		res = &result{pair: p, directions: m.directions, scale: 1}
		r.results[p], p[0].rail.results = res, append(p[0].rail.results, res)
		res.noteSurvey(m)
		return res
	}
	wasGood := !r.isBad(res)
	res.isRetested, res.isSettled, res.scale = m.effort != patient, res.isSettled && m.effort != patient, 1
	for i, direction := range m.directions {
		if old := res.directions[i]; direction.Gbps == 0 && direction.Error == "" && direction != (Figures{}) { // Only the survey was repeated.
			direction.LatencyUS, direction.Gbps = old.LatencyUS, old.Gbps
		}
		if direction != (Figures{}) {
			res.directions[i] = direction
		}
	}
	res.noteSurvey(m)
	if wasGood && !res.isBroken() && r.isBad(res) { // A pair that was cleared has been slow as a control, and must be cleared again.
		res.isSettled = false
	}
	return res
}

// noteSurvey adds a measurement's packets to the sample of each receiver.
func (res *result) noteSurvey(m measurement) {
	for i, direction := range m.directions {
		s, receiver := direction.survey, res.pair[1-i]
		receiver.sample.packets += int(s.Sent)
		if m.effort <= patient && s.Flows > 0 {
			res.isCutShort = s.IsCutShort
			receiver.sample.flows = min(cmp.Or(receiver.sample.flows, int(s.Flows)), int(s.Flows))
		}
	}
}

// A sample is what the surveys have sent to one endpoint.
type sample struct {
	// flows is the fewest of any of its pairs.
	packets, flows int
}

// retestEffort is deep if either end has ever lost a packet. A shorter test could miss that loss, and clear the pair.
func (r *model) retestEffort(p pair) effort {
	if r.sweepEffort == glance {
		return glance
	}
	if p[0].hasLostPackets || p[1].hasLostPackets {
		return deep
	}
	return thorough
}

// worseOf returns the direction whose survey has found more.
func worseOf(directions [2]Figures) int {
	a, b := directions[0], directions[1]
	if !a.isFlawed || cmp.Or(cmp.Compare(a.survey.DeadFlows, b.survey.DeadFlows), cmp.Compare(a.lossRate(), b.lossRate())) < 0 && b.isFlawed {
		return 1
	}
	return 0
}

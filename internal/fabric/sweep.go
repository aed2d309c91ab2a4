package fabric

import (
	"context"
	"slices"
)

// maxSweeps bounds how often a run goes back to the pairs that are untested or in doubt. A second sweep is for the endpoints
// that only seemed dead. Further sweeps are for faults that have come or gone while they were being traced.
const maxSweeps = 4

// testRails tests the pairs of all rails, and looks into what has failed.
func (r *run) testRails(ctx context.Context) {
	packets := packetsPerLink
	if r.IsQuick {
		packets = quickPacketsPerLink
	}
	for _, rail := range r.testableRails() {
		if !rail.class.IsOptional && rail.surveyedEnds < len(rail.endpoints) {
			r.surveySwitches(ctx, rail, packets)
		}
	}
	for sweep := 0; sweep < maxSweeps && ctx.Err() == nil; sweep++ {
		measured := r.sweep(ctx, sweep)
		for _, rail := range r.testableRails() {
			if measured == 0 && sweep > 0 && !slices.ContainsFunc(rail.results, r.isUnresolved) {
				continue
			}
			if sweep == 0 && rail.isBrokenAcrossLeaves() {
				r.surveySwitches(ctx, rail, packets*secondSurveyFactor)
			}
			r.renewReference(rail)
			if sweep == 0 && !r.isSurveyOnly {
				r.findBest(ctx, rail)
			}
			r.isolate(ctx, rail)
			r.trace(ctx, rail)
		}
	}
	for _, rail := range r.rails {
		for _, l := range rail.links {
			if l.isUp() && l.isInOneGroup() {
				r.blameLink(l.pair, l.findings)
			}
		}
		rail.links = nil
	}
}

// renewReference reopens each pair that has passed its retest, but falls short of the new reference.
// Otherwise a report could pass and still show that pair as slow.
func (r *model) renewReference(rail *rail) {
	cleared := slices.DeleteFunc(slices.Clone(rail.results), func(res *result) bool { return !res.isSettled || r.isBad(res) })
	rail.usual = rail.findReference()
	for _, res := range cleared {
		res.isSettled = !r.isBad(res)
	}
}

func (r *model) isUnresolved(res *result) bool { return res.isOpen() && r.isBad(res) }

// seemsDead is true of an endpoint that would only keep its other partners waiting.
func (e *endpoint) seemsDead() bool { return e.failuresInARow >= triesApart }

// sweep tests the scheduled pairs that have no result, and returns how many it has tested. The first sweep sets
// aside the endpoints that seem dead. The second also repeats the surveys that were cut short.
func (r *run) sweep(ctx context.Context, number int) (done int) {
	how := r.sweepEffort
	if number > 0 {
		how = max(how, patient)
	}
	skips := func(p pair) bool {
		if res := r.results[p]; res != nil && (number != 1 || !res.isCutShort || r.isBad(res)) {
			return true
		}
		return !p.isInOneGroup() || number == 0 && (p[0].seemsDead() || p[1].seemsDead())
	}
	total := 0
	for p := range r.sweptPairs {
		if p.isUp() && !skips(p) {
			total++
		}
	}
	if total == 0 {
		return 0
	}
	r.dispatch(ctx, r.sweptPairs, task{skips: skips, work: func(p pair) func() {
		m := r.measure(ctx, p, how)
		return func() {
			r.record(p, m)
			done++
			r.Progress(r.sweepName, done, total)
		}
	}})
	return done
}

func (r *model) sweptPairs(yield func(pair) bool) {
	for p := range r.schedule(r.rails...) {
		if !yield(p) {
			return
		}
	}
	for _, rail := range r.rails {
		if r.IsQuick && slices.ContainsFunc(rail.neighbours, func(p pair) bool { return !yield(p.key()) }) {
			return
		}
	}
}

// measureAll retests pairs. limit is as a task's.
func (r *run) measureAll(ctx context.Context, pairs []pair, limit int) {
	efforts := make(map[pair]effort)
	for _, p := range pairs {
		efforts[p] = r.retestEffort(p)
	}
	r.dispatch(ctx, slices.Values(pairs), task{limit: limit, work: func(p pair) func() {
		m := r.measure(ctx, p, efforts[p])
		return func() { r.record(p, m) }
	}})
}

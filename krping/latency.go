package krping

import (
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// A repeater is an end of rlat or wlat, whose iterations are those of a loop with one request.
type repeater struct {
	*benchmark
	loop loop.Loop
	op   verbs.Opcode
	// seen is the loop's progress, as far as it has been counted.
	seen loop.Progress
}

// newRepeater returns one that the caller must close.
func (b *benchmark) newRepeater(op verbs.Opcode, local verbs.SGE, config loop.Config) (*repeater, error) {
	config.Requests = []verbs.SendRequest{{ID: workID(op, 0), Op: op, Local: []verbs.SGE{local}, Remote: b.remote}}
	l, err := b.work.newLoop(config)
	return &repeater{benchmark: b, loop: l, op: op}, err
}

// isCareful reports whether the test must look at each iteration, so that the loop may do only one at a time.
func (r *repeater) isCareful() bool { return r.config.validate || r.faults != nil }

// advance runs the loop once, and counts what it has done.
func (r *repeater) advance(limit uint64) error {
	p, err := r.loop.Run(r.work.watch.Context, limit)
	completed := p.Completed - r.seen.Completed
	r.log.traceCompletions(r.op, completed)
	r.meter.Add(stats.Work{Counters: stats.Repeated(r.op, r.config.size, completed)})
	r.seen, r.profile = *p, p.Profile
	if err != nil {
		return err
	}
	return r.messages.handleOthers(p.Others)
}

// countRounds counts those that have ended since there were so many.
func (r *repeater) countRounds(before uint64) {
	rounds := r.seen.Done - before
	r.meter.Add(stats.Work{Iterations: rounds, Payload: rounds * r.config.payload()})
	if r.config.role == Client {
		r.meter.AddTimes(r.seen.Times)
	}
}

// clientStep returns the step of a client. prepare and check go around each iteration of a careful one.
func (r *repeater) clientStep(doing string, prepare func(n uint64), check func(n uint64) error) step {
	return func(done, limit uint64) (uint64, error) {
		if r.isCareful() {
			limit = done + 1
			prepare(done)
		}
		defer r.work.watch.Disarm()
		for r.seen.Done == done || r.seen.Started > r.seen.Done {
			before := r.seen.Done
			r.work.watch.Arm()
			err := r.advance(limit)
			if err == nil && r.config.validate && r.seen.Done > before {
				if err := check(done); err != nil {
					return 0, err
				}
			}
			r.countRounds(before)
			if err != nil {
				return 0, r.during(r.seen.Done, doing, err)
			}
			limit = max(r.seen.Started, done+1) // a notice has cut the run short, and only the iteration in hand is left
		}
		return r.seen.Done, nil
	}
}

package krping

import (
	"cmp"
	"math"
	"math/rand/v2"
	"time"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// runFastReg is fr: pairs of a registration, of a random length, and its invalidation. It sends
// nothing meanwhile, so any server will do.
func (b *benchmark) runFastReg() error {
	c := b.config
	completions := make([]verbs.Completion, max(c.txDepth/2, 1))
	goal, finish := uint64(cmp.Or(c.count, math.MaxInt)), b.ending.finish
	for posted, done, start := uint64(0), uint64(0), time.Now(); done < goal; {
		for ; posted < goal && posted-done < uint64(len(completions)); posted++ {
			b.faults.Before(posted, nil)
			if err := b.postRegistration(); err != nil {
				return b.during(posted, "registering", err)
			}
		}
		n, err := b.reapRegistrations(completions)
		done += n
		b.meter.Add(stats.Work{Iterations: n})
		switch {
		case err != nil:
			return b.during(done, "registering", err)
		case posted == goal:
		case c.duration > 0 && time.Since(start) >= c.duration:
			goal = posted
		case b.ending.isRequested(), b.messages.askedToStop:
			goal, finish = posted, b.ending.finishEarly
		}
	}
	b.work.outstanding = 0
	return finish(goal)
}

func (b *benchmark) postRegistration() error {
	part := b.offered
	part.local.Bytes = part.local.Bytes[:1+rand.IntN(b.config.size)]
	b.memory.rekey(part, false)
	b.memory.invalidate(0)
	return b.messages.post()
}

// reapRegistrations returns how many have completed, even with an error.
func (b *benchmark) reapRegistrations(completions []verbs.Completion) (done uint64, err error) {
	n, err := b.work.next(completions)
	for i := 0; i < n && err == nil; i++ {
		if c := &completions[i]; c.Status == verbs.Success && c.Op != verbs.OpRecv {
			done++
		} else {
			err = b.messages.handleOthers(completions[i : i+1])
		}
	}
	return done, err
}

package krping

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/krpingd/krpingd/verbs"
)

// runFastReg is fr: pairs of a registration, of a random length, and its invalidation. It
// sends nothing, so any server will do.
func (e *endpoint) runFastReg() error {
	c := &e.config
	memory, err := e.alloc(c.size)
	if err == nil {
		e.offered = dataBuffer{local: verbs.SGE{Bytes: memory}, remote: verbs.Remote{Addr: fastRegBase}, access: verbs.LocalWrite | verbs.RemoteWrite}
		err = e.openOffered()
	}
	if err != nil {
		return fmt.Errorf("cannot register memory: %w", err)
	}
	completions := make([]verbs.Completion, max(c.txDepth/2, 1))
	goal := uint64(cmp.Or(c.count, math.MaxInt))
	var stopped error
	for posted, done, start := uint64(0), uint64(0), time.Now(); done < goal; {
		for ; posted < goal && posted-done < uint64(len(completions)); posted++ {
			e.faults.Before(posted, nil)
			if err := e.postRegistration(); err != nil {
				return e.during(posted, "registering", err)
			}
		}
		n, err := e.nextCompletions(completions)
		for i := 0; i < n && err == nil; i++ {
			if completion := &completions[i]; completion.Status != verbs.Success {
				err = e.completionError(completion)
			} else if completion.Op == verbs.OpRecv {
				err = errOutOfTurn
			} else {
				done++
			}
		}
		e.update(func(s *Status) { s.Iterations = done })
		if err != nil {
			return e.during(done, "registering", err)
		}
		if posted < goal && (e.stop.Err() != nil || c.duration > 0 && time.Since(start) >= c.duration) {
			goal, stopped = posted, context.Cause(e.stop)
		}
	}
	e.outstanding = 0
	return e.sayGoodbye(stopped)
}

func (e *endpoint) postRegistration() error {
	part := e.offered
	part.local.Bytes = part.local.Bytes[:1+rand.IntN(e.config.size)]
	e.rekey(part, false)
	e.queue(verbs.SendRequest{Op: verbs.OpInvalidate, Remote: verbs.Remote{Key: e.slot.key}}, verbs.SGE{})
	return e.post()
}

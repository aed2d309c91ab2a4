package krping

import (
	"cmp"
	"context"
	"math"
	"time"

	"github.com/krpingd/krpingd/internal/base/timeout"
)

// A step does the iterations that follow so many done: one at least, and until limit at most. It counts them,
// and returns how many there have been.
type step func(done, limit uint64) (uint64, error)

// iterate runs a client that does one thing at a time, for as long as the command says.
func (e *endpoint) iterate(next step) (err error) {
	c, start := e.config, time.Now()
	timeLeft := func() time.Duration {
		if c.duration == 0 {
			return math.MaxInt64
		}
		return c.duration - time.Since(start)
	}
	for done := uint64(0); ; {
		isLast := e.ending.isRequested()
		if isLast && (done == 0 || !c.isEndless()) { // no answer could make it pass
			return e.ending.finishEarly(done)
		} else if isLast {
			e.ending.stop.Renew()
		}
		limit := uint64(cmp.Or(c.count, math.MaxInt))
		if isLast || c.interval > 0 {
			limit = done + 1
		}
		if done, err = next(done, limit); err != nil {
			return err
		}
		switch {
		case done == uint64(c.count):
			return e.ending.finish(done)
		case isLast && e.ending.isRequested():
			return e.ending.finishEarly(done)
		}
		if c.interval > 0 && !e.messages.askedToStop {
			if err := e.pause(min(c.interval, timeLeft())); err != nil {
				return e.during(done, "before it began", err)
			}
		}
		switch {
		case e.messages.askedToStop:
			return e.ending.finishEarly(done)
		case timeLeft() <= 0:
			return e.ending.finish(done)
		}
	}
}

// pause ends early at a stop of either end.
func (e *endpoint) pause(length time.Duration) error {
	// A wait on the CQ may begin by spinning, which short pauses would turn into a load. They are also
	// too short to keep a server's stop request waiting.
	const short = 250 * time.Millisecond
	ctx, cancel := context.WithTimeout(e.ending.requested, length)
	defer cancel()
	if timeout.Sleep(ctx, short) == nil {
		return e.messages.idle(ctx)
	}
	return nil
}

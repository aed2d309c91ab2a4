package krping

import (
	"context"
	"math"
	"time"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/base/timeout"
)

// iterate runs a client that does one thing at a time, for as long as the command says. once returns
// the time of iteration n.
func (e *endpoint) iterate(once func(n uint64) (time.Duration, error)) error {
	c, start := e.config, time.Now()
	timeLeft := func() time.Duration {
		if c.duration == 0 {
			return math.MaxInt64
		}
		return c.duration - time.Since(start)
	}
	if e.ending.isDue() {
		return e.ending.finishEarly(0)
	}
	for done := uint64(1); ; done++ {
		took, err := once(done - 1)
		if err != nil {
			return err
		}
		e.meter.Add(stats.Work{Iterations: 1, Payload: c.payload(), Took: took})
		switch {
		case done == uint64(c.count):
			return e.ending.finish(done)
		case e.ending.isDue():
			return e.ending.finishEarly(done)
		}
		if c.interval > 0 {
			if err := e.pause(min(c.interval, timeLeft())); err != nil {
				return e.during(done, "before it began", err)
			}
			// An endless test that is stopped in a pause does one more iteration, to hear from its peer.
			if e.messages.askedToStop || e.ending.isDue() && !c.isEndless() {
				return e.ending.finishEarly(done)
			}
		}
		if timeLeft() <= 0 {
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

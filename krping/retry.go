package krping

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
)

// The pause before a client connects again doubles while no attempt completes an iteration.
const firstRetryPause, longestRetryPause = 100 * time.Millisecond, 5 * time.Second

// runClientWithRetry is the life of a client with retry. The attempts share its count and its duration.
func (r *run) runClientWithRetry() error {
	asked, start, pause := r.config, time.Now(), firstRetryPause
	var lastFailure error
	for {
		err := r.verdict(r.runClient())
		switch {
		case err != nil && r.stop.Err() == nil && !errors.Is(err, unix.EOPNOTSUPP):
		case lastFailure == nil:
			return err
		default:
			return r.errAttempts(lastFailure, err)
		}
		if r.attempt().Iterations > 0 {
			pause = firstRetryPause
		}
		lastFailure, r.faults = err, nil // only the first attempt has the fault
		r.endAttempt()
		r.ready()
		total, wait := r.Status(), max(pause, asked.interval)
		r.log(fmt.Sprintf("attempt %d failed: %s: %v", total.Failures, errno.Name(err), err))
		if asked.count > 0 && total.Iterations >= uint64(asked.count) || asked.duration > 0 && time.Since(start)+wait >= asked.duration ||
			timeout.Sleep(r.stop, wait) != nil {
			return r.errAttempts(lastFailure, nil)
		}

		r.config, pause = asked, min(2*pause, longestRetryPause)
		if asked.count > 0 {
			r.config.count -= int(total.Iterations)
		}
		if asked.duration > 0 {
			r.config.duration = max(asked.duration-time.Since(start), time.Nanosecond)
		}
	}
}

// errAttempts keeps a client that has recovered from passing. ending is how its last attempt ended.
func (r *run) errAttempts(lastFailure, ending error) error {
	if ending != nil && r.stop.Err() == nil {
		lastFailure = ending
		r.endAttempt()
	}
	if n := r.Status().Failures; n > 1 {
		return fmt.Errorf("%d attempts failed, the last so: %w", n, lastFailure)
	}
	return fmt.Errorf("1 attempt failed: %w", lastFailure)
}

// endAttempt counts a failure, and lets the next attempt count from 0.
func (t *Test) endAttempt() {
	t.update(func(s *Status) {
		t.earlier.addFigures(s)
		s.Iterations, s.PayloadBytes, s.Elapsed, s.Connected = 0, 0, 0, false
		s.Failures++
	})
}

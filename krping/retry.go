package krping

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
)

// The pause before a client connects again doubles while no attempt completes an iteration.
// Each pause is varied, so that the clients of a server that has come back do not all connect at once.
const firstRetryPause, longestRetryPause = 100 * time.Millisecond, 5 * time.Second

// runClientWithRetry is the life of a client with retry. The attempts share its count and its duration.
func (r *run) runClientWithRetry() error {
	asked, start, pause := *r.config, time.Now(), firstRetryPause
	var failures int
	var lastFailure error
	for {
		err := r.runAttempt()
		if err == nil || r.stop.Err() != nil || errors.Is(err, unix.EOPNOTSUPP) {
			return r.lastAttemptEnded(err, failures, lastFailure)
		}
		if iterations, _ := r.progress.attempt(); iterations > 0 {
			pause = firstRetryPause
		}
		failures, lastFailure = r.progress.failAttempt(), err
		r.faults = nil // only the first attempt has the fault
		r.ready()
		r.log.print(fmt.Sprintf("attempt %d failed: %s: %v", failures, errno.Name(err), err))
		if r.env.AttemptFailed != nil {
			r.env.AttemptFailed(err)
		}

		done, wait := r.progress.meter.Figures().Iterations, timeout.Jitter(pause)
		if !asked.retriesEarly {
			wait = max(wait, asked.interval)
		}
		isOver := asked.count > 0 && done >= uint64(asked.count) || asked.duration > 0 && time.Since(start)+wait >= asked.duration
		if isOver || timeout.Sleep(r.stop, wait) != nil {
			return errAttempts(failures, lastFailure)
		}
		*r.config, pause = asked, min(2*pause, max(longestRetryPause, asked.interval))
		if asked.count > 0 {
			r.config.count -= int(done)
			r.config.qps = min(asked.qps, r.config.count)
		}
		if asked.duration > 0 {
			r.config.duration = max(asked.duration-time.Since(start), time.Nanosecond)
		}
	}
}

// lastAttemptEnded keeps a client that has recovered from passing.
func (r *run) lastAttemptEnded(result error, failures int, lastFailure error) error {
	switch stop := context.Cause(r.stop); {
	case failures == 0:
		return result
	case result == nil, stop != nil && errors.Is(result, stop):
		return errAttempts(failures, lastFailure)
	}
	return errAttempts(r.progress.failAttempt(), result)
}

func errAttempts(failures int, last error) error {
	if failures > 1 {
		return fmt.Errorf("%d attempts failed, the last so: %w", failures, last)
	}
	return fmt.Errorf("1 attempt failed: %w", last)
}

package krping

import (
	"context"
	"errors"
	"time"

	"github.com/krpingd/krpingd/internal/base/timeout"
)

// burstLength is how long bw streams between two intervals.
const burstLength = 100 * time.Millisecond

// runAttempt is runClient, unless that is bw with an interval. Each burst of that is a test of its own to the server, so neither
// end holds its buffers in between. The clock runs only in the bursts.
func (r *run) runAttempt() error {
	asked, start := *r.config, time.Now()
	if asked.kind() != Bandwidth || asked.interval == 0 {
		return r.runClient()
	}
	defer func() { *r.config = asked }()
	for done, isFirst := 0, true; ; isFirst = false {
		*r.config = asked
		r.config.interval, r.config.duration = 0, burstLength
		if asked.count > 0 {
			r.config.count -= done
			r.config.qps = min(asked.qps, r.config.count)
		}
		if asked.duration > 0 {
			r.config.duration = min(burstLength, max(asked.duration-time.Since(start), time.Nanosecond))
		}
		err := r.runClient()
		if err == nil {
			r.faults = nil // only the first burst has the fault
			done += int(r.progress.endBurst())
			if asked.count > 0 && done >= asked.count || asked.duration > 0 && time.Since(start)+asked.interval >= asked.duration {
				return nil
			}
			err = timeout.Sleep(r.stop, asked.interval)
			isFirst = false
		}
		if stop := context.Cause(r.stop); stop != nil && errors.Is(err, stop) && asked.isEndless() && !isFirst {
			return r.confirmAtStop(asked)
		} else if err != nil {
			return err
		}
	}
}

// confirmAtStop lets an endless test pass if its peer still answers: with one more operation, within a second.
func (r *run) confirmAtStop(asked config) error {
	stopped := r.stop
	ctx, cancel := context.WithTimeout(context.WithoutCancel(stopped), time.Second)
	defer cancel()
	r.progress.endBurst()
	*r.config, r.stop = asked, ctx
	r.config.interval, r.config.count, r.config.qps, r.config.warmup = 0, 1, 1, 0
	err := r.runClient()
	r.stop = stopped
	if err != nil {
		return context.Cause(stopped)
	}
	return nil
}

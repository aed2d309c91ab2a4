package probe

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/krping"
)

// A Sample is one answer to a watched probe, or one failure of it.
type Sample struct {
	// Failure is nil for an answer.
	Failure *Failure
	Latency time.Duration
	// Retransmitted counts the packets that were sent again before this answer came. It is 0 for the first answer on a connection.
	// That request may have waited for the end of an outage, and a link that has recovered must not look as if it lost packets.
	Retransmitted uint64
}

const (
	// smallRead fits the smallest MTU of any path.
	smallRead = 8
	// restartPause is the wait after a probe has given up, as it does if the device cannot run it.
	restartPause = 5 * time.Second
)

var errEnded = errno.New(unix.ECONNRESET, "the peer's server has ended")

// Watch keeps an endless probe running until ctx ends. After a failure it connects again, through the same loop as a
// krping client with retry. report is told of each answer and each failure. It must be quick, and safe for concurrent use.
//
// While the driver is stuck, Watch reports one failure and makes no further attempt, so it never piles up threads.
func (p *Prober) Watch(ctx context.Context, spec Spec, report func(Sample)) {
	for err := awaitStart(ctx, spec); err == nil; err = timeout.Sleep(ctx, timeout.Jitter(restartPause)) {
		w := &watch{prober: p, spec: spec, report: report}
		if err := cmp.Or(w.run(ctx), errEnded); ctx.Err() == nil {
			report(Sample{Failure: FailureOf(err)})
		}
	}
}

// A watch is one krping test with retry. Its counts belong to the goroutine of that test.
type watch struct {
	prober *Prober
	spec   Spec
	report func(Sample)
	test   *krping.Test
	user   *user

	// counted is how many retransmissions the earlier samples account for.
	counted    uint64
	isAnswered bool
}

func (w *watch) run(ctx context.Context) (err error) {
	config := w.prober.config(w.spec)
	config.Retry, config.RetriesEarly = true, true
	if w.test, err = krping.New(config); err != nil {
		return err
	}
	return w.prober.runGuarded(ctx, w.test, w.spec.opener(), func(env *krping.Env, u *user) {
		abandon := u.onStuck
		u.onStuck = func(err error) {
			w.report(Sample{Failure: FailureOf(err)})
			context.AfterFunc(ctx, func() { abandon(err) })
		}
		w.user, env.Timed = u, w.answered
		env.AttemptFailed = func(err error) { w.failed(ctx, err) }
	})
}

// newRetransmissions returns how many there have been since the last call.
func (w *watch) newRetransmissions() (count uint64) {
	if packets := w.test.Status().Transport; packets != nil {
		count, w.counted = packets.Retransmitted-w.counted, packets.Retransmitted
	}
	return count
}

func (w *watch) answered(took time.Duration) {
	sample := Sample{Latency: took, Retransmitted: w.newRetransmissions()}
	if !w.isAnswered {
		sample.Retransmitted = 0
	}
	w.isAnswered = true
	w.report(sample)
}

// failed tries a small Read if a connection was made and carried nothing, to tell an MTU black hole from a dead path.
func (w *watch) failed(ctx context.Context, err error) {
	failure := FailureOf(err)
	if w.user.hasConnected.Swap(false) && !w.isAnswered && failure.Cause == finding.Unreachable {
		small := Spec{Path: w.spec.Path, Traffic: Traffic{Kind: krping.ReadLatency, Size: smallRead, Count: 1, Timeout: w.spec.Timeout}}
		if w.prober.Run(ctx, small).Passed() {
			text := fmt.Sprintf("a Read of %d bytes is answered, and one of %d is not", smallRead, w.spec.Size)
			failure = &Failure{Cause: finding.MTUBlackHole, Text: text}
		}
	}
	w.isAnswered = false
	if ctx.Err() == nil {
		w.report(Sample{Failure: failure})
	}
}

package probe

import (
	"context"
	"time"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/krping"
)

// Run runs a probe to its end. Ending ctx stops the probe.
func (p *Prober) Run(ctx context.Context, spec Spec) Result { return p.Start(ctx, spec).Wait() }

// A Running is a probe that has been started.
type Running struct {
	spec            Spec
	test            *krping.Test
	connected, done chan struct{}
	// result is set before done is closed.
	result Result
}

// Start is Run for a caller that runs several probes at once. The caller must call [Running.Wait].
func (p *Prober) Start(ctx context.Context, spec Spec) *Running {
	r := &Running{spec: spec, connected: make(chan struct{}), done: make(chan struct{})}
	test, err := krping.New(p.config(spec))
	if err != nil {
		r.result.Failure = FailureOf(err)
		close(r.done)
		return r
	}
	r.test = test
	go func() {
		defer close(r.done)
		err := awaitStart(ctx, spec)
		start := time.Now()
		if err == nil {
			err = p.runGuarded(ctx, test, spec.opener(), func(env *krping.Env, _ *user) { env.Ready = func() { close(r.connected) } })
		}
		r.result = r.Progress()
		r.result.Failure, r.result.Took = FailureOf(err), time.Since(start)
		if latency, isTimed := test.Latency(); isTimed {
			r.result.Latency = latency.P50
		}
	}()
	return r
}

func awaitStart(ctx context.Context, spec Spec) error {
	if wait := time.Until(spec.StartAt); wait > 0 {
		return timeout.Sleep(ctx, wait)
	}
	return nil
}

// Connected is closed once the probe has connected. It is never closed if the probe fails before that.
func (r *Running) Connected() <-chan struct{} { return r.connected }

// Done is closed once the probe has ended.
func (r *Running) Done() <-chan struct{} { return r.done }

// Wait returns the result of the probe.
func (r *Running) Wait() Result {
	<-r.done
	return r.result
}

// Progress returns the counts so far, without the Failure and the times.
func (r *Running) Progress() (result Result) {
	if r.test == nil {
		return result
	}
	s := r.test.Status()
	result.IsConnected, result.Iterations = s.Connected, s.Iterations
	result.Bytes, result.CPUs = s.PayloadBytes, s.Place.CPUs
	if s.Elapsed > 0 && s.Kind == krping.Bandwidth {
		result.Gbps = 8 * float64(s.PayloadBytes) / float64(s.Elapsed.Nanoseconds())
	}
	if c := s.Transport; c != nil {
		gaps := c.NAKsSent.Sequence + c.NAKsReceived.Sequence
		result.Packets = &Packets{Sent: c.Sent, Received: c.Received, Gaps: gaps, Timeouts: c.Timeouts, ChecksumErrors: c.ICRCErrors}
	}
	result.UsedSourcePort = r.spec.SourcePort != 0 && s.Path.SourcePort == r.spec.SourcePort
	result.UsedTOS = r.spec.Class.Kind == host.TOS && s.Path.HasTOS && s.Path.TOS>>ecnBits == r.spec.Class.Value>>ecnBits
	return result
}

// ecnBits is how many low bits of the type of service are for congestion marks. A transport may set them itself.
const ecnBits = 2

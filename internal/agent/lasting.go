package agent

// This file has the probes that last from one call to another. A stream loads a path. A watch pings gently, and
// notes when it has had no answer.

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// maxLasting is room for 32 ports, each with the most flows that a load gives it.
const maxLasting = 2048

// lasting is a set of probes, each with a goroutine of its own.
type lasting[P interface {
	run(context.Context, *probe.Prober, probe.Spec)
}] struct {
	mu      sync.Mutex
	probes  []P
	stop    context.CancelFunc
	running sync.WaitGroup
}

// set returns once the earlier probes have ended.
func (l *lasting[P]) set(prober *probe.Prober, specs []probe.Spec, newProbe func() P) error {
	if len(specs) > maxLasting {
		return errno.Errorf(unix.E2BIG, "a host may run %d lasting probes", maxLasting)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stop != nil {
		l.stop()
		l.running.Wait()
	}
	life, stop := context.WithCancel(context.Background())
	l.probes, l.stop = nil, stop
	for _, spec := range specs {
		p := newProbe()
		l.probes = append(l.probes, p)
		l.running.Go(func() { p.run(life, prober, spec) })
	}
	return nil
}

func (l *lasting[P]) close() { _ = l.set(nil, nil, nil) } // An empty set is never too large.

func (l *lasting[P]) list() []P {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.probes
}

func (a *Agent) setStreams(_ context.Context, specs []probe.Spec) (rpc.None, error) {
	return rpc.None{}, a.streams.set(a.prober, specs, func() *stream { return new(stream) })
}

func (a *Agent) setWatches(_ context.Context, specs []probe.Spec) (rpc.None, error) {
	return rpc.None{}, a.watches.set(a.prober, specs, func() *watch { return &watch{answered: time.Now()} })
}

// A StreamReading is a stream so far.
type StreamReading struct {
	// Bytes is the payload that the receiver has acknowledged.
	Bytes uint64 `json:",omitempty"`
	// Failure is the latest failure, or nil. The stream connects again after each failure.
	Failure *probe.Failure `json:",omitempty"`
	// Breaks counts the connections that have failed after they had carried data.
	Breaks int `json:",omitempty"`
}

type stream struct {
	mu sync.Mutex
	// ended is the sum of the earlier connections, and current is nil between two connections.
	ended   StreamReading
	current *probe.Running
}

func (s *stream) run(ctx context.Context, prober *probe.Prober, spec probe.Spec) {
	const reconnectPause = 200 * time.Millisecond
	for err := ctx.Err(); err == nil; err = timeout.Sleep(ctx, timeout.Jitter(reconnectPause)) {
		running := prober.Start(ctx, spec)
		s.mu.Lock()
		s.current = running
		s.mu.Unlock()
		result := running.Wait()
		s.mu.Lock()
		s.current, s.ended.Failure = nil, result.Failure
		s.ended.Bytes += result.Bytes
		if result.Bytes > 0 {
			s.ended.Breaks++
		}
		s.mu.Unlock()
	}
}

func (s *stream) read() StreamReading {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.ended
	if s.current != nil {
		r.Bytes += s.current.Progress().Bytes
	}
	return r
}

// ShortestSilence is the shortest time without an answer that a watch reports.
const ShortestSilence = 500 * time.Millisecond

// A WatchReading is what a watch has seen since its last reading.
type WatchReading struct {
	// Answers counts the answers, and Latency is the median of their times.
	Answers int           `json:",omitempty"`
	Latency time.Duration `json:",omitempty"`
	// Silences has the silences that have ended, and then the current silence, if any.
	Silences []Silence `json:",omitempty"`
	// Failure is the latest failure, unless an earlier one was corruption.
	Failure *probe.Failure `json:",omitempty"`
}

// A Silence is a time without an answer. Began and Ended say how long ago that was. Ended is 0 while the silence lasts.
type Silence struct {
	Began, Ended time.Duration `json:",omitempty"`
}

type watch struct {
	mu sync.Mutex
	// answered is when the latest answer came, or else when the watch began.
	answered  time.Time
	latencies []time.Duration
	silences  [][2]time.Time
	failure   *probe.Failure
}

func (w *watch) run(ctx context.Context, prober *probe.Prober, spec probe.Spec) {
	const mostKept = 256 // This is far more than comes between two readings.
	prober.Watch(ctx, spec, func(s probe.Sample) {
		w.mu.Lock()
		defer w.mu.Unlock()
		if s.Failure != nil {
			if w.failure == nil || w.failure.Cause != finding.Corruption {
				w.failure = s.Failure
			}
			return
		}
		now := time.Now()
		if now.Sub(w.answered) >= ShortestSilence && len(w.silences) < mostKept {
			w.silences = append(w.silences, [2]time.Time{w.answered, now})
		}
		w.answered = now
		if len(w.latencies) < mostKept {
			w.latencies = append(w.latencies, s.Latency)
		}
	})
}

func (w *watch) read() WatchReading {
	w.mu.Lock()
	defer w.mu.Unlock()
	r, now := WatchReading{Answers: len(w.latencies), Failure: w.failure}, time.Now()
	if r.Answers > 0 {
		slices.Sort(w.latencies)
		r.Latency = w.latencies[r.Answers/2]
	}
	for _, s := range w.silences {
		r.Silences = append(r.Silences, Silence{Began: now.Sub(s[0]), Ended: max(now.Sub(s[1]), 1)})
	}
	if silent := now.Sub(w.answered); silent >= ShortestSilence {
		r.Silences = append(r.Silences, Silence{Began: silent})
	}
	w.latencies, w.silences, w.failure = w.latencies[:0], nil, nil
	return r
}

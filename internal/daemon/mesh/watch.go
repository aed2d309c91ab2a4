package mesh

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

const (
	answerLimit = 3 * time.Second
	// reportingDelay is how long a probe may take to report its own failure, before it counts as stuck.
	reportingDelay = time.Second
	// firstAttemptAfter is the mean wait before a probe first connects. It is varied, so that nodes that start together spread out.
	firstAttemptAfter = 500 * time.Millisecond
	// A Read of these sizes has a packet of the full size. The packets of iWARP are as large as those of the interface.
	readSize, readSizeOnIWARP = 4096, 9216
	// recentAnswers is how many answers the median round trip is taken from.
	recentAnswers = 31
)

func readSizeOn(transport verbs.Transport) int {
	if transport == verbs.IWARP {
		return readSizeOnIWARP
	}
	return readSize
}

// A watch follows one peer through one port, by one validated Read after another. On a NIC the peer's CPU takes no part
// in a Read, so the peer's load is not in the latency.
type watch struct {
	labels
	mesh    *Mesh
	latency prometheus.Histogram
	// stop ends its probe. It belongs to the goroutine that refreshes.
	stop context.CancelFunc

	mu sync.Mutex
	watchState
}

type watchState struct {
	target target
	// answeredAt is zero if the probe has failed since its last answer. failure is nil until it has failed, and after an answer.
	answeredAt time.Time
	failure    *probe.Failure
	failures   map[finding.Cause]uint64
	// lastLatency and gbps are 0 until they are measured.
	lastLatency time.Duration
	gbps        float64
	// retransmits counts only the retransmissions that an answer has followed.
	retransmits uint64
	// newFlows counts the short connections on new flows, and deadFlows those that have failed.
	newFlows, deadFlows uint64
	// recent has the latest round trips, and answers counts the answers since the probe was last down.
	recent  [recentAnswers]time.Duration
	answers uint64
}

// medianLatency is exact, where the buckets of the histogram are too coarse to compare links. It is 0 until the second answer,
// because the first may have waited for the end of an outage. For the same reason it is the lower of the two middle values.
func (s watchState) medianLatency() time.Duration {
	if s.answers < 2 {
		return 0
	}
	recent := s.recent[:min(s.answers, recentAnswers)]
	slices.Sort(recent)
	return recent[(len(recent)-1)/2]
}

func (s watchState) isUp() bool { return !s.answeredAt.IsZero() }

// cause is empty unless the probe has failed, and is still down.
func (s watchState) cause() string {
	if s.failure == nil {
		return ""
	}
	return string(s.failure.Cause)
}

func newWatch(m *Mesh, l labels) *watch {
	return &watch{labels: l, mesh: m, latency: newLatency(l), stop: func() {},
		watchState: watchState{failures: make(map[finding.Cause]uint64)}}
}

func (w *watch) interval() time.Duration {
	if w.isLong {
		return longReadEvery * w.mesh.options.Interval
	}
	return w.mesh.options.Interval
}

// snapshot shows a probe as down if its last answer is old, because a driver that hangs keeps a probe from reporting its failure.
func (w *watch) snapshot() watchState {
	w.mu.Lock()
	defer w.mu.Unlock()
	s := w.watchState
	s.failures = maps.Clone(s.failures)
	if age := time.Since(s.answeredAt); s.isUp() && age > w.interval()+answerLimit+reportingDelay {
		s.setDown(&probe.Failure{Cause: finding.Unexplained, Text: fmt.Sprintf("the probe has reported nothing for %v", age.Round(time.Second))})
	}
	return s
}

func (s *watchState) setDown(failure *probe.Failure) {
	s.answeredAt, s.failure, s.lastLatency, s.gbps, s.answers = time.Time{}, failure, 0, 0, 0
}

// aim starts the probe, or starts it anew if its link has changed. An answer from the old target no longer counts.
func (w *watch) aim(ctx context.Context, t target) {
	isSameLink := t.link == w.target.link
	if !isSameLink {
		w.stop()
	}
	w.mu.Lock()
	w.target = t
	if !isSameLink {
		w.setDown(nil)
	}
	w.mu.Unlock()
	if isSameLink {
		return
	}
	ctx, w.stop = context.WithCancel(ctx)
	if t.problem != "" {
		w.record(ctx, probe.Sample{Failure: &probe.Failure{Cause: finding.NoAddress, Text: t.problem}})
		return
	}
	traffic := probe.Traffic{Kind: krping.ReadLatency, Size: readSizeOn(t.transport), Validate: true, Depth: 2, Interval: w.interval()}
	if w.isLong {
		traffic.Size, traffic.Validate = longReadSize, false
	}
	spec := w.mesh.spec(t, traffic)
	spec.StartAt = time.Now().Add(timeout.Jitter(firstAttemptAfter))
	w.mesh.workers.Go(func() { w.run(ctx, spec) })
}

// run probes until ctx ends. It replaces a connection by LID before the server would end that connection.
func (w *watch) run(ctx context.Context, spec probe.Spec) {
	for ctx.Err() == nil {
		life, end := ctx, context.CancelFunc(func() {})
		if spec.ByLID != nil {
			life, end = context.WithTimeout(ctx, timeout.Jitter(lidRenewal))
		}
		w.mesh.prober.Watch(life, spec, func(s probe.Sample) { w.record(life, s) })
		end()
	}
}

func (m *Mesh) spec(t target, traffic probe.Traffic) probe.Spec {
	traffic.Timeout = answerLimit
	return probe.Spec{Path: t.path(m.options.Port), Traffic: traffic}
}

// record logs only a change, because a dead peer fails every few seconds. It ignores a probe whose ctx has ended.
func (w *watch) record(ctx context.Context, s probe.Sample) {
	w.mu.Lock()
	earlier := w.failure
	switch {
	case ctx.Err() != nil:
		w.mu.Unlock()
		return
	case s.Failure == nil:
		w.latency.Observe(s.Latency.Seconds())
		w.answeredAt, w.failure, w.lastLatency = time.Now(), nil, s.Latency
		w.recent[w.answers%recentAnswers] = s.Latency
		w.answers++
		w.retransmits += s.Retransmitted
	default:
		w.setDown(s.Failure)
		w.failures[s.Failure.Cause]++
	}
	w.mu.Unlock()
	if w.isLong { // The ordinary probe of the same link reports any fault.
		return
	}
	if s.Failure == nil && earlier != nil {
		w.mesh.say(zerolog.InfoLevel, "%s answers on %s", w.peer, w.port())
	} else if s.Failure != nil && (earlier == nil || earlier.Cause != s.Failure.Cause) {
		w.mesh.say(zerolog.WarnLevel, "%s is down on %s, %s: %v", w.peer, w.port(), s.Failure.Cause, s.Failure)
	}
}

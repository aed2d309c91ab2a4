package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/krpingd/krpingd/internal/session"
)

// names has the series of named sessions. They go on from one session of a name to the next.
type names struct {
	most    int
	byLabel map[string]*name
	// leftOut counts the sessions whose name found no room.
	leftOut uint64
}

type name struct {
	live int
	// newest is the ID of its last session.
	newest uint64

	latency                             prometheus.Histogram
	iterations, failures, retransmitted uint64
	// hasTransport says that a device has counted packets for it.
	hasTransport bool
}

func newNames(most int) names { return names{most: most, byLabel: make(map[string]*name)} }

func newName(label string) *name {
	return &name{latency: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "krpingd_session_latency_seconds", Help: "The time of one whole iteration, there and back.",
		ConstLabels: prometheus.Labels{"name": label},
		Buckets:     []float64{2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5},
	})}
}

// join returns nil for a session that has no name, or no room for it.
func (n *names) join(s *session.Session) *name {
	label := s.Name()
	if label == "" {
		return nil
	}
	if n.byLabel[label] == nil {
		if len(n.byLabel) == n.most && !n.dropOldest() {
			n.leftOut++
			return nil
		}
		n.byLabel[label] = newName(label)
	}
	entry := n.byLabel[label]
	entry.live++
	entry.newest = max(entry.newest, s.ID())
	s.OnIteration(func(took time.Duration) { entry.latency.Observe(took.Seconds()) })
	return entry
}

// dropOldest reports whether there was a name that no live session has.
func (n *names) dropOldest() bool {
	oldest := ""
	for label, entry := range n.byLabel {
		if entry.live == 0 && (oldest == "" || entry.newest < n.byLabel[oldest].newest) {
			oldest = label
		}
	}
	delete(n.byLabel, oldest)
	return oldest != ""
}

func (n *name) count(before, now *session.Progress) {
	n.iterations += growth(before.Iterations, now.Iterations)
	n.failures += growth(failuresIn(before), failuresIn(now))
	n.hasTransport = n.hasTransport || now.Transport != nil
	n.retransmitted += growth(transportOf(before).Retransmitted, transportOf(now).Retransmitted)
}

func failuresIn(p *session.Progress) uint64 {
	counted := p.Failures
	if p.Clients != nil {
		counted = p.Clients.Failed
	}
	if p.State == session.Failed {
		counted = max(counted, 1)
	}
	return uint64(counted)
}

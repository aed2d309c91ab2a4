package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/krpingd/krpingd/internal/base/stats"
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
	// isStanding says that the start file has it. hasFailed is for its last session.
	isStanding, hasFailed bool
}

func newNames(most int) names { return names{most: most, byLabel: make(map[string]*name)} }

func newName(label string) *name {
	return &name{latency: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "krpingd_session_latency_seconds", Help: "The time of one whole iteration, there and back.",
		ConstLabels: prometheus.Labels{"name": label},
		Buckets:     stats.LatencyBuckets(),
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
		if entry.live == 0 && !entry.isStanding && (oldest == "" || entry.newest < n.byLabel[oldest].newest) {
			oldest = label
		}
	}
	delete(n.byLabel, oldest)
	return oldest != ""
}

func (n *name) count(before, now *session.Progress) {
	n.iterations += growth(before.Iterations, now.Iterations)
	n.failures += growth(failuresIn(before), failuresIn(now))
	n.hasFailed = now.State == session.Failed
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

package metrics

import (
	"maps"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
)

// names has the series of named sessions. They go on from one session of a name to the next.
type names struct {
	most    int
	byLabel map[label]*name
	// leftOut counts the sessions whose name found no room.
	leftOut uint64
}

// A label tells one user's name from another's. The uid is empty for root and for the daemon's user.
type label struct{ name, uid string }

func labelOf(s *session.Session) label {
	if s.IsGuest() {
		return label{name: s.Name(), uid: strconv.Itoa(int(s.User()))}
	}
	return label{name: s.Name()}
}

// ownerLabels leaves an empty uid out of a series.
func ownerLabels(uid string) prometheus.Labels {
	if uid == "" {
		return nil
	}
	return prometheus.Labels{"uid": uid}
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

func newNames(most int) names { return names{most: most, byLabel: make(map[label]*name)} }

func newName(l label) *name {
	labels := prometheus.Labels{"name": l.name}
	maps.Copy(labels, ownerLabels(l.uid))
	return &name{latency: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "krpingd_session_latency_seconds", Help: "The time of one whole iteration, there and back.",
		ConstLabels: labels,
		Buckets:     stats.LatencyBuckets(),
	})}
}

// join returns nil for a session that has no name, or no room for it.
func (n *names) join(s *session.Session) *name {
	label := labelOf(s)
	if label.name == "" {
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
	var oldest label
	for label, entry := range n.byLabel {
		if entry.live == 0 && !entry.isStanding && (oldest.name == "" || entry.newest < n.byLabel[oldest].newest) {
			oldest = label
		}
	}
	delete(n.byLabel, oldest)
	return oldest.name != ""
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

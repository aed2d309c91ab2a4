package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/krpingd/krpingd/internal/session"
)

// names has the series of named sessions. They go on from one session of a name to the next.
type names struct {
	most   int
	byName map[string]*name
	// members are the live sessions that have series.
	members map[*session.Session]*name

	latency                             *prometheus.HistogramVec
	iterations, failures, retransmitted *prometheus.CounterVec
	up                                  *prometheus.GaugeVec
	leftOut                             *prometheus.CounterVec
}

type name struct {
	live int
	// newest is the ID of its last session.
	newest uint64
}

func newNames(most int) names {
	n := names{
		most: most, byName: make(map[string]*name), members: make(map[*session.Session]*name),
		latency: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "krpingd_session_latency_seconds", Help: "The time of one whole iteration, there and back.",
			Buckets: []float64{2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5},
		}, []string{"name"}),
		iterations:    counter("session_iterations_total", "Completed iterations.", "name"),
		failures:      counter("session_failures_total", "Failed sessions, failed attempts of a client with retry, and failed clients of a standing server.", "name"),
		retransmitted: counter("session_retransmitted_total", "RoCE packets that were sent again.", "name"),
		up:            gauge("session_up", "1 if every live session of the name is listening or running. Absent if none is live.", "name"),
		leftOut:       counter("sessions_without_series_total", "Named sessions for which --max-metric-names left no room."),
	}
	n.leftOut.WithLabelValues()
	return n
}

func (n *names) collectors() []prometheus.Collector {
	return []prometheus.Collector{n.latency, n.iterations, n.failures, n.retransmitted, n.up, n.leftOut}
}

func (n *names) join(s *session.Session) {
	label := s.Name()
	if label == "" {
		return
	}
	if n.byName[label] == nil {
		if len(n.byName) == n.most && !n.dropOldest() {
			n.leftOut.WithLabelValues().Inc()
			return
		}
		n.byName[label] = new(name)
	}
	entry, histogram := n.byName[label], n.latency.WithLabelValues(label)
	n.members[s], entry.live, entry.newest = entry, entry.live+1, max(entry.newest, s.ID())
	s.OnIteration(func(took time.Duration) { histogram.Observe(took.Seconds()) })
}

// dropOldest reports whether there was a name that no live session has.
func (n *names) dropOldest() bool {
	oldest := ""
	for label, entry := range n.byName {
		if entry.live == 0 && (oldest == "" || entry.newest < n.byName[oldest].newest) {
			oldest = label
		}
	}
	delete(n.byName, oldest)
	for _, vector := range []*prometheus.MetricVec{n.latency.MetricVec, n.iterations.MetricVec, n.failures.MetricVec, n.retransmitted.MetricVec} {
		vector.DeleteLabelValues(oldest)
	}
	return oldest != ""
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

func (n *names) count(s *session.Session, before, now *session.Progress) {
	if n.members[s] == nil {
		return
	}
	label := s.Name()
	grow(n.iterations.WithLabelValues(label), before.Iterations, now.Iterations)
	grow(n.failures.WithLabelValues(label), failuresIn(before), failuresIn(now))
	grow(n.retransmitted.WithLabelValues(label), transportOf(before).Retransmitted, transportOf(now).Retransmitted)
}

// setUp leaves out sessions that have ended, or a run by hand would hide a probe of the same name.
func (n *names) setUp(progress map[*session.Session]*session.Progress) {
	up := map[string]float64{}
	for s := range n.members {
		switch _, seen := up[s.Name()]; {
		case progress[s].State == session.Connecting:
			up[s.Name()] = 0
		case !seen && !progress[s].State.IsFinal():
			up[s.Name()] = 1
		}
	}
	n.up.Reset()
	for label, value := range up {
		n.up.WithLabelValues(label).Set(value)
	}
}

func (n *names) leave(s *session.Session) {
	if entry := n.members[s]; entry != nil {
		entry.live--
		delete(n.members, s)
	}
}

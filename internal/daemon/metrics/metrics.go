// Package metrics turns sessions into Prometheus series. No label takes a value from a peer, and only
// the session's name one from a command.
package metrics

import (
	"bytes"
	"cmp"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/verbs"
)

// Config is what the metrics tell of besides sessions.
type Config struct {
	Version string
	// Devices are those whose ports count their drops.
	Devices []verbs.Device
	// MaxNames is how many names have series of their own.
	MaxNames int
}

// Metrics is a [session.Observer]. Sessions keep their own figures, which a scrape adds to the
// totals as far as they have grown, so that a test pays for nothing but its histogram.
type Metrics struct {
	config   Config
	families families
	registry *prometheus.Registry

	// visiting makes scrapes read the sessions in turn, or one could count older figures after newer.
	visiting sync.Mutex

	// Every start and verdict needs mu, so it is never held over a call to a session or a device, or a send.
	mu     sync.Mutex
	live   map[*session.Session]tracked
	totals map[series]uint64
	names  names
}

// tracked is what is kept of a live session.
type tracked struct {
	// counted is what the totals have of it. It is replaced, and never changed.
	counted *session.Progress
	// name is nil if the session has no series of its own.
	name *name
}

// New returns metrics with no sessions.
func New(config Config) *Metrics {
	m := &Metrics{
		config: config, families: newFamilies(), registry: prometheus.NewRegistry(),
		live: make(map[*session.Session]tracked), totals: make(map[series]uint64), names: newNames(config.MaxNames),
	}
	m.registry.MustRegister(collector{m})
	return m
}

// Add takes in more series.
func (m *Metrics) Add(c prometheus.Collector) { m.registry.MustRegister(c) }

// SetStanding tells the names of the sessions that the start file has started.
func (m *Metrics) SetStanding(labels []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for label, name := range m.names.byLabel {
		name.isStanding = label.uid == "" && slices.Contains(labels, label.name)
	}
}

// Started implements [session.Observer].
func (m *Metrics) Started(s *session.Session) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.live[s] = tracked{counted: new(session.Progress), name: m.names.join(s)}
}

// Finished implements [session.Observer].
func (m *Metrics) Finished(s *session.Session) {
	final := new(s.Progress())
	m.mu.Lock()
	defer m.mu.Unlock()
	m.count(s, final)
	// An alert on the growth of a series misses the event that makes it.
	for _, outcome := range []session.State{session.Passed, session.Stopped, session.Failed} {
		m.totals[m.families.ended.with(s.Tool(), deviceOf(final), string(outcome))] += 0
	}
	m.totals[m.families.ended.with(s.Tool(), deviceOf(final), string(final.State))]++
	if name := m.live[s].name; name != nil {
		name.live--
	}
	delete(m.live, s)
}

func deviceOf(p *session.Progress) string { return cmp.Or(p.Device, "none") }

func growth(from, to uint64) uint64 { return to - min(from, to) }

// count adds what a session has done since the last call. The caller holds mu.
func (m *Metrics) count(s *session.Session, now *session.Progress) {
	t, isLive := m.live[s]
	if !isLive { // it finished while a scrape was reading it, and its final figures are in
		return
	}
	before := t.counted
	m.live[s] = tracked{counted: now, name: t.name}
	if t.name != nil {
		t.name.count(before, now)
	}
	if now.Clients != nil || now.Device == "" { // a standing server's figures are those of its clients' sessions
		return
	}
	was, is := &before.Counters, &now.Counters
	for op, grown := range map[string]uint64{
		"send": growth(was.SendBytes, is.SendBytes), "recv": growth(was.RecvBytes, is.RecvBytes),
		"write": growth(was.WriteBytes, is.WriteBytes), "read": growth(was.ReadBytes, is.ReadBytes),
	} {
		m.totals[m.families.bytes.with(s.Tool(), now.Device, op)] += grown
	}
	if now.Transport != nil {
		earlier := stats.EachPacketCounter(transportOf(before))
		for i, c := range stats.EachPacketCounter(now.Transport) {
			m.totals[m.families.transport.with(now.Device, c.Name)] += growth(*earlier[i].Value, *c.Value)
		}
	}
}

func transportOf(p *session.Progress) *verbs.PacketCounters {
	return cmp.Or(p.Transport, new(verbs.PacketCounters))
}

// Text is the content of the metrics file. It has none of the process's own series, which would
// clash with those of node_exporter if that took the file up.
func (m *Metrics) Text() []byte {
	var text bytes.Buffer
	families, _ := m.registry.Gather() // which returns all that it can
	for _, family := range families {
		_, _ = expfmt.MetricFamilyToText(&text, family)
	}
	return text.Bytes()
}

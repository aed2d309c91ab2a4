// Package metrics turns sessions into Prometheus series. No label takes a value from a peer, and only
// the session's name one from a command.
package metrics

import (
	"bytes"
	"cmp"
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
// series as far as they have grown, so that a test pays for nothing but its histogram.
type Metrics struct {
	config   Config
	registry *prometheus.Registry

	mu sync.Mutex
	// counted has the figures that each live session has added so far.
	counted map[*session.Session]*session.Progress
	names   names

	ended, bytes, transport *prometheus.CounterVec
	live                    *prometheus.GaugeVec
	drops                   *prometheus.Desc
}

func counter(name, help string, labels ...string) *prometheus.CounterVec {
	return prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: "krpingd", Name: name, Help: help}, labels)
}

func gauge(name, help string, labels ...string) *prometheus.GaugeVec {
	return prometheus.NewGaugeVec(prometheus.GaugeOpts{Namespace: "krpingd", Name: name, Help: help}, labels)
}

// New returns metrics with no sessions.
func New(config Config) *Metrics {
	m := &Metrics{
		config: config, registry: prometheus.NewRegistry(), counted: make(map[*session.Session]*session.Progress), names: newNames(config.MaxNames),
		ended:     counter("sessions_total", "Sessions that have ended.", "tool", "device", "outcome"),
		live:      gauge("sessions_live", "Sessions that have not ended.", "tool", "device", "state"),
		bytes:     counter("bytes_total", "Bytes of completed work, on the end that posted it.", "tool", "device", "op"),
		transport: counter("transport_total", "The counters of the RoCE transport, as in a result.", "device", "counter"),
		drops:     prometheus.NewDesc("krpingd_port_drops_total", "Packets that no connection took.", []string{"device", "reason"}, nil),
	}
	build := gauge("build_info", "Always 1.", "version")
	build.WithLabelValues(config.Version).Set(1)
	m.registry.MustRegister(build, collector{m})
	return m
}

// Started implements [session.Observer].
func (m *Metrics) Started(s *session.Session) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counted[s] = new(session.Progress)
	m.names.join(s)
}

// Finished implements [session.Observer].
func (m *Metrics) Finished(s *session.Session) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.count(s)
	// An alert on the growth of a series misses the event that makes it.
	for _, outcome := range []session.State{session.Passed, session.Stopped, session.Failed} {
		if ended := m.ended.WithLabelValues(s.Tool(), deviceOf(p), string(outcome)); outcome == p.State {
			ended.Inc()
		}
	}
	m.names.leave(s)
	delete(m.counted, s)
}

func deviceOf(p *session.Progress) string { return cmp.Or(p.Device, "none") }

func grow(c prometheus.Counter, from, to uint64) { c.Add(float64(to - min(from, to))) }

// count adds what a session has done since the last call, and returns its figures.
func (m *Metrics) count(s *session.Session) *session.Progress {
	before, now := m.counted[s], new(s.Progress())
	m.counted[s] = now
	m.names.count(s, before, now)
	if now.Clients != nil || now.Device == "" { // a standing server's figures are those of its clients' sessions
		return now
	}
	was, is := &before.Counters, &now.Counters
	for op, bytes := range map[string][2]uint64{
		"send": {was.SendBytes, is.SendBytes}, "recv": {was.RecvBytes, is.RecvBytes},
		"write": {was.WriteBytes, is.WriteBytes}, "read": {was.ReadBytes, is.ReadBytes},
	} {
		grow(m.bytes.WithLabelValues(s.Tool(), now.Device, op), bytes[0], bytes[1])
	}
	if now.Transport != nil {
		earlier := stats.EachPacketCounter(transportOf(before))
		for i, c := range stats.EachPacketCounter(now.Transport) {
			grow(m.transport.WithLabelValues(now.Device, c.Name), *earlier[i].Value, *c.Value)
		}
	}
	return now
}

func transportOf(p *session.Progress) *verbs.PacketCounters {
	return cmp.Or(p.Transport, new(verbs.PacketCounters))
}

type collector struct{ *Metrics }

// Describe leaves the collector unchecked, which promtool makes up for in the tests.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (m collector) Collect(out chan<- prometheus.Metric) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.live.Reset()
	for s := range m.counted {
		if p := m.count(s); !p.State.IsFinal() {
			m.live.WithLabelValues(s.Tool(), deviceOf(p), string(p.State)).Inc()
		}
	}
	m.names.setUp(m.counted)
	for _, c := range append(m.names.collectors(), m.ended, m.live, m.bytes, m.transport) {
		c.Collect(out)
	}
	for _, device := range m.config.Devices {
		ports, _ := device.Ports() // a software device has no way to fail
		for _, port := range ports {
			if port.Drops == nil {
				continue
			}
			for _, c := range stats.EachDrop(port.Drops) {
				out <- prometheus.MustNewConstMetric(m.drops, prometheus.CounterValue, float64(*c.Value), device.Info().Name, c.Name)
			}
		}
	}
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

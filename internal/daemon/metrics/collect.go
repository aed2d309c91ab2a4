package metrics

import (
	"maps"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
)

// A collector does a scrape. The registry turns a panic of it into that scrape's error.
type collector struct{ *Metrics }

// Describe leaves the collector unchecked, which promtool makes up for in the tests.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (m collector) Collect(out chan<- prometheus.Metric) {
	m.countLive()
	now := m.snapshot()
	values := now.totals
	values[m.families.build.with(m.config.Version)] = 1
	values[m.families.leftOut.with()] = now.leftOut
	m.addGauges(values, now.live)
	m.addDrops(values)
	for label, name := range now.names {
		values[m.families.iterations.of(label)] = name.iterations
		values[m.families.failures.of(label)] = name.failures
		if name.hasTransport {
			values[m.families.retransmitted.of(label)] = name.retransmitted
		}
		if name.isStanding && name.hasFailed && name.live == 0 { // or no alert would fire
			values[m.families.up.of(label)] = 0
		}
		out <- name.latency
	}
	for s, value := range values {
		out <- s.metric(value)
	}
}

// countLive brings the totals up to date with the live sessions.
func (m *Metrics) countLive() {
	m.visiting.Lock()
	defer m.visiting.Unlock()
	m.mu.Lock()
	live := maps.Clone(m.live)
	m.mu.Unlock()
	for s := range live {
		m.countOne(s, new(s.Progress()))
	}
}

func (m *Metrics) countOne(s *session.Session, now *session.Progress) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.count(s, now)
}

// A snapshot is a copy from one moment, so no session is both live and ended in it.
type snapshot struct {
	live    map[*session.Session]tracked
	totals  map[series]uint64
	names   map[label]name
	leftOut uint64
}

func (m *Metrics) snapshot() snapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	names := make(map[label]name, len(m.names.byLabel))
	for label, name := range m.names.byLabel {
		names[label] = *name
	}
	return snapshot{live: maps.Clone(m.live), totals: maps.Clone(m.totals), names: names, leftOut: m.names.leftOut}
}

func (m *Metrics) addGauges(values map[series]uint64, live map[*session.Session]tracked) {
	for s, t := range live {
		// One with no state started during the scrape. One that has ended must not count as up, or a
		// run by hand would hide a probe of the same name.
		state := t.counted.State
		if state == "" || state.IsFinal() {
			continue
		}
		values[m.families.live.with(s.Tool(), deviceOf(t.counted), string(state))]++
		if t.name == nil {
			continue
		}
		if device := t.counted.Device; device != "" {
			values[m.families.device.of(labelOf(s), device)] = 1
		}
		up := m.families.up.of(labelOf(s))
		if _, seen := values[up]; state == session.Connecting {
			values[up] = 0
		} else if !seen {
			values[up] = 1
		}
	}
}

func (m *Metrics) addDrops(values map[series]uint64) {
	for _, device := range m.config.Devices {
		ports, _ := device.Ports() // a software device has no way to fail
		for _, port := range ports {
			if port.Drops == nil {
				continue
			}
			for _, c := range stats.EachDrop(port.Drops) {
				values[m.families.drops.with(device.Info().Name, c.Name)] += *c.Value
			}
		}
	}
}

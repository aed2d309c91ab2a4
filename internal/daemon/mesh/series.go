package mesh

import (
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/session"
)

const prefix = "krpingd_mesh_"

func newLatency(l labels) prometheus.Histogram {
	return prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: prefix + "latency_seconds", Help: "The round trip of a probe, which is one RDMA Read with a packet of the full size.",
		ConstLabels: prometheus.Labels{"peer": l.peer, "device": l.device}, Buckets: stats.LatencyBuckets(),
	})
}

// A family makes the series of one name.
type family func(value float64, labels ...string)

type collector struct{ *Mesh }

// Collector has the mesh's series.
func (m *Mesh) Collector() prometheus.Collector { return collector{m} }

// Describe leaves the collector unchecked, since its series come and go with the peers.
func (collector) Describe(chan<- *prometheus.Desc) {}

func one(is bool) float64 {
	if is {
		return 1
	}
	return 0
}

func (m collector) Collect(out chan<- prometheus.Metric) {
	define := func(name, help string, labels ...string) family {
		desc, kind := prometheus.NewDesc(prefix+name, help, labels, nil), prometheus.GaugeValue
		if strings.HasSuffix(name, "_total") {
			kind = prometheus.CounterValue
		}
		return func(value float64, labels ...string) {
			for i := range labels {
				labels[i] = strings.ToValidUTF8(labels[i], "?")
			}
			out <- prometheus.MustNewConstMetric(desc, kind, value, labels...)
		}
	}
	now := m.current()
	define("self_info", "1, for the name by which the other nodes know this one.", "peer")(1, now.self)
	define("hosts", "Entries in the list that is in use.")(float64(now.listed))
	define("source_ok", "1 if the list in use is the source's current one, and otherwise 0.")(one(now.staleness() == nil))
	define("device_ok", "1 if this node has a port to probe from, and 0 while it waits for a NIC.")(one(now.portError == nil))

	up := define("up", "1 if the last probe was answered lately, with the right data.", "peer", "device")
	failures := define("failures_total", "Connections of a probe that have failed, or could not be made.", "peer", "device", "cause")
	retransmits := define("retransmits_total", "Packets that a probe has sent again before its answer came. Only roce0 counts them.", "peer", "device")
	bandwidth := define("bandwidth_bytes_per_second", "That of the last burst. Absent until there is one, and once the probe has failed.", "peer", "device")
	for _, p := range now.watches {
		s := p.snapshot()
		up(one(s.isUp()), p.peer, p.device)
		for _, cause := range probe.Causes() {
			failures(float64(s.failures[cause]), p.peer, p.device, string(cause))
		}
		if p.device == devices.SoftwareRoCE {
			retransmits(float64(s.retransmits), p.peer, p.device)
		}
		if s.gbps > 0 {
			bandwidth(s.gbps*1e9/8, p.peer, p.device)
		}
		out <- p.latency
	}

	portUp := define("port_up", "1 if a port that the mesh uses is active.", "device", "interface")
	rate := define("port_rate_bytes_per_second", "The rate of its link. Absent if that is not known.", "device", "interface")
	troubles := define("port_errors_total", "The NIC's own counters of errors, drops and retries, for all its users.", "device", "interface", "counter")
	var described []host.Device
	if slices.ContainsFunc(now.ports, func(e host.Endpoint) bool { return e.Kind != host.Software }) {
		described = host.Devices(m.prober.Devices)
	}
	for _, p := range now.ports {
		isUp, gbps := linkOf(p, described)
		portUp(one(isUp), labelOf(p), p.Interface)
		if isUp && gbps > 0 {
			rate(gbps*1e9/8, labelOf(p), p.Interface)
		}
		counters := session.PortCounters(sysfs.Device(p.Device).Counters(p.Port))
		for _, name := range counters.Troubles() {
			troubles(float64(counters[name]), labelOf(p), p.Interface, name)
		}
	}
}

// linkOf returns the present state of an endpoint's link.
func linkOf(e host.Endpoint, described []host.Device) (isUp bool, gbps float64) {
	if e.Kind == host.Software {
		link, _ := host.ReadInterface(e.Interface)
		return link.IsUp, link.Gbps
	}
	for _, d := range described {
		for _, own := range d.Ports {
			if d.Name == e.Device && own.Port == e.Port {
				return own.IsActive(), own.Gbps
			}
		}
	}
	return false, 0
}

package mesh

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/verbs"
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

// A definer makes a family.
type definer func(name, help string, labels ...string) family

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
	var define definer = func(name, help string, labels ...string) family {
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
	define("host_info", "1, for the name of this host.", "peer", "host")(1, now.self, now.host)
	define("hosts", "Entries in the list that is in use.")(float64(now.listed))
	define("source_ok", "1 if the list in use is the source's current one, and otherwise 0.")(one(now.staleness() == nil))
	define("device_ok", "1 if this node has a port to probe from, and 0 while it waits for a NIC.")(one(now.portError == nil))
	collectProbes(define, now.watches, out)
	collectClasses(define, now.classWatches)
	long := define("long_read_seconds", "The fastest of the last 3 Reads of 256 KiB. Only a few peers get such Reads.", "peer", "device")
	for _, p := range now.longWatches {
		if s := p.snapshot(); s.answers > 1 { // The first Read is slow, because its pages are new.
			long(s.fastestLongRead().Seconds(), p.peer, p.device)
		}
	}
	m.collectPorts(define, now.ports)
	m.collectNetworks(define, now.ports)
}

// collectNetworks shows a --network that is mistyped. One node cannot tell that alone, since each leaf may have a network of its own.
func (m collector) collectNetworks(define definer, ports []ownPort) {
	if !slices.ContainsFunc(ports, func(p ownPort) bool { return p.Kind != host.Software }) {
		return
	}
	used := define("network_used", "1 if a port of this node's NICs has an address in a network of --network.", "network")
	for _, network := range m.options.Networks {
		isInside := func(own netip.Prefix) bool { return network.Contains(own.Addr()) }
		used(one(slices.ContainsFunc(ports, func(p ownPort) bool { return slices.ContainsFunc(p.Addrs, isInside) })), network.String())
	}
}

func collectProbes(define definer, watches []*watch, out chan<- prometheus.Metric) {
	info := define("probe_info", "1. The labels describe the peer's port, and how krpingd doctor checks the link from this node.",
		"peer", "device", "host", "peer_device", "address", "rail", "doctor", "cause")
	median := define("median_latency_seconds", "The median of the last 31 round trips. Absent until the second answer.", "peer", "device")
	up := define("up", "1 if the last probe was answered lately, with the right data.", "peer", "device")
	failures := define("failures_total", "Connections of a probe that have failed, or could not be made.", "peer", "device", "cause")
	retransmits := define("retransmits_total", "Packets that a probe has sent again before its answer came. Only roce0 counts them.", "peer", "device")
	bandwidth := define("bandwidth_bytes_per_second", "That of the last burst. Absent until there is one, and once the probe has failed.", "peer", "device")
	newFlows := define("new_flows_total", "Short connections, each on a new source port, that were made while the probe was up.", "peer", "device")
	deadFlows := define("dead_flows_total", "Those short connections that have failed.", "peer", "device")
	for _, p := range watches {
		s := p.snapshot()
		up(one(s.isUp()), p.peer, p.device)
		if s.target.transport != verbs.InfiniBand {
			newFlows(float64(s.newFlows), p.peer, p.device)
			deadFlows(float64(s.deadFlows), p.peer, p.device)
		}
		t := s.target
		info(1, p.peer, p.device, t.host, t.peerDevice, t.address(), t.rail, t.doctorArgs(), s.cause())
		if typical := s.medianLatency(); typical > 0 {
			median(typical.Seconds(), p.peer, p.device)
		}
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
}

func collectClasses(define definer, watches []*watch) {
	up := define("class_up", "1 if the last probe in a further traffic class was answered lately.", "peer", "device", "class")
	info := define("class_info", "1. The labels describe a probe in a further traffic class.",
		"peer", "device", "class", "optional", "address", "doctor", "cause")
	for _, p := range watches {
		s := p.snapshot()
		up(one(s.isUp()), p.peer, p.device, p.class)
		info(1, p.peer, p.device, p.class, strconv.FormatBool(s.target.isOptional), s.target.address(), s.target.doctorArgs(), s.cause())
	}
}

func (m collector) collectPorts(define definer, ports []ownPort) {
	define("ports_without_probe", "Ports of this node's NICs that probe no peer.")(float64(len(withoutProbe(ports))))
	info := define("port_info", "1. The labels say how the watchers know a port of this node.", "device", "peer", "address")
	probes := define("port_probes", "The peers that a port of a NIC probes.", "device", "interface")
	portUp := define("port_up", "1 if a port that the mesh uses is active.", "device", "interface")
	rate := define("port_rate_bytes_per_second", "The rate of its link. Absent if that is not known.", "device", "interface")
	troubles := define("port_errors_total", "The NIC's own counters of errors, drops and retries, for all its users.", "device", "interface", "counter")
	var described []host.Device
	if slices.ContainsFunc(ports, func(p ownPort) bool { return p.Kind != host.Software }) {
		described = host.Devices(m.prober.Devices)
	}
	for i, p := range ports {
		device := labelOf(p.Endpoint)
		if i == 0 || p.Kind != host.Software { // The interfaces of a software device are one port to the watchers.
			info(1, device, p.entry, p.address)
		}
		isUp, gbps := linkOf(p.Endpoint, described)
		portUp(one(isUp), device, p.Interface)
		if isUp && gbps > 0 {
			rate(gbps*1e9/8, device, p.Interface)
		}
		if p.Kind == host.Software {
			continue
		}
		probes(float64(p.probes), device, p.Interface)
		counts := host.ReadLinkErrors(p.Device, p.Port, p.Transport, p.Cable())
		counters := session.PortCounters(sysfs.Device(p.Device).Counters(p.Port))
		for name, count := range counts {
			troubles(float64(count), device, p.Interface, name)
		}
		for _, name := range counters.Troubles() {
			if _, isShown := counts[name]; !isShown {
				troubles(float64(counters[name]), device, p.Interface, name)
			}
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

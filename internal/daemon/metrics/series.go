package metrics

import "github.com/prometheus/client_golang/prometheus"

// A family is the series that share a name.
type family struct {
	name, help string
	kind       prometheus.ValueType
	labels     []string
}

func counter(name, help string, labels ...string) *family {
	return &family{name: "krpingd_" + name, help: help, kind: prometheus.CounterValue, labels: labels}
}

func gauge(name, help string, labels ...string) *family {
	f := counter(name, help, labels...)
	f.kind = prometheus.GaugeValue
	return f
}

// families are all but the histogram, which each name has for itself.
type families struct {
	build, ended, live, bytes, transport, drops              *family
	iterations, failures, retransmitted, up, device, leftOut *family
}

func newFamilies() families {
	return families{
		build:      gauge("build_info", "Always 1.", "version"),
		ended:      counter("sessions_total", "Sessions that have ended.", "tool", "device", "outcome"),
		live:       gauge("sessions_live", "Sessions that have not ended.", "tool", "device", "state"),
		bytes:      counter("bytes_total", "Bytes of completed work, on the end that posted it.", "tool", "device", "op"),
		transport:  counter("transport_total", "The counters of the RoCE transport, as in a result.", "device", "counter"),
		drops:      counter("port_drops_total", "Packets that no connection took.", "device", "reason"),
		iterations: counter("session_iterations_total", "Completed iterations.", "name"),
		failures: counter("session_failures_total",
			"Failed sessions, failed attempts of a client with retry, and failed clients of a standing server.", "name"),
		retransmitted: counter("session_retransmitted_total", "Packets that were sent again. Absent on a device that does not count them for a connection.", "name"),
		up:            gauge("session_up", "1 if every live session of the name is listening or running. If none is live it is absent, or 0 for a line of the start file that has failed.", "name"),
		device:        gauge("session_device_info", "1 for the device of each live session of the name.", "name", "device"),
		leftOut:       counter("sessions_without_series_total", "Named sessions for which --max-metric-names left no room."),
	}
}

// A series is a family and the values of its labels, in a form that can be a map's key.
type series struct {
	family *family
	values [3]string
	// uid is set only for a named session of a member of the group.
	uid string
}

func (f *family) with(values ...string) series {
	s := series{family: f}
	copy(s.values[:], values)
	return s
}

// of returns the series of a named session. The values are those of the labels that follow the name.
func (f *family) of(l label, values ...string) series {
	s := f.with(append([]string{l.name}, values...)...)
	s.uid = l.uid
	return s
}

func (s series) metric(value uint64) prometheus.Metric {
	f := s.family
	desc := prometheus.NewDesc(f.name, f.help, f.labels, ownerLabels(s.uid))
	return prometheus.MustNewConstMetric(desc, f.kind, float64(value), s.values[:len(f.labels)]...)
}

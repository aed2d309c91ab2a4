package mesh

import (
	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/stats"
)

// Status returns what krpingd status and the file mesh show.
func (m *Mesh) Status() *attach.Mesh {
	now := m.current()
	status := &attach.Mesh{
		Source: m.options.Source, Self: now.self, Hosts: now.listed, Probes: []attach.Probe{},
		SourceError: textOf(now.staleness()), DeviceError: textOf(now.portError), ServerError: textOf(now.serverError),
	}
	for _, w := range now.watches {
		s := w.snapshot()
		p := attach.Probe{Peer: w.peer, Device: w.device, Addr: s.target.addr, IsUp: s.isUp(), LatencyUS: stats.Microseconds(s.lastLatency),
			Gbps: s.gbps}
		if s.failure != nil {
			p.Cause, p.Error = s.failure.Cause, escape.Line(s.failure.Text)
		}
		status.Probes = append(status.Probes, p)
	}
	return status
}

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return escape.Line(err.Error())
}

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
		Host: now.host, PortsWithoutProbe: withoutProbe(now.ports), DirectoryError: textOf(now.deskError),
	}
	for _, w := range now.watches {
		status.Probes = append(status.Probes, w.status())
	}
	for _, w := range now.classWatches {
		status.ClassProbes = append(status.ClassProbes, w.status())
	}
	for _, p := range now.silent {
		status.SilentPeers = append(status.SilentPeers, attach.SilentPeer{Peer: p.entry, Error: textOf(p.why)})
	}
	return status
}

func (w *watch) status() attach.Probe {
	s := w.snapshot()
	t := s.target
	p := attach.Probe{
		Peer: w.peer, Device: w.device, Addr: t.addr, IsUp: s.isUp(), LatencyUS: stats.Microseconds(s.lastLatency), Gbps: s.gbps,
		Host: t.host, PeerDevice: t.peerDevice, Interface: t.leavesBy, Class: classLabel(t.inClass), IsOptional: t.isOptional,
		IsSoftware: t.isSoftware,
	}
	if s.failure != nil {
		p.Cause, p.Error = s.failure.Cause, escape.Line(s.failure.Text)
	}
	return p
}

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return escape.Line(err.Error())
}

package agent

// This file answers the polls of a cluster under load. Every time in an answer is measured by this host's own
// monotonic clock, so the clocks of the hosts need not agree.

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// A PortQuery asks about one endpoint that has a server.
type PortQuery struct {
	At host.Endpoint
	// Senders has the addresses whose payload is wanted.
	Senders []netip.Addr `json:",omitempty"`
	// WithCongestion asks for what may hold the load back: the counters of a RoCE NIC, or the CPU time of a software device.
	WithCongestion bool `json:",omitempty"`
}

// A Reading is one host at one moment. Its lists are in the order of the requests.
type Reading struct {
	// Clock counts from some earlier moment, which is the same in all readings of one agent.
	Clock   time.Duration
	CPU     host.CPUTime `json:",omitzero"`
	Ports   []PortReading
	Watches []WatchReading  `json:",omitempty"`
	Streams []StreamReading `json:",omitempty"`
}

// A PortReading answers a PortQuery.
type PortReading struct {
	// Received has the bytes of payload that have arrived so far from each sender.
	Received   []uint64        `json:",omitempty"`
	LinkErrors host.LinkErrors `json:",omitempty"`
	Congestion host.Congestion `json:",omitempty"`
}

var clockStart = time.Now()

func (a *Agent) serverAt(addr netip.Addr) (*probe.Server, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.IndexFunc(a.servers, func(s *probe.Server) bool { return s.Contact.Addr.Addr() == addr })
	if i < 0 {
		return nil, fmt.Errorf("no server was started at %v", addr)
	}
	return a.servers[i], nil
}

func (a *Agent) readLoad(_ context.Context, queries []PortQuery) (Reading, error) {
	r := Reading{Ports: make([]PortReading, len(queries))}
	for i, q := range queries {
		server, err := a.serverAt(q.At.Addr())
		if err != nil {
			return r, err
		}
		r.Ports[i].Received = server.Received(q.Senders)
	}
	r.Clock = time.Since(clockStart)
	for _, s := range a.streams.list() {
		r.Streams = append(r.Streams, s.read())
	}
	for i, q := range queries { // These counters come after the clock, because the firmware may take long over them.
		r.Ports[i].LinkErrors = host.ReadLinkErrors(q.At.Device, q.At.Port, q.At.Transport, q.At.Cable())
		if q.WithCongestion && q.At.Kind != host.NIC {
			r.CPU = host.ReadCPUTime()
		} else if q.WithCongestion && q.At.Transport == verbs.RoCE {
			r.Ports[i].Congestion = host.ReadCongestion(q.At)
		}
	}
	for _, w := range a.watches.list() {
		r.Watches = append(r.Watches, w.read())
	}
	return r, nil
}

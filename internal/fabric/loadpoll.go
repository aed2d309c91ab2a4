package fabric

// This file has the calls to the agents of a cluster that is under load.

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A loadedHost is what one agent runs. Its lists are in the order of the agent's readings.
type loadedHost struct {
	*node
	ports   []*port
	watches []*watch
	strands []*strand
	// first is the reading at which the round began. last is the latest reading, which arrived at heard.
	first, last agent.Reading
	heard       time.Time
	// isFresh says that the latest poll has brought last.
	isFresh bool
}

// A port is an endpoint under load.
type port struct {
	*endpoint
	owner *loadedHost
	// incoming has the streams that it receives in this round.
	incoming []*stream
	watches  []*watch
	// isBlamed says that an error names it already, so it gets no further finding about its speed.
	isBlamed bool
	flaps    flaps
}

func (h *loadedHost) watchSpecs() (specs []probe.Spec) {
	for _, w := range h.watches {
		specs = append(specs, w.spec())
	}
	return specs
}

func (h *loadedHost) queries(withCongestion bool) (queries []agent.PortQuery) {
	for _, p := range h.ports {
		q := agent.PortQuery{At: p.Endpoint, WithCongestion: withCongestion}
		for _, s := range p.incoming {
			q.Senders = append(q.Senders, s.from.Addr())
		}
		queries = append(queries, q)
	}
	return queries
}

// ask makes one call to each agent that is left. It asks about a lost host at once, because the host may be back when the run ends.
func (t *loadTest) ask(ctx context.Context, call func(*loadedHost) error) {
	failures, hasLost := make([]error, len(t.agents)), false
	eachHost(t.agents, func(i int, h *loadedHost) {
		if h.lost == nil {
			failures[i] = call(h)
		}
	})
	for i, h := range t.agents {
		if failures[i] == nil || ctx.Err() != nil {
			continue
		}
		if !t.noteLoss(failures[i]) {
			h.lost = &rpc.LostError{Server: h.name, Reason: "it cannot run the loads: " + failures[i].Error()}
		}
		hasLost = true
	}
	if hasLost {
		t.askAboutLostHosts(ctx)
	}
}

// startStreams replaces the streams of all hosts with those that the rails have planned.
func (t *loadTest) startStreams(ctx context.Context) {
	for _, h := range t.agents {
		h.strands, h.first, h.last = nil, agent.Reading{}, agent.Reading{}
		for _, p := range h.ports {
			p.incoming = nil
		}
	}
	for _, l := range t.loaded {
		for _, s := range l.streams {
			s.to.incoming = append(s.to.incoming, s)
			s.from.owner.strands = append(s.from.owner.strands, s.strands...)
		}
	}
	t.ask(ctx, func(h *loadedHost) error {
		var specs []probe.Spec
		for _, s := range h.strands {
			specs = append(specs, s.spec)
		}
		return t.cluster.SetStreams(ctx, h.name, specs)
	})
}

var errBadReading = errors.New("its answer does not match the request")

func (h *loadedHost) matches(r agent.Reading) bool {
	return len(r.Watches) == len(h.watches) && len(r.Streams) == len(h.strands) &&
		slices.EqualFunc(r.Ports, h.ports, func(read agent.PortReading, p *port) bool { return len(read.Received) == len(p.incoming) })
}

// poll reads every host, and looks for outages and link errors.
func (t *loadTest) poll(ctx context.Context, withCongestion bool) {
	began := time.Now()
	t.ask(ctx, func(h *loadedHost) error {
		reading, err := t.cluster.ReadLoad(ctx, h.name, h.queries(withCongestion))
		if err == nil && !h.matches(reading) {
			err = errBadReading
		}
		if err == nil {
			h.last, h.heard, h.isFresh = reading, time.Now(), true
		}
		return err
	})
	for _, h := range t.agents {
		if !h.isFresh {
			continue
		}
		h.isFresh, t.lastHeard[h.name] = false, h.heard
		for i, w := range h.watches {
			w.from.rail.load.noteWatch(w, h.last.Watches[i], h.heard)
		}
		for i, p := range h.ports {
			p.noteLinkErrors(h.last.Ports[i].LinkErrors, h.heard)
		}
	}
	for _, l := range t.loaded {
		l.findOutages(began)
	}
	t.showProgress()
}

// measure takes the figures of a round from the two readings of a host.
func (h *loadedHost) measure() {
	seconds := (h.last.Clock - h.first.Clock).Seconds()
	if h.lost != nil || !h.matches(h.first) || seconds <= 0 {
		return
	}
	gbps := func(first, last uint64) float64 { return 8e-9 * float64(max(last, first)-first) / seconds }
	for i, p := range h.ports {
		for j, s := range p.incoming {
			s.gbps, s.seconds = gbps(h.first.Ports[i].Received[j], h.last.Ports[i].Received[j]), seconds
		}
	}
	for i, s := range h.strands {
		s.gbps, s.StreamReading = gbps(h.first.Streams[i].Bytes, h.last.Streams[i].Bytes), h.last.Streams[i]
	}
}

// addCongestion adds how much the port's counters have risen in the round.
func (p *port) addCongestion(sum host.Congestion) {
	if h, i := p.owner, slices.Index(p.owner.ports, p); i < len(h.first.Ports) {
		sum.AddRise(h.first.Ports[i].Congestion, h.last.Ports[i].Congestion)
	}
}

// isCPUBound reports whether the port is software, and its machine has had hardly any idle time in the round.
func (p *port) isCPUBound() bool {
	const mostBusy = 0.8
	first, last := p.owner.first.CPU, p.owner.last.CPU
	busy, idle := last.Busy-first.Busy, last.Idle-first.Idle
	return busy > mostBusy*(busy+idle)
}

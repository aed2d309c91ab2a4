package fabric

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// madeUpLoads shares each link evenly among the QPs that cross it. It needs a fake clock.
type madeUpLoads struct {
	// capacity returns the share of its rate that a link has at some time after the loads began. It may be nil.
	capacity func(from, to hop, at time.Duration) float64
	// isDead says whether a host has died by that time, and counters gives the rates at which its counters rise. Each may be nil.
	isDead   func(host int, at time.Duration) bool
	counters host.Congestion

	loadsBegan, advanced time.Time
	streams              map[int][]*madeUpStream
	watches              map[int][]*madeUpWatch
	received             map[[2]netip.Addr]float64
	ports                *rand.Rand
}

type madeUpStream struct {
	from, to netip.Addr
	paths    [][]hop
	bytes    float64
}

type madeUpWatch struct {
	roundTrip      []hop
	read, answered time.Time
}

type railLink struct {
	rail     int
	from, to hop
}

// pathBetween takes a random flow unless the probe has chosen one, and the NICs heed that.
func (m *madeUp) pathBetween(from, to netip.Addr, port uint16) []hop {
	a, b := m.places[from].host, m.places[to].host
	c, isClos := m.outer.(*clos)
	if !isClos {
		return []hop{{-1, a}, {0, 0}, {-1, b}}
	}
	if port == 0 || c.ignoresPorts {
		port = uint16(m.ports.Uint32())
	}
	return c.pathOf(a, b, port)
}

func (m *madeUp) capacityOf(from, to hop, at time.Time) float64 {
	switch since := at.Sub(m.loadsBegan); {
	case m.isDead != nil && from.tier < 0 && m.isDead(from.index, since), m.isDead != nil && to.tier < 0 && m.isDead(to.index, since):
		return 0
	case m.capacity != nil:
		return m.capacity(from, to, since)
	}
	return 1
}

// advance moves the data of the time since the last call. It returns the error of a host that has died.
func (m *madeUp) advance(name string) error {
	now := time.Now()
	if m.streams == nil {
		m.streams, m.watches, m.received = make(map[int][]*madeUpStream), make(map[int][]*madeUpWatch), make(map[[2]netip.Addr]float64)
		m.loadsBegan, m.advanced = now, now
	}
	m.ports = rand.New(rand.NewPCG(m.seed+uint64(now.UnixNano()), uint64(numberIn(name))))
	if now.After(m.advanced) {
		m.carry(now.Sub(m.advanced).Seconds())
		m.advanced = now
	}
	if m.isDead != nil && m.isDead(numberIn(name)-1, now.Sub(m.loadsBegan)) {
		return &rpc.LostError{Server: name, Reason: "it fell silent"}
	}
	return nil
}

func (m *madeUp) carry(seconds float64) {
	const linkBytes = 392e9 / 8
	eachLink := func(s *madeUpStream, path []hop, visit func(railLink)) {
		for i := 1; i < len(path); i++ {
			visit(railLink{m.places[s.from].rail, path[i-1], path[i]})
		}
	}
	eachPath := func(visit func(*madeUpStream, []hop)) {
		for _, streams := range m.streams {
			for _, s := range streams {
				for _, path := range s.paths {
					visit(s, path)
				}
			}
		}
	}
	users := make(map[railLink]float64)
	eachPath(func(s *madeUpStream, path []hop) { eachLink(s, path, func(l railLink) { users[l]++ }) })
	eachPath(func(s *madeUpStream, path []hop) {
		share := 1.0
		eachLink(s, path, func(l railLink) { share = min(share, m.capacityOf(l.from, l.to, m.advanced)/users[l]) })
		s.bytes += share * linkBytes * seconds
		m.received[[2]netip.Addr{s.from, s.to}] += share * linkBytes * seconds
	})
}

func (m *madeUp) SetStreams(_ context.Context, name string, specs []probe.Spec) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err, streams := m.advance(name), make([]*madeUpStream, len(specs))
	for i, spec := range specs {
		streams[i] = &madeUpStream{from: spec.From, to: spec.To.Addr()}
		for range spec.QPs {
			streams[i].paths = append(streams[i].paths, m.pathBetween(spec.From, spec.To.Addr(), spec.SourcePort))
		}
	}
	m.streams[numberIn(name)] = streams
	return err
}

func (m *madeUp) SetWatches(_ context.Context, name string, specs []probe.Spec) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err, watches := m.advance(name), make([]*madeUpWatch, len(specs))
	for i, spec := range specs {
		there, back := m.pathBetween(spec.From, spec.To.Addr(), spec.SourcePort), m.pathBetween(spec.To.Addr(), spec.From, 0)
		watches[i] = &madeUpWatch{roundTrip: append(there, back[1:]...), read: time.Now(), answered: time.Now()}
	}
	m.watches[numberIn(name)] = watches
	return err
}

func (m *madeUp) readWatch(w *madeUpWatch) (r agent.WatchReading) {
	now := time.Now()
	for ; !w.read.Add(watchInterval).After(now); w.read = w.read.Add(watchInterval) {
		at, isAnswered := w.read.Add(watchInterval), true
		for i := 1; i < len(w.roundTrip); i++ {
			isAnswered = isAnswered && m.capacityOf(w.roundTrip[i-1], w.roundTrip[i], at) > 0
		}
		if !isAnswered {
			continue
		}
		if at.Sub(w.answered) >= agent.ShortestSilence {
			r.Silences = append(r.Silences, agent.Silence{Began: now.Sub(w.answered), Ended: max(now.Sub(at), 1)})
		}
		r.Answers, r.Latency, w.answered = r.Answers+1, 9*time.Microsecond, at
	}
	if now.Sub(w.answered) >= agent.ShortestSilence {
		r.Silences = append(r.Silences, agent.Silence{Began: now.Sub(w.answered)})
	}
	return r
}

// ReadLoad gives each host a clock of its own.
func (m *madeUp) ReadLoad(_ context.Context, name string, queries []agent.PortQuery) (r agent.Reading, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	err, number := m.advance(name), numberIn(name)
	r.Clock = time.Since(m.loadsBegan) + time.Duration(number)*time.Hour
	for _, q := range queries {
		port := agent.PortReading{Congestion: make(host.Congestion)}
		for _, from := range q.Senders {
			port.Received = append(port.Received, uint64(m.received[[2]netip.Addr{from, q.At.Addr()}]))
		}
		for key, rate := range m.counters {
			port.Congestion[key] = rate * uint64(r.Clock.Seconds())
		}
		r.Ports = append(r.Ports, port)
	}
	for _, s := range m.streams[number] {
		r.Streams = append(r.Streams, agent.StreamReading{Bytes: cmp.Or(uint64(s.bytes), 1)})
	}
	for _, w := range m.watches[number] {
		r.Watches = append(r.Watches, m.readWatch(w))
	}
	return r, err
}

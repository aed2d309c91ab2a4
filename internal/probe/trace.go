package probe

// A trace sends UDP packets that have a flow's own addresses and ports, with a small TTL. The router at which the TTL runs
// out answers, and the kernel puts that answer in the socket's error queue. This needs no privilege.

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/host"
)

const (
	// RoCEPort is the destination port of every RoCEv2 packet.
	RoCEPort = 4791
	// MaxTracedFlows is the most flows in one TraceSpec. Each takes a socket.
	MaxTracedFlows = 256
	// TraceLimit is the longest that a trace goes on asking routers that limit their answers.
	TraceLimit = 30 * time.Second

	// maxRouters is room for four tiers of switches.
	maxRouters = 7
	// scoutPort is the first port of traceroute, on which no program should listen.
	scoutPort = 33434
	// hopWait is how long the answers for one TTL may take. An answer that comes later still counts.
	hopWait = 40 * time.Millisecond
	// refillPause is a little over the second after which Linux, and most switches, will answer a host again.
	refillPause = 1050 * time.Millisecond
)

// A TraceSpec asks for the paths of flows that leave one address.
type TraceSpec struct {
	From netip.Addr
	// BoundTo is as [host.Endpoint.BoundTo] returns it.
	BoundTo string     `json:",omitempty"`
	Class   host.Class `json:",omitzero"`
	Targets []TraceTarget
}

// A TraceTarget is the flows to one address.
type TraceTarget struct {
	To    netip.Addr
	Flows []FlowPorts
	// Size, unless 0, is the UDP payload of one more probe on each flow, which a router may report as too large.
	Size int `json:",omitempty"`
}

// FlowPorts are the UDP ports of a flow's packets.
type FlowPorts struct{ Source, Destination uint16 }

// Traced is the outcome for one target.
type Traced struct {
	// IsReached says that the target has answered, so the paths have every router. Otherwise they end at the last router that has answered.
	IsReached bool `json:",omitempty"`
	// Paths has the routers of each flow. The address of a router that has not answered is invalid.
	Paths [][]netip.Addr `json:",omitempty"`
	// Narrow has the flows whose large probe a router has reported as too large. NarrowAt is such a router, on any path to the target.
	Narrow   []int      `json:",omitempty"`
	NarrowAt netip.Addr `json:",omitzero"`
}

// Trace returns an outcome for each target. A missing answer never means that a packet was lost, because routers limit their answers.
func Trace(ctx context.Context, spec TraceSpec) ([]Traced, error) {
	flows := 0
	for _, target := range spec.Targets {
		flows += max(len(target.Flows), 1)
		if target.Size < 0 || target.Size > LargestPacket {
			return nil, errors.New("there is no probe of that size")
		}
	}
	if flows > MaxTracedFlows {
		return nil, errors.New("that is more flows than one trace may have")
	}
	traced := make([]Traced, len(spec.Targets))
	distances, err := spec.scout(ctx, traced)
	if err != nil {
		return nil, err
	}
	t := &tracer{TraceSpec: spec}
	defer t.close()
	for i, target := range spec.Targets {
		for flow, ports := range target.Flows {
			// The first router is the same for all flows, and is asked only once to spare its limit.
			firstTTL := 1 + min(len(traced[i].Paths), 1)
			s, err := t.open(i, ports, firstTTL, distances[i])
			if err != nil {
				return nil, err
			}
			s.flow, traced[i].Paths = flow, append(traced[i].Paths, s.hops)
		}
	}
	err = t.askUntilAnswered(ctx)
	for _, s := range t.tryFullSize() {
		traced[s.target].Narrow, traced[s.target].NarrowAt = append(traced[s.target].Narrow, s.flow), s.narrowAt
	}
	for _, one := range traced {
		for _, path := range one.Paths {
			copy(path[:min(len(path), 1)], one.Paths[0])
		}
	}
	return traced, err
}

// scout counts the routers before each target, so that no probe of a flow arrives there: a NIC would count it as a damaged packet.
// It tries one path first, and then several in case that path is dead.
func (spec TraceSpec) scout(ctx context.Context, traced []Traced) (distances []int, err error) {
	distances = slices.Repeat([]int{1}, len(traced))
	for _, scouts := range []int{1, 4, 16} {
		t := &tracer{TraceSpec: spec}
		for i := 0; i < len(traced)*scouts && len(t.sockets) < MaxTracedFlows && err == nil; i++ {
			if target := i % len(traced); !traced[target].IsReached && (scouts <= 4 || distances[target] == 1) {
				_, err = t.open(target, FlowPorts{Destination: scoutPort}, 2, maxRouters+1)
			}
		}
		if err == nil {
			_, err = t.ask(ctx)
		}
		for _, s := range t.tryFullSize() {
			traced[s.target].NarrowAt = s.narrowAt
		}
		t.close()
		if err != nil {
			return nil, err
		}
		for _, s := range t.sockets {
			distance, own := &distances[s.target], &traced[s.target]
			switch {
			case s.isReached && (!own.IsReached || s.endsAt <= *distance):
				own.IsReached, *distance = true, s.endsAt-1
			case !own.IsReached:
				*distance = max(*distance, s.lastAnswered())
			}
		}
	}
	return distances, nil
}

type tracer struct {
	TraceSpec
	sockets []*traceSocket
}

func (t *tracer) open(target int, ports FlowPorts, firstTTL, lastTTL int) (*traceSocket, error) {
	local := netip.AddrPortFrom(t.From, ports.Source)
	s := &traceSocket{target: target, to: t.Targets[target].To, hops: make([]netip.Addr, lastTTL), firstTTL: firstTTL}
	fd, _, err := inet.OpenUDP(local, route.LinkOf(t.From), t.BoundTo)
	if errors.Is(err, unix.EADDRINUSE) { // Another program has that port, so this flow stays untraced.
		return s, nil
	} else if err != nil {
		return nil, harness.During("cannot open a UDP socket at "+local.String(), err)
	}
	s.fd = fd
	options := optionsFor(t.From)
	_ = unix.SetsockoptInt(fd, options.level, options.answerTTL, 1) // It only corrects the count of routers.
	if tos := t.Class.Get(host.TOS); tos != nil {
		_ = unix.SetsockoptInt(fd, options.level, options.tos, int(*tos)) // Few routes depend on the class.
	}
	// With no route there is no path, and the tests of the link report that.
	peer := sockaddrOf(netip.AddrPortFrom(s.to, ports.Destination))
	if unix.SetsockoptInt(fd, options.level, options.errors, 1) == nil && unix.Connect(fd, peer) == nil {
		t.sockets = append(t.sockets, s)
	} else {
		_ = unix.Close(fd)
	}
	return s, nil
}

func (t *tracer) close() {
	for _, s := range t.sockets {
		_ = unix.Close(s.fd)
	}
}

// askUntilAnswered repeats the unanswered probes once a second, for as long as that brings new answers.
func (t *tracer) askUntilAnswered(ctx context.Context) error {
	start, before := time.Now(), -1
	for {
		missing, err := t.ask(ctx)
		if err == nil && missing > 0 { // A link that loses packets may have taken a probe or its answer.
			missing, err = t.ask(ctx)
		}
		if err != nil || missing == 0 || missing == before || time.Since(start) > TraceLimit {
			return err
		}
		before = missing
		if err := timeout.Sleep(ctx, refillPause); err != nil {
			return err
		}
	}
}

// ask sends one probe for each hop that is not known, and returns how many hops are still not known.
func (t *tracer) ask(ctx context.Context) (missing int, _ error) {
	options := optionsFor(t.From)
	for ttl := 1; ttl <= maxRouters+1 && ctx.Err() == nil; ttl++ {
		for _, s := range t.sockets {
			if s.lacks(ttl) {
				s.readAnswers() // An unread answer would make the next write fail.
			}
			if s.lacks(ttl) && unix.SetsockoptInt(s.fd, options.level, options.ttl, ttl) == nil {
				s.sentTTL = ttl
				_, _ = unix.Write(s.fd, []byte{byte(ttl)}) // A probe that cannot be sent stays unanswered.
			}
		}
		missing += await(t.sockets, func(s *traceSocket) bool { return s.lacks(ttl) })
	}
	return missing, context.Cause(ctx)
}

// await reads answers for up to hopWait, and returns how many sockets are still waiting.
func await(sockets []*traceSocket, isWaiting func(*traceSocket) bool) int {
	for deadline := time.Now().Add(hopWait); ; {
		var fds []unix.PollFd
		for _, s := range sockets {
			if isWaiting(s) {
				s.readAnswers()
			}
			if isWaiting(s) {
				fds = append(fds, unix.PollFd{Fd: int32(s.fd)})
			}
		}
		left := time.Until(deadline)
		if fds == nil || left <= 0 {
			return len(fds)
		}
		_, _ = unix.Poll(fds, int(left.Milliseconds())+1) // The loop reads whatever has come.
	}
}

// tryFullSize sends one large probe on each socket, and returns the sockets for which a router has reported it as too large.
// The probe goes no further than the small probes did.
func (t *tracer) tryFullSize() (narrow []*traceSocket) {
	options := optionsFor(t.From)
	var sent []*traceSocket
	for _, s := range t.sockets {
		s.readAnswers()
		size := t.Targets[s.target].Size
		// The path MTU that the kernel remembers would stop the probe here, and it is the same for all flows.
		if size > 0 && unix.SetsockoptInt(s.fd, options.level, options.discovery, options.ignorePathMTU) == nil &&
			unix.SetsockoptInt(s.fd, options.level, options.ttl, len(s.hops)) == nil {
			s.sentTTL, s.answers, sent = 0, 0, append(sent, s)
			_, _ = unix.Write(s.fd, make([]byte, size)) // A probe that cannot be sent stays unanswered.
		}
	}
	await(sent, func(s *traceSocket) bool { return s.answers == 0 })
	return slices.DeleteFunc(sent, func(s *traceSocket) bool { return !s.narrowAt.IsValid() })
}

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
}

// FlowPorts are the UDP ports of a flow's packets.
type FlowPorts struct{ Source, Destination uint16 }

// Traced is the outcome for one target.
type Traced struct {
	// IsReached says that the target has answered, so the paths have every router. Otherwise they end at the last router that has answered.
	IsReached bool `json:",omitempty"`
	// Paths has the routers of each flow. The address of a router that has not answered is invalid.
	Paths [][]netip.Addr `json:",omitempty"`
}

// Trace returns an outcome for each target. A missing answer never means that a packet was lost, because routers limit their answers.
func Trace(ctx context.Context, spec TraceSpec) ([]Traced, error) {
	flows := 0
	for _, target := range spec.Targets {
		flows += max(len(target.Flows), 1)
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
		for _, ports := range target.Flows {
			// The first router is the same for all flows, and is asked only once to spare its limit.
			firstTTL := 1 + min(len(traced[i].Paths), 1)
			s, err := t.open(i, ports, firstTTL, distances[i])
			if err != nil {
				return nil, err
			}
			traced[i].Paths = append(traced[i].Paths, s.hops)
		}
	}
	err = t.askUntilAnswered(ctx)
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
	distances = make([]int, len(traced))
	for _, scouts := range []int{1, 5} {
		t := &tracer{TraceSpec: spec}
		for i := 0; i < len(traced)*scouts && len(t.sockets) < MaxTracedFlows && err == nil; i++ {
			if target := i % len(traced); !traced[target].IsReached {
				_, err = t.open(target, FlowPorts{Destination: scoutPort}, 2, maxRouters+1)
			}
		}
		if err == nil {
			_, err = t.ask(ctx)
		}
		t.close()
		if err != nil {
			return nil, err
		}
		for _, s := range t.sockets {
			distance, own := &distances[s.target], &traced[s.target]
			switch {
			case s.reachedAt > 0 && (!own.IsReached || s.reachedAt <= *distance):
				own.IsReached, *distance = true, s.reachedAt-1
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

// A traceSocket follows one flow.
type traceSocket struct {
	fd, target int
	to         netip.Addr
	hops       []netip.Addr
	// sentTTL is that of the latest probe. reachedAt, unless 0, is the TTL with which a probe has reached the target.
	firstTTL, sentTTL, reachedAt int
}

func (s *traceSocket) lastAnswered() int {
	for i, hop := range slices.Backward(s.hops) {
		if hop.IsValid() {
			return i + 1
		}
	}
	return 0
}

func (s *traceSocket) lacks(ttl int) bool {
	return ttl >= s.firstTTL && ttl <= len(s.hops) && !s.hops[ttl-1].IsValid() && s.reachedAt == 0
}

// ipOptions are the socket options of one family of addresses.
type ipOptions struct{ level, tos, ttl, errors int }

func optionsFor(addr netip.Addr) ipOptions {
	if addr.Is4() {
		return ipOptions{unix.IPPROTO_IP, unix.IP_TOS, unix.IP_TTL, unix.IP_RECVERR}
	}
	return ipOptions{unix.IPPROTO_IPV6, unix.IPV6_TCLASS, unix.IPV6_UNICAST_HOPS, unix.IPV6_RECVERR}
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
		missing += t.await(ttl)
	}
	return missing, context.Cause(ctx)
}

func (t *tracer) await(ttl int) (missing int) {
	for deadline := time.Now().Add(hopWait); ; {
		var fds []unix.PollFd
		for _, s := range t.sockets {
			if s.lacks(ttl) {
				s.readAnswers()
			}
			if s.lacks(ttl) {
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

func (s *traceSocket) readAnswers() {
	var payload [1]byte
	var control [128]byte
	for range 2 * maxRouters {
		n, controlLen, _, _, err := unix.Recvmsg(s.fd, payload[:], control[:], unix.MSG_ERRQUEUE)
		if err != nil {
			return
		}
		ttl := s.sentTTL // A router need not quote the payload.
		if n == 1 && payload[0] >= 1 && int(payload[0]) <= len(s.hops) {
			ttl = int(payload[0])
		}
		switch from, isExpiry := parseAnswer(control[:controlLen]); {
		case ttl == 0:
		case isExpiry:
			s.hops[ttl-1] = from
		case from == s.to.WithZone("") && s.reachedAt == 0:
			s.reachedAt = ttl
		}
	}
}

// parseAnswer reads a struct sock_extended_err, and the socket address that follows it.
func parseAnswer(control []byte) (from netip.Addr, isExpiry bool) {
	const (
		origin, kind, sender       = 4, 5, 16
		ipv4Offset, ipv6Offset     = 4, 8
		ipv4Exceeded, ipv6Exceeded = 11, 3
	)
	messages, _ := unix.ParseSocketControlMessage(control) // Without a message there is no answer.
	for _, m := range messages {
		switch d := m.Data; {
		case len(d) >= sender+unix.SizeofSockaddrInet4 && d[origin] == unix.SO_EE_ORIGIN_ICMP:
			return netip.AddrFrom4([4]byte(d[sender+ipv4Offset:])), d[kind] == ipv4Exceeded
		case len(d) >= sender+unix.SizeofSockaddrInet6 && d[origin] == unix.SO_EE_ORIGIN_ICMP6:
			return netip.AddrFrom16([16]byte(d[sender+ipv6Offset:])), d[kind] == ipv6Exceeded
		}
	}
	return netip.Addr{}, false
}

package agent

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

const (
	// maxSentBytes is several times what the check of one link sends.
	maxSentBytes = 2 << 30
	// maxOpens keeps a caller from making and freeing QPs all the time. A check opens its flows up to nine times.
	maxOpens = 16
)

// flowState is the flows of a link, with what has been sent and received on them.
type flowState struct {
	// Flows is nil while none are open.
	probe.Flows
	spec     probe.FlowSpec
	isJoined bool
	peer     probe.FlowAddrs
	// hasHeard says that a packet of the peer has arrived on these flows.
	hasHeard bool
	batch    uint32
	tally    probe.Tally

	opens, sentBytes int
}

func (f *flowState) close() {
	if f.Flows != nil {
		f.Close()
	}
	f.Flows, f.isJoined, f.hasHeard = nil, false, false
}

func (l *link) openFlows(_ context.Context, spec probe.FlowSpec) (probe.FlowAddrs, error) {
	f, prober := &l.flows, l.agent.prober
	f.close()
	f.opens++
	err := spec.Check()
	switch {
	case err != nil:
	case f.opens > maxOpens:
		err = errors.New("that is more flows than one check may open")
	case spec.Medium == probe.PlainIP && !l.ByLID:
		f.Flows, err = prober.OpenUDPFlows(netip.AddrPortFrom(l.Addr, l.request.Port), l.boundTo(), l.request.Peer, spec)
	case !l.maySend():
		err = errNotCaller
	case spec.Medium == probe.RDMA && l.HasDatagrams:
		f.Flows, err = prober.OpenDatagramFlows(l.Endpoint, l.request.Peer, spec)
	default:
		err = errors.New("this end has no such packets")
	}
	if err != nil {
		return probe.FlowAddrs{}, l.hideDetails(err)
	}
	f.spec, f.batch, f.tally = spec, 0, probe.Tally{}
	return f.Addrs(), nil
}

func (l *link) joinFlows(_ context.Context, peer probe.FlowAddrs) (rpc.None, error) {
	f := &l.flows
	if f.Flows == nil || f.isJoined || len(peer.Numbers) != f.spec.Count {
		return rpc.None{}, errOutOfOrder
	}
	err := f.Join(peer)
	if err != nil {
		f.close()
	}
	f.isJoined, f.peer = err == nil, peer
	return rpc.None{}, err
}

func (l *link) exchange(ctx context.Context, b probe.Burst) (probe.Tally, error) {
	f := &l.flows
	if !f.isJoined {
		return probe.Tally{}, errOutOfOrder
	}
	if b.Batch != f.batch {
		f.batch, f.tally = b.Batch, probe.Tally{}
	}
	err := f.Receive(func(flow int, payload []byte) { f.tally.Add(b.Batch, flow, payload) })
	f.hasHeard = f.hasHeard || f.tally.Intact > 0
	if err != nil || b.Count == 0 {
		return f.tally, err
	}
	if err := b.Check(f.spec); err != nil {
		return f.tally, err
	}
	f.sentBytes += b.Bytes()
	switch {
	case !l.maySend():
		return f.tally, errNotCaller
	case l.agent.stranger != nil && l.ByLID && !f.hasHeard: // Only its packets show that the stranger is on this fabric.
		return f.tally, nil
	case f.sentBytes > maxSentBytes:
		return f.tally, errors.New("that is more than one check may send")
	}
	return f.tally, f.Send(ctx, b)
}

func (l *link) readFlows(context.Context, rpc.None) ([]int, error) {
	return l.flows.tally.ByFlow[:l.flows.spec.Count], nil
}

// MaxTracedOfLink is how many flows one call of TraceFlows may name.
const MaxTracedOfLink = 12

func (l *link) traceFlows(ctx context.Context, flows []int) (none probe.Traced, _ error) {
	f, target := &l.flows, probe.TraceTarget{To: l.request.Peer}
	isOutside := func(flow int) bool { return flow < 0 || flow >= f.spec.Count }
	switch {
	case !f.isJoined || l.ByLID || len(flows) > MaxTracedOfLink || slices.ContainsFunc(flows, isOutside):
		return none, errOutOfOrder
	case !l.maySend():
		return none, errNotCaller
	}
	for _, flow := range flows {
		ports := probe.FlowPorts{Source: f.spec.SourcePort(flow), Destination: probe.RoCEPort}
		if f.spec.Medium == probe.PlainIP {
			ports = probe.FlowPorts{Source: uint16(f.Addrs().Numbers[flow]), Destination: uint16(f.peer.Numbers[flow])}
		}
		target.Flows = append(target.Flows, ports)
	}
	f.close() // Their sockets would take the answers.
	traced, err := probe.Trace(ctx, probe.TraceSpec{From: l.Addr, BoundTo: l.boundTo(), Class: f.spec.Class, Targets: []probe.TraceTarget{target}})
	if err != nil {
		return none, err
	}
	return traced[0], nil
}

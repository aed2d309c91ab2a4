package agent

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// maxSentBytes is several times what the check of one link sends.
	maxSentBytes = 256 << 20
	// maxOpens keeps a caller from making and freeing QPs all the time. A check opens its flows three times.
	maxOpens = 8
)

// flowState is the flows of a link, with what has been sent and received on them.
type flowState struct {
	// Flows is nil while none are open.
	probe.Flows
	isJoined bool
	largest  int
	batch    uint32
	tally    probe.Tally

	opens, sentBytes int
}

func (f *flowState) close() {
	if f.Flows != nil {
		f.Close()
	}
	f.Flows, f.isJoined = nil, false
}

func (l *link) openFlows(_ context.Context, r FlowsRequest) (_ probe.FlowAddrs, err error) {
	f, prober := &l.flows, l.agent.prober
	f.close()
	f.opens++
	switch {
	case f.opens > maxOpens:
		err = errors.New("that is more flows than one check may open")
	case r.Medium == probe.PlainIP && r.Largest >= probe.SmallestPacket && r.Largest <= probe.LargestPacket:
		f.Flows, err = prober.OpenUDPFlows(netip.AddrPortFrom(l.Addr, l.request.Port), l.request.Peer)
	case r.Medium == probe.RDMA && !l.maySend():
		err = errNotCaller
	case r.Medium == probe.RDMA && l.HasDatagrams && slices.Contains(probe.PathMTUs(), r.Largest):
		local, peer := l.datagramPath()
		f.Flows, err = prober.OpenDatagramFlows(l.Device, local, peer, r.Largest)
	default:
		err = errors.New("there are no such flows")
	}
	if err != nil {
		return probe.FlowAddrs{}, l.hideDetails(err)
	}
	f.largest, f.batch, f.tally = r.Largest, 0, probe.Tally{}
	return f.Addrs(), nil
}

func (l *link) datagramPath() (local verbs.LocalPath, peer netip.Addr) {
	local.Port = max(l.port.Port, 1)
	if l.Transport == verbs.InfiniBand {
		return local, netip.Addr{}
	}
	local.GID.Addr = l.Addr
	for i, gid := range l.port.GIDs {
		if i == 0 || gid.Type == host.RoCEv2 {
			local.GID = verbs.GID(gid)
		}
	}
	return local, l.request.Peer
}

func (l *link) joinFlows(_ context.Context, peer probe.FlowAddrs) (rpc.None, error) {
	f := &l.flows
	if f.Flows == nil || f.isJoined {
		return rpc.None{}, errOutOfOrder
	}
	err := f.Join(peer)
	if err != nil {
		f.close()
	}
	f.isJoined = err == nil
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
	if err != nil || b.Count == 0 {
		return f.tally, err
	}
	if err := b.Check(f.largest); err != nil {
		return f.tally, err
	}
	f.sentBytes += b.Bytes()
	switch {
	case !l.maySend():
		return f.tally, errNotCaller
	case f.sentBytes > maxSentBytes:
		return f.tally, errors.New("that is more than one check may send")
	}
	return f.tally, f.Send(ctx, b)
}

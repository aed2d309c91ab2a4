package probe

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

// datagramFlows are datagram QPs. One buffer has a slot for each receive, and two more to send from.
type datagramFlows struct {
	*harness.Datagrams
	spec  FlowSpec
	scope harness.Scope
	// peer is invalid on InfiniBand, where the peer's flows tell its GID.
	peer        netip.Addr
	tos         *uint8
	qps         []verbs.QP
	own         FlowAddrs
	completions [FlowCount]verbs.Completion
}

// OpenDatagramFlows opens flows of RDMA datagrams from an endpoint to the address of a peer.
func (p *Prober) OpenDatagramFlows(from host.Endpoint, peer netip.Addr, spec FlowSpec) (Flows, error) {
	device, err := p.open(opener{name: from.Device}, p.newUser(nil))
	if err != nil {
		return nil, err
	}
	d := &datagramFlows{spec: spec}
	if from.Transport == verbs.InfiniBand {
		d.own.GID = from.Local.GID.Addr
	} else {
		d.peer, d.tos = netip.AddrFrom16(peer.As16()), cmp.Or(spec.Class.Get(host.TOS), &from.DefaultTOS)
	}
	if err := d.open(device, localPath(from, spec.Class)); err != nil {
		d.Close()
		return nil, fmt.Errorf("cannot make datagram QPs on %s: %w", device.Info().Name, err)
	}
	return d, nil
}

func (d *datagramFlows) receiveSlots() int { return d.spec.Count * d.spec.Depth }

func (d *datagramFlows) open(device verbs.Device, local verbs.LocalPath) (err error) {
	d.Datagrams, err = harness.OpenDatagrams(&d.scope, device, (d.receiveSlots()+2)*(verbs.GRHLen+d.spec.Largest), d.receiveSlots())
	if err != nil {
		return err
	}
	local.QKey = 1 + rand.N[uint32](1<<31-1) // A key with the top bit set needs privilege.
	for range d.spec.Count {
		qp, addr, err := d.NewQP(local, d.spec.Depth)
		if err != nil {
			return err
		}
		d.qps, d.own.Numbers, d.own.QKey, d.own.LID = append(d.qps, qp), append(d.own.Numbers, addr.QPN), addr.QKey, addr.LID
	}
	return nil
}

func (d *datagramFlows) slot(index int) []byte {
	size := verbs.GRHLen + d.spec.Largest
	return d.Memory[index*size:][:size]
}

func (d *datagramFlows) postReceive(slot int) error {
	_, err := d.qps[slot/d.spec.Depth].PostRecv([]verbs.RecvRequest{{ID: uint64(slot), Local: []verbs.SGE{{Bytes: d.slot(slot), Key: d.Key}}}})
	return err
}

func (d *datagramFlows) Addrs() FlowAddrs { return d.own }

func (d *datagramFlows) Join(peer FlowAddrs) (err error) {
	to := verbs.QPAddress{QKey: peer.QKey, LID: peer.LID, GID: cmp.Or(d.peer, peer.GID)}
	for flow, qp := range d.qps {
		to.QPN = peer.Numbers[flow]
		if _, err := qp.ConnectTo(to, verbs.ConnParams{MTU: d.spec.Largest, TOS: d.tos, SourcePort: d.spec.SourcePort(flow)}); err != nil {
			return err
		}
	}
	for slot := range d.receiveSlots() {
		err = cmp.Or(err, d.postReceive(slot))
	}
	return err
}

func (d *datagramFlows) Send(ctx context.Context, b Burst) error {
	payloads := make(map[int][]verbs.SGE)
	err := b.Each(func(flow, size int) error {
		if payloads[size] == nil {
			payload := d.slot(d.receiveSlots() + len(payloads))[:size]
			FillPayload(payload, b.Batch)
			payloads[size] = []verbs.SGE{{Bytes: payload, Key: d.Key}}
		}
		_, err := d.qps[flow].PostSend([]verbs.SendRequest{{Op: verbs.OpSend, Local: payloads[size]}})
		return err
	})
	for left := b.Count; left > 0 && err == nil; {
		var n int
		n, err = d.Sends.Wait(ctx, d.completions[:])
		for _, c := range d.completions[:n] {
			err = cmp.Or(err, harness.CheckDatagram(c, d.qps...))
		}
		left -= n
	}
	return harness.During("cannot send a datagram", err)
}

func (d *datagramFlows) Receive(each func(flow int, payload []byte)) error {
	// A software device reads only a few packets at each poll, and those may be another test's.
	const emptyPolls = 2
	for taken, empty := 0, 0; taken < 2*d.receiveSlots() && empty < emptyPolls; {
		n, err := d.Arrived.Poll(d.completions[:])
		for _, c := range d.completions[:n] {
			if err = cmp.Or(err, harness.CheckDatagram(c, d.qps...)); err == nil {
				slot := int(c.ID)
				each(slot/d.spec.Depth, d.slot(slot)[min(verbs.GRHLen, c.Length):c.Length])
				err = d.postReceive(slot)
			}
		}
		if err != nil {
			return harness.During("cannot receive a datagram", err)
		}
		taken += n
		if n == 0 {
			empty++
		}
	}
	return nil
}

// Overflows is 0, because the port's counters have the overflows.
func (*datagramFlows) Overflows() uint64 { return 0 }

func (d *datagramFlows) Close() { _ = d.scope.Free() }

package probe

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/verbs"
)

// datagramFlows are datagram QPs. One buffer has a slot for each receive, and two more to send from.
type datagramFlows struct {
	scope          harness.Scope
	peer           netip.Addr
	mtu            int
	memory         []byte
	key            verbs.Key
	sends, arrived verbs.CQ
	qps            []verbs.QP
	own            FlowAddrs
	completions    [FlowCount]verbs.Completion
}

const receiveSlots = FlowCount * FlowDepth

// OpenDatagramFlows opens flows of RDMA datagrams on a device. On InfiniBand peer is invalid, because the LID alone names the peer.
func (p *Prober) OpenDatagramFlows(name string, local verbs.LocalPath, peer netip.Addr, mtu int) (Flows, error) {
	device, err := p.open(name, p.newUser(nil))
	if err != nil {
		return nil, err
	}
	d := &datagramFlows{peer: peer, mtu: mtu}
	local.QKey = 1 + rand.N[uint32](1<<31-1) // A key with the top bit set needs privilege.
	if err := d.open(device, local); err != nil {
		d.Close()
		return nil, fmt.Errorf("cannot make datagram QPs on %s: %w", device.Info().Name, err)
	}
	return d, nil
}

func (d *datagramFlows) open(device verbs.Device, local verbs.LocalPath) error {
	pd, err := device.CreatePD()
	if err != nil {
		return err
	}
	d.scope.Add(pd.Close)
	buffer, err := device.Alloc((receiveSlots + 2) * (verbs.GRHLen + d.mtu))
	if err != nil {
		return err
	}
	d.scope.Add(buffer.Close)
	region, err := pd.Register(buffer.Bytes(), verbs.LocalWrite)
	if err != nil {
		return err
	}
	d.scope.Add(region.Close)
	d.memory, d.key = buffer.Bytes(), region.LocalKey()
	for _, cq := range []*verbs.CQ{&d.sends, &d.arrived} {
		if *cq, err = device.CreateCQ(receiveSlots); err != nil {
			return err
		}
		d.scope.Add((*cq).Close)
	}
	for flow := range FlowCount {
		qp, err := device.CreateQP(verbs.QPConfig{PD: pd, SendCQ: d.sends, RecvCQ: d.arrived,
			SendDepth: FlowDepth, RecvDepth: FlowDepth, Datagram: true})
		if err != nil {
			return err
		}
		d.scope.Add(qp.Close)
		addr, err := qp.Prepare(local)
		if err != nil {
			return err
		}
		d.qps, d.own.Numbers[flow], d.own.QKey, d.own.LID = append(d.qps, qp), addr.QPN, addr.QKey, addr.LID
	}
	return nil
}

func (d *datagramFlows) slot(index int) []byte {
	return d.memory[index*(verbs.GRHLen+d.mtu):][:verbs.GRHLen+d.mtu]
}

func (d *datagramFlows) postReceive(slot int) error {
	_, err := d.qps[slot/FlowDepth].PostRecv([]verbs.RecvRequest{{ID: uint64(slot), Local: []verbs.SGE{{Bytes: d.slot(slot), Key: d.key}}}})
	return err
}

func (d *datagramFlows) Addrs() FlowAddrs { return d.own }

func (d *datagramFlows) Join(peer FlowAddrs) (err error) {
	to := verbs.QPAddress{QKey: peer.QKey, LID: peer.LID}
	if d.peer.IsValid() {
		to.GID = netip.AddrFrom16(d.peer.As16())
	}
	for flow, qp := range d.qps {
		to.QPN = peer.Numbers[flow]
		if _, err := qp.ConnectTo(to, verbs.ConnParams{MTU: d.mtu}); err != nil {
			return err
		}
	}
	for slot := range receiveSlots {
		err = cmp.Or(err, d.postReceive(slot))
	}
	return err
}

func (d *datagramFlows) Send(ctx context.Context, b Burst) error {
	payloads := make(map[int][]verbs.SGE)
	err := b.Each(func(flow, size int) error {
		if payloads[size] == nil {
			payload := d.slot(receiveSlots + len(payloads))[:size]
			FillPayload(payload, b.Batch)
			payloads[size] = []verbs.SGE{{Bytes: payload, Key: d.key}}
		}
		_, err := d.qps[flow].PostSend([]verbs.SendRequest{{Op: verbs.OpSend, Local: payloads[size]}})
		return err
	})
	for left := b.Count; left > 0 && err == nil; {
		var n int
		n, err = d.sends.Wait(ctx, d.completions[:])
		for _, c := range d.completions[:n] {
			err = cmp.Or(err, d.check(c))
		}
		left -= n
	}
	return harness.During("cannot send a datagram", err)
}

func (d *datagramFlows) check(c verbs.Completion) error {
	if c.Status == verbs.Success {
		return nil
	}
	for _, qp := range d.qps {
		if err := qp.Err(); err != nil {
			return err
		}
	}
	return fmt.Errorf("its completion says: %v", c.Status)
}

func (d *datagramFlows) Receive(each func(flow int, payload []byte)) error {
	// A software device reads only a few packets at each poll, and those may be another test's.
	const emptyPolls = 2
	for taken, empty := 0, 0; taken < 2*receiveSlots && empty < emptyPolls; {
		n, err := d.arrived.Poll(d.completions[:])
		for _, c := range d.completions[:n] {
			if err = cmp.Or(err, d.check(c)); err == nil {
				slot := int(c.ID)
				each(slot/FlowDepth, d.slot(slot)[min(verbs.GRHLen, c.Length):c.Length])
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

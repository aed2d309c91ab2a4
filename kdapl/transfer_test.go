package kdapl

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func TestTransfers(t *testing.T) { transfers(newRig(t)) }

func transfers(r *rig) {
	t := r.T
	a, b := r.pair()
	source, inbox, target, back := r.memory("0123456789"), r.blank(8), r.blank(8), r.blank(6)
	pieces := []Segment{{source, 7, 3}, {source, 0, 2}}
	r.must(b.PostRecv([]Segment{{inbox, 4, 4}, {inbox, 0, 4}}, 1))
	r.must(a.PostWrite(pieces, remoteOf(target), 2, Suppress))
	r.must(a.PostRead(all(back), remoteOf(target), 3, 0))
	r.must(a.PostSend(pieces, 4, BarrierFence))

	event := r.completes(a.RequestEVD, 3, DTOSuccess)
	testenv.Equal(t, "the Read's event", event.EP == a.EP && event.Op == OpRead && event.Length == 6, true)
	testenv.Equal(t, "the length sent", r.completes(a.RequestEVD, 4, DTOSuccess).Length, 5)
	testenv.Equal(t, "the length received", r.completes(b.RecvEVD, 1, DTOSuccess).Length, 5)
	testenv.Equal(t, "the memory", string(inbox.Bytes())+string(target.Bytes())+string(back.Bytes()), "1...7890"+"78901..."+"78901.")
	testenv.Equal(t, "being idle", must(a.EP.Query()).RequestIdle, true)

	r.must(a.PostWrite(all(r.memory("abcdefg!")), remoteOf(target), 5, 0))
	r.must(b.AwaitByte(r.ctx, target, 7, '!'))
	testenv.Equal(t, "the memory", string(target.Bytes()), "abcdefg!")
	r.must(a.Disconnect(Abrupt))
	r.gives(0x80070033, b.AwaitByte(r.ctx, target, 7, '?'), "the peer disconnected")
}

func TestPostsAreChecked(t *testing.T) {
	r := newRig(t)
	a, _ := r.pair()
	good, freed := r.blank(8), r.blank(8)
	r.must(freed.Free())
	foreign := must(must(r.ia.CreatePZ()).ShareLMR(good, AllPrivileges))
	locked := must(r.pz.ShareLMR(good, 0))
	for op, post := range []func([]Segment) error{
		func(local []Segment) error { return a.PostSend(local, 0, 0) },
		func(local []Segment) error { return a.PostRecv(local, 0) },
		func(local []Segment) error { return a.PostRead(local, remoteOf(good), 0, 0) },
		func(local []Segment) error { return a.PostWrite(local, remoteOf(good), 0, 0) },
	} {
		r.gives(0x800b0057+Code(op), post(all(locked)))
		r.gives(0x800c005b+Code(op), post(all(foreign)))
		r.gives(0x8005000d, post([]Segment{{LMR: freed}}))
		r.gives(0x8005000d, post([]Segment{{}}))
		r.gives(0x80080000, post([]Segment{{good, 1, 8}}))
		r.gives(0x80080000, post([]Segment{{good, -1, 1}}))
		r.gives(0x80060025, post(make([]Segment, 5)))
	}
	r.gives(0x80080000, a.PostWrite(all(r.blank(9)), remoteOf(good), 0, 0))
	r.gives(0x80060000, a.PostSend(nil, 0, 0x2))
	r.gives(0x80080000, errorOf(r.pz.CreateLMR(0, LocalRead)))
	r.gives(0x80030002, errorOf(r.pz.CreateLMR(1<<62, LocalRead)))
	r.gives(0x80060029, errorOf(r.ia.CreateEP(EPConfig{Attr: &EPAttr{Segments: 33}})), "Segments is 33")
}

func TestFailedDTOBreaksTheConnection(t *testing.T) {
	r := newRig(t)
	a, b := r.pair()
	r.must(a.PostRecv(nil, 1))
	r.must(a.PostRead(all(r.blank(8)), remoteOf(must(r.pz.CreateLMR(8, RemoteWrite))), 2, Suppress))
	testenv.Fails(t, r.completes(a.RequestEVD, 2, DTORemoteAccess).Err, unix.EPROTO)
	r.completes(a.RecvEVD, 1, DTOFlushed)
	r.expect(a.ConnectEVD, ConnectionBroken)
	r.expect(b.ConnectEVD, ConnectionBroken)
	r.must(a.PostSend(nil, 3, 0))
	r.completes(a.RequestEVD, 3, DTOFlushed)
}

func TestQueuesWithNoEVD(t *testing.T) {
	r := newRig(t)
	a, b := r.end(func(c *EPConfig) { c.RecvEVD, c.RequestEVD = nil, nil }), r.end()
	r.connect(a, b)
	for cookie := range uint64(200) {
		r.must(b.PostRecv(nil, cookie))
		r.must(a.PostSend(nil, 0, 0))
		r.completes(b.RecvEVD, cookie, DTOSuccess)
	}
}

func TestRMR(t *testing.T) { rmrs(newRig(t)) }

func rmrs(r *rig) {
	t := r.T
	if !must(r.ia.Query()).HasRMRs {
		t.Skip("the device has no memory windows")
	}
	a, b := r.pair()
	lmr, sink, rmr := must(r.pz.CreateLMR(10, LocalRead)), r.blank(4), must(r.pz.CreateRMR())
	copy(lmr.Bytes(), "0123456789")
	bind := func(local Segment, privileges Privileges) RemoteSegment {
		remote := must(rmr.Bind(b.EP, local, privileges, 9, 0))
		event := r.expect(b.RequestEVD, RMRBindCompletion)
		testenv.Equal(t, "the bind's event", event.RMR == rmr && event.Cookie == 9 && event.Status == DTOSuccess, true)
		return remote
	}
	r.gives(0x80060025, errorOf(rmr.Bind(b.EP, Segment{lmr, 8, 4}, RemoteRead, 0, 0)))
	r.gives(0x800b0000, errorOf(rmr.Bind(b.EP, Segment{lmr, 0, 4}, RemoteWrite, 0, 0)))
	r.gives(0x80060027, errorOf(must(must(r.ia.CreatePZ()).CreateRMR()).Bind(b.EP, Segment{}, 0, 0, 0)))

	first, second := bind(Segment{lmr, 0, 4}, RemoteRead), bind(Segment{lmr, 5, 4}, RemoteRead)
	testenv.Equal(t, "the RMR", must(rmr.Query()).Remote, second)
	r.gives(0x80070000, lmr.Free())
	r.must(a.PostRead(all(sink), second, 1, 0))
	r.completes(a.RequestEVD, 1, DTOSuccess)
	testenv.Equal(t, "what was read", string(sink.Bytes()), "5678")
	bind(Segment{}, 0)
	testenv.Equal(t, "the RMR", must(rmr.Query()), RMRInfo{PZ: r.pz})
	r.must(a.PostRead(all(sink), first, 2, 0))
	r.completes(a.RequestEVD, 2, DTORemoteAccess)
	r.must(lmr.Free())
}

func TestSuppressedUnbindRevokesAtOnce(t *testing.T) {
	r := newRig(t)
	a, b := r.end(), r.end(func(c *EPConfig) { c.RequestEVD = nil })
	r.connect(a, b)
	lmr, rmr := r.blank(4), must(r.pz.CreateRMR())
	remote := must(rmr.Bind(b.EP, all(lmr)[0], RemoteRead, 0, Suppress))
	must(rmr.Bind(b.EP, Segment{}, 0, 0, Suppress))
	r.must(a.PostRead(all(r.blank(4)), remote, 1, 0))
	r.completes(a.RequestEVD, 1, DTORemoteAccess)
	r.must(lmr.Free())
}

func TestSuppressedRequestIsNotMissed(t *testing.T) {
	r := newRig(t)
	a, b := r.pair()
	r.must(b.PostRecv(nil, 1))
	r.must(a.PostSend(nil, 0, Suppress))
	r.completes(b.RecvEVD, 1, DTOSuccess)
	r.must(a.Free())
	r.empty(a.RequestEVD)
	r.empty(must(r.ia.Query()).AsyncEVD)
}

// A plain device has no optional features.
type plain struct{ verbs.Device }

func (p plain) Info() verbs.DeviceInfo {
	info := p.Device.Info()
	info.Features, info.Limits.ReadSGEs = 0, 1
	return info
}

func TestWhatADeviceLacksIsNamed(t *testing.T) {
	r := rigOn(t, plain{iwarp.New(iwarp.Config{})}, IAConfig{})
	r.gives(0x8fff0000, errorOf(r.pz.CreateRMR()), "adapter lo cannot create an RMR: device iwarp0 lacks memory-windows")
	testenv.Fails(t, errorOf(r.pz.CreateSRQ(SRQAttr{RecvDTOs: 1, Segments: 1})), unix.EOPNOTSUPP, "cannot create an SRQ")
	a, _ := r.pair()
	r.gives(0x8fff0000, a.PostWriteImmediate(nil, RemoteSegment{}, [4]byte{}, 0, 0), "adapter lo cannot take the RDMA Write with Immediate")
	r.gives(0x80090000, a.PostRead(make([]Segment, 2), RemoteSegment{}, 0, 0), "adapter lo cannot do an RDMA Read of 2 segments")
}

func TestSRQ(t *testing.T) { srqs(newRig(t)) }

func srqs(r *rig) {
	t := r.T
	if !must(r.ia.Query()).HasSRQs {
		t.Skip("the device has no shared receive queues")
	}
	srq, shared, inbox := must(r.pz.CreateSRQ(SRQAttr{RecvDTOs: 3, Segments: 1, LowWatermark: 2})), r.evd(8, EVDDTO), r.blank(3)
	r.must(srq.Resize(2))
	for i := range 3 {
		if i == 2 {
			r.gives(0x80030002, srq.PostRecv(nil, 0))
			r.gives(0x80060025, srq.Resize(1))
			r.must(srq.Resize(3))
		}
		r.must(srq.PostRecv([]Segment{{inbox, i, 1}}, uint64(i)))
	}
	r.gives(0x80050016, errorOf(r.ia.CreateEP(EPConfig{PZ: r.pz, SRQ: srq})))
	async := must(r.ia.Query()).AsyncEVD
	for i, text := range []string{"x", "y", "z"} {
		a, b := r.end(), r.end(func(c *EPConfig) { c.SRQ, c.RecvEVD = srq, shared })
		r.connect(a, b)
		r.gives(0x80070056, b.PostRecv(nil, 0))
		r.gives(0x80070056, srq.Free())
		r.must(a.PostSend(all(r.memory(text)), 0, 0))
		testenv.Equal(t, "the EP", r.completes(shared, uint64(i), DTOSuccess).EP, b.EP)
		testenv.Equal(t, "the receives left", must(srq.Query()).Outstanding, 2-i)
		if i == 1 {
			testenv.Equal(t, "the SRQ", r.expect(async, SRQLowWatermark).SRQ, srq)
		}
		r.empty(async)
		r.must(b.Free())
	}
	testenv.Equal(t, "the memory", string(inbox.Bytes()), "xyz")
	r.must(srq.Free())
}

func TestPostingAndWaitingAllocateNothing(t *testing.T) {
	testenv.NeedExactAllocations(t)
	r := newRig(t)
	a, b := r.pair()
	out, in := all(r.blank(64)), all(r.blank(64))
	testenv.Equal(t, "the allocations", testing.AllocsPerRun(1000, func() {
		_, _ = b.RecvEVD.Dequeue()
		if b.PostRecv(in, 0) != nil || a.PostSend(out, 0, 0) != nil ||
			must(a.RequestEVD.Wait(r.ctx)).Length+must(b.RecvEVD.Wait(r.ctx)).Length != 128 {
			t.Error("a message was lost")
		}
	}), 0)
}

package verbstest

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// everyOpcode posts every value. Each works or is refused, and the QP is none the worse.
func everyOpcode(s *suite) {
	a, b := s.newPair()
	local := a.register(slotSize, allAccess)
	for value := range math.MaxUint8 + 1 {
		op := verbs.Opcode(value)
		request := verbs.SendRequest{Op: op, Local: []verbs.SGE{local.part(0, provider.AtomicLen)}}
		switch row := provider.Op(op); {
		case !row.IsPostable():
			a.cannotPost(request, unix.EINVAL)
		case !s.info.Features.Has(row.Needs):
			a.cannotPost(request, unix.EOPNOTSUPP)
		case op == verbs.OpSendInvalidate && !s.info.Features.Has(verbs.Invalidation): // only another device has a key for it
		default:
			a.performs(op, b)
		}
	}
	a.tell(b)
	a.expectNothing()
	b.expectNothing()
}

func (e *end) cannotPost(request verbs.SendRequest, want error) {
	e.Helper()
	n, err := e.qp.PostSend([]verbs.SendRequest{request})
	testenv.Fails(e, err, want)
	testenv.Equal(e, "the number posted of "+request.Op.String(), n, 0)
}

// performs does op, and checks that it has the effects that its row promises.
func (e *end) performs(op verbs.Opcode, peer *end) {
	row := provider.Op(op)
	local, remote := e.register(slotSize, allAccess).filled(1), peer.register(slotSize, allAccess).filled(2)
	request := verbs.SendRequest{Op: op, Local: local.all(), Remote: remote.Remote(), Immediate: [4]byte{1, 2, 3, 4}}
	switch op {
	case verbs.OpSend, verbs.OpWrite, verbs.OpWriteImmediate, verbs.OpSendImmediate, verbs.OpRead:
	case verbs.OpCompareSwap, verbs.OpFetchAdd: // with which the word stays as it is
		local.bytes, remote = local.bytes[:provider.AtomicLen], peer.register(provider.AtomicLen, verbs.LocalWrite|verbs.RemoteAtomic).filled(2)
		request.Local, request.Remote = local.all(), remote.Remote()
	case verbs.OpSendInvalidate:
		request.Remote = peer.newValidSlot().remote
	case verbs.OpReadInvalidate:
		sink := e.newValidSlot()
		local.bytes, request.Local = sink.local.Bytes, []verbs.SGE{{Bytes: sink.local.Bytes, Key: sink.remote.Key}}
	case verbs.OpFastRegister:
		request = e.newFastSlot().open(allAccess)
	case verbs.OpBind:
		request = e.newWindowSlot().open(verbs.RemoteRead)
	case verbs.OpInvalidate:
		request = e.newValidSlot().invalidate()
	case verbs.OpRecv:
		fallthrough
	default:
		e.Fatalf("the suite has no request for %v", op)
	}

	if row.UsesReceive {
		peer.postRecv(1, remote.all()...)
	}
	e.do(request)
	if row.UsesReceive {
		c := peer.expect(1, verbs.Success)
		testenv.Equal(e, "having immediate data after "+op.String(), [3]bool{c.HasImmediate, c.SendImmediate, c.Immediate == request.Immediate},
			[3]bool{op == verbs.OpWriteImmediate, op == verbs.OpSendImmediate, row.HasImmediate})
	}
	if row.GrantsKey {
		peer.do(verbs.SendRequest{Op: verbs.OpRead, Local: remote.all(), Remote: request.Remote})
		e.sameBytes(remote.bytes, request.Local[0].Bytes)
	}
	if row.IsTransfer {
		e.tell(peer)
		e.sameBytes(local.bytes, remote.bytes)
	}
}

// newValidSlot returns a key of whichever kind the device can invalidate.
func (e *end) newValidSlot() *slot {
	create := e.newWindowSlot
	if e.info.Features.Has(verbs.FastRegistration) {
		create = e.newFastSlot
	}
	k := create()
	e.do(k.open(allAccess))
	return k
}

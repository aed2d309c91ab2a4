package verbstest

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func failureCases() []testCase {
	return []testCase{
		{name: "RemoteAccess", run: remoteAccess},
		{name: "LocalAccess", run: localAccess},
		{name: "ReceiveWithoutTheRight", run: receiveWithoutTheRight},
		{name: "SendTooLong", run: sendTooLong},
		{name: "ErrorFlushesWhatFollows", run: errorFlushesWhatFollows},
	}
}

// expectFailure waits for work id to fail, which must end the QP.
func (e *end) expectFailure(id uint64) {
	e.Helper()
	if c := e.wait(); c.ID != id || c.Status == verbs.Success {
		e.Fatalf("got %+v, want work %d to fail", c, id)
	}
	_ = e.ended()
}

// refuses checks that work fails, even when it is unsignalled.
func (e *end) refuses(request verbs.SendRequest) {
	e.Helper()
	request.ID, request.Flags = 99, verbs.Unsignaled
	e.post(request)
	e.expectFailure(99)
}

func (e *end) cannotRead(source verbs.Remote, length int) {
	e.Helper()
	sink := e.register(length, allAccess)
	e.post(verbs.SendRequest{ID: 99, Op: verbs.OpRead, Local: sink.all(), Remote: source})
	e.expectFailure(99)
	e.untouched(sink.bytes)
}

// cannotWrite expects no status, because on iWARP a Write completes before the peer has seen it.
func (e *end) cannotWrite(owner *end, target verbs.Remote, length int) {
	e.Helper()
	e.post(verbs.SendRequest{Op: verbs.OpWrite, Local: e.register(length, 0).filled(1).all(), Remote: target})
	e.waitToFail()
	owner.waitToFail()
}

// waitToFail takes completions until the QP has ended, which a device may notice in no other way.
func (e *end) waitToFail() {
	e.Helper()
	e.postRecv(0)
	for e.wait().Status == verbs.Success {
		continue
	}
	_ = e.ended()
}

func remoteAccess(s *suite) {
	const size = 64
	for _, c := range []struct {
		name   string
		access verbs.Access
		aim    func(owner *end, m memory) verbs.Remote
	}{
		{"NoRight", verbs.LocalWrite, func(_ *end, m memory) verbs.Remote { return m.Remote() }},
		{"PastTheEnd", allAccess, func(_ *end, m memory) verbs.Remote { return m.Remote().Add(1) }},
		{"BeforeTheStart", allAccess, func(_ *end, m memory) verbs.Remote { return m.Remote().Add(-1) }},
		{"AddressWraps", allAccess, func(_ *end, m memory) verbs.Remote {
			return verbs.Remote{Addr: math.MaxUint64 - 1, Key: m.Remote().Key}
		}},
		{"WrongTag", allAccess, func(_ *end, m memory) verbs.Remote {
			return verbs.Remote{Addr: m.Remote().Addr, Key: m.Remote().Key.Next()}
		}},
		{"ClosedRegion", 0, func(owner *end, m memory) verbs.Remote {
			mr, err := owner.pd.Register(m.bytes, allAccess)
			owner.must(err)
			defer func() { owner.must(mr.Close()) }()
			return mr.Remote()
		}},
		{"OtherPD", 0, func(owner *end, m memory) verbs.Remote {
			mr, err := owner.newPD().Register(m.bytes, allAccess)
			owner.must(err)
			testenv.CloseLater(owner, mr)
			return mr.Remote()
		}},
	} {
		s.each("Write/"+c.name, func(s *suite) {
			owner, peer := s.newPair()
			m := owner.register(size, c.access)
			peer.cannotWrite(owner, c.aim(owner, m), size)
			s.untouched(m.bytes)
		})
		s.each("Read/"+c.name, func(s *suite) {
			owner, peer := s.newPair()
			peer.cannotRead(c.aim(owner, owner.register(size, c.access).filled(1)), size)
		})
	}
}

func localAccess(s *suite) {
	for name, spoil := range map[string]func(*end) (verbs.Opcode, verbs.SGE){
		"WrongKey": func(e *end) (verbs.Opcode, verbs.SGE) {
			m := e.register(8, allAccess)
			return verbs.OpWrite, verbs.SGE{Bytes: m.bytes, Key: m.LocalKey() ^ 0x40000000}
		},
		"OutsideTheRegion": func(e *end) (verbs.Opcode, verbs.SGE) {
			return verbs.OpWrite, verbs.SGE{Bytes: e.alloc(8), Key: e.register(8, allAccess).LocalKey()}
		},
		"ReadWithoutTheRight": func(e *end) (verbs.Opcode, verbs.SGE) {
			return verbs.OpRead, e.register(8, 0).part(0, 8)
		},
	} {
		s.each(name, func(s *suite) {
			a, b := s.newPair()
			op, sge := spoil(a)
			a.post(verbs.SendRequest{ID: 1, Op: op, Local: []verbs.SGE{sge}, Remote: b.register(8, allAccess).Remote()})
			if c := a.wait(); c.Status != verbs.LocalProtectionError && c.Status != verbs.LocalOperationError {
				s.Fatalf("got %+v, want a local error", c)
			}
			testenv.Fails(s, a.ended(), unix.EPROTO)
			_ = b.ended()
		})
	}
}

func receiveWithoutTheRight(s *suite) {
	a, b := s.newPair()
	inbox := b.register(8, 0)
	b.postRecv(1, inbox.all()...)
	a.post(verbs.SendRequest{Op: verbs.OpSend, Local: a.register(8, 0).filled(1).all()})
	b.expectFailure(1)
	s.untouched(inbox.bytes)
}

func sendTooLong(s *suite) {
	a, b := s.newPair()
	inbox := b.register(32, verbs.LocalWrite)
	b.postRecv(1, inbox.part(0, 16))
	b.postRecv(2)
	a.post(verbs.SendRequest{Op: verbs.OpSend, Local: a.register(17, 0).filled(1).all()})
	b.expect(1, verbs.LocalLengthError)
	b.expect(2, verbs.Flushed)
	s.untouched(inbox.bytes[16:])
	a.waitToFail()
}

func errorFlushesWhatFollows(s *suite) {
	a, b := s.newPair()
	local, remote := a.register(8, allAccess), b.register(8, allAccess)
	good := verbs.SendRequest{ID: 1, Op: verbs.OpRead, Local: local.all(), Remote: remote.Remote()}
	bad := verbs.SendRequest{ID: 2, Op: verbs.OpSend, Local: []verbs.SGE{{Bytes: local.bytes, Key: local.LocalKey() ^ 0x40000000}}}
	a.post(good, bad, verbs.SendRequest{ID: 3, Op: verbs.OpSend, Flags: verbs.Unsignaled})
	a.expect(1, verbs.Success)
	a.expectFailure(2)
	a.expect(3, verbs.Flushed)
}

package verbstest

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func keyCases() []testCase {
	const (
		fast    = verbs.FastRegistration | verbs.Invalidation
		windows = verbs.MemoryWindows | verbs.Invalidation
	)
	cases := []testCase{
		{name: "FastRegistration/TooLarge", needs: fast, run: fastRegistrationTooLarge},
		{name: "FastRegistration/InvalidateTwice", needs: fast, run: invalidateTwice},
		{name: "FastRegistration/ReadInvalidate", needs: fast | verbs.ReadInvalidation, run: readInvalidate},
		{name: "Window/KeepsItsRegionOpen", needs: windows, run: windowKeepsItsRegionOpen},
		{name: "Window/OutlivesItsQP", needs: windows, run: windowOutlivesItsQP},
		{name: "Window/NeedsABindableRegion", needs: windows, run: windowNeedsABindableRegion},
		{name: "Window/ServesOneConnection", needs: windows, run: windowServesOneConnection},
		{name: "RegionIsNeverInvalidated", needs: verbs.Invalidation, run: regionIsNeverInvalidated},
		{name: "LocalDMAKey", needs: verbs.LocalDMAKey, run: localDMAKey},
	}
	for _, kind := range []struct {
		name  string
		needs verbs.Features
		make  func(*end) *slot
	}{{"FastRegistration", fast, (*end).newFastSlot}, {"Window", windows, (*end).newWindowSlot}} {
		for _, c := range []struct {
			name string
			run  func(owner, peer *end, slot *slot)
		}{
			{"EveryTag", everyTag}, {"LocalInvalidation", localInvalidation}, {"RemoteInvalidation", remoteInvalidation},
			{"OldTag", oldTag}, {"Bounds", slotBounds}, {"Rights", slotRights}, {"StillValid", stillValid},
		} {
			cases = append(cases, testCase{name: kind.name + "/" + c.name, needs: kind.needs, run: func(s *suite) {
				owner, peer := s.newPair()
				c.run(owner, peer, kind.make(owner))
			}})
		}
	}
	return cases
}

// A slot is a fast-registration region or a window, over the middle of a buffer.
type slot struct {
	op     verbs.Opcode
	local  verbs.SGE
	remote verbs.Remote // with the latest key
}

const slotSize = 64

func (e *end) newFastSlot() *slot {
	b := e.alloc(3 * slotSize)
	keys, err := e.pd.CreateFastMR(slotSize)
	e.must(err)
	testenv.CloseLater(e, keys)
	return &slot{
		op: verbs.OpFastRegister, local: verbs.SGE{Bytes: b[slotSize : 2*slotSize]},
		remote: verbs.Remote{Addr: 0x7000 + slotSize, Key: keys.Key()},
	}
}

func (e *end) newWindowSlot() *slot {
	return e.newWindowOver(e.register(3*slotSize, verbs.LocalWrite|verbs.Bindable))
}

func (e *end) newWindowOver(m memory) *slot {
	keys, err := e.pd.CreateWindow()
	e.must(err)
	testenv.CloseLater(e, keys)
	return &slot{
		op: verbs.OpBind, local: m.part(slotSize, 2*slotSize),
		remote: verbs.Remote{Addr: m.Remote().Addr + slotSize, Key: keys.Key()},
	}
}

// open returns the work that makes the next key valid.
func (k *slot) open(access verbs.Access) verbs.SendRequest {
	k.remote.Key = k.remote.Key.Next()
	return verbs.SendRequest{Op: k.op, Local: []verbs.SGE{k.local}, Remote: k.remote, Access: access}
}

func (k *slot) invalidate() verbs.SendRequest {
	return verbs.SendRequest{Op: verbs.OpInvalidate, Remote: k.remote}
}

func everyTag(owner, peer *end, slot *slot) {
	source := peer.register(slotSize, 0)
	for round := range 300 {
		owner.do(slot.open(allAccess))
		peer.do(verbs.SendRequest{Op: verbs.OpWrite, Local: source.filled(byte(round)).all(), Remote: slot.remote})
		peer.tell(owner)
		owner.sameBytes(slot.local.Bytes, source.bytes)
		owner.do(slot.invalidate())
	}
}

func localInvalidation(owner, peer *end, slot *slot) {
	owner.do(slot.open(allAccess))
	owner.do(slot.invalidate())
	peer.cannotRead(slot.remote, 1)
}

func remoteInvalidation(owner, peer *end, slot *slot) {
	for range 2 { // the second open shows that the first key is gone
		owner.do(slot.open(allAccess))
		owner.postRecv(1)
		peer.do(verbs.SendRequest{Op: verbs.OpSendInvalidate, Remote: slot.remote})
		testenv.Equal(owner, "the invalidated key", owner.expect(1, verbs.Success).Invalidated, slot.remote.Key)
	}
	peer.cannotRead(slot.remote, 1)
}

func oldTag(owner, peer *end, slot *slot) {
	owner.do(slot.open(allAccess))
	old := slot.remote
	owner.do(slot.invalidate())
	owner.do(slot.open(allAccess))
	peer.cannotRead(old, 1)
}

func slotBounds(owner, peer *end, slot *slot) {
	owner.do(slot.open(allAccess))
	peer.do(verbs.SendRequest{Op: verbs.OpRead, Local: peer.register(slotSize, allAccess).all(), Remote: slot.remote})
	peer.cannotRead(slot.remote.Add(1), slotSize)
}

func slotRights(owner, peer *end, slot *slot) {
	owner.do(slot.open(verbs.RemoteRead))
	peer.cannotWrite(owner, slot.remote, slotSize)
	owner.untouched(slot.local.Bytes)
}

func stillValid(owner, _ *end, slot *slot) {
	owner.do(slot.open(allAccess))
	owner.refuses(slot.open(allAccess))
}

func fastRegistrationTooLarge(s *suite) {
	owner, _ := s.newPair()
	slot := owner.newFastSlot()
	slot.local.Bytes = s.alloc(slotSize + 1)
	owner.refuses(slot.open(allAccess))
}

func invalidateTwice(s *suite) {
	owner, peer := s.newPair()
	slot := owner.newFastSlot()
	owner.do(slot.invalidate())
	owner.do(slot.open(allAccess))
	owner.do(slot.invalidate())
	owner.do(slot.invalidate())
	owner.tell(peer)
}

func readInvalidate(s *suite) {
	owner, peer := s.newPair()
	slot, source := owner.newFastSlot(), peer.register(slotSize, verbs.RemoteRead).filled(1)
	peer.tell(owner)
	owner.do(slot.open(allAccess))
	sink := []verbs.SGE{{Bytes: slot.local.Bytes, Key: slot.remote.Key}}
	owner.do(verbs.SendRequest{Op: verbs.OpReadInvalidate, Local: sink, Remote: source.Remote()})
	s.sameBytes(slot.local.Bytes, source.bytes)
	peer.cannotRead(slot.remote, 1)
}

func windowKeepsItsRegionOpen(s *suite) {
	owner, _ := s.newPair()
	region := owner.register(3*slotSize, verbs.LocalWrite|verbs.Bindable)
	owner.do(owner.newWindowOver(region).open(allAccess))
	testenv.Fails(s, region.Close(), unix.EBUSY)
}

func windowOutlivesItsQP(s *suite) {
	owner := &end{suite: s, pd: s.newPD(), cq: s.newCQ(depth)}
	var err error
	owner.qp, err = s.Device.CreateQP(verbs.QPConfig{PD: owner.pd, SendCQ: owner.cq, RecvCQ: owner.cq, SendDepth: 1})
	s.must(err)
	s.connect(owner, s.newEnd(), verbs.ConnParams{})
	owner.do(owner.newWindowSlot().open(allAccess))
	s.must(owner.qp.Close())
}

func windowNeedsABindableRegion(s *suite) {
	owner, _ := s.newPair()
	owner.refuses(owner.newWindowOver(owner.register(3*slotSize, allAccess)).open(allAccess))
}

func windowServesOneConnection(s *suite) {
	owner, _ := s.newPair()
	sibling, stranger := s.newEndOn(owner.pd, s.newCQ(depth), nil), s.newEnd()
	s.connect(stranger, sibling, verbs.ConnParams{})
	slot := owner.newWindowSlot()
	owner.do(slot.open(allAccess))
	stranger.cannotRead(slot.remote, 1)
}

func regionIsNeverInvalidated(s *suite) {
	s.each("Locally", func(s *suite) {
		owner, _ := s.newPair()
		owner.refuses(verbs.SendRequest{Op: verbs.OpInvalidate, Remote: owner.register(8, allAccess).Remote()})
	})
	s.each("ByThePeer", func(s *suite) {
		owner, peer := s.newPair()
		owner.postRecv(1)
		peer.post(verbs.SendRequest{Op: verbs.OpSendInvalidate, Remote: owner.register(8, allAccess).Remote()})
		owner.expectFailure(1)
	})
}

func localDMAKey(s *suite) {
	a, b := s.newPair()
	key, err := a.pd.LocalDMAKey()
	s.must(err)
	source, target := memory{bytes: s.alloc(64)}.filled(1), b.register(64, allAccess)
	a.do(verbs.SendRequest{Op: verbs.OpWrite, Local: []verbs.SGE{{Bytes: source.bytes, Key: key}}, Remote: target.Remote()})
	a.tell(b)
	s.sameBytes(target.bytes, source.bytes)
	b.cannotRead(verbs.Remote{Key: key}, 1)
}

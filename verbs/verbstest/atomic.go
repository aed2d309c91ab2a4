package verbstest

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func atomicCases() []testCase {
	return []testCase{
		{name: "Atomics", needs: verbs.Atomics, run: atomics},
		{name: "AtomicsRefused", needs: verbs.Atomics, run: atomicsRefused},
	}
}

// More are posted than may be in flight.
func atomics(s *suite) {
	a, b := s.newPair()
	found, word := a.register(8*8, verbs.LocalWrite), b.register(16, verbs.LocalWrite|verbs.RemoteAtomic)
	steps := []struct {
		op                     verbs.Opcode
		compareAdd, swap, want uint64
	}{
		{verbs.OpFetchAdd, 1 << 40, 9, 0}, {verbs.OpFetchAdd, 2, 0, 1 << 40}, {verbs.OpCompareSwap, 2, 7, 1<<40 + 2},
		{verbs.OpCompareSwap, 1<<40 + 2, 7, 1<<40 + 2}, {verbs.OpFetchAdd, 1<<64 - 1, 0, 7}, {verbs.OpFetchAdd, 0, 0, 6},
	}
	for i, step := range steps {
		a.post(verbs.SendRequest{
			ID: uint64(i), Op: step.op, CompareAdd: step.compareAdd, Swap: step.swap, Local: []verbs.SGE{found.part(8*i, 8*i+8)}, Remote: word.Remote().Add(8),
		})
	}
	for i, step := range steps {
		a.expect(uint64(i), verbs.Success)
		testenv.Equal(s, "what "+step.op.String()+" found", binary.NativeEndian.Uint64(found.bytes[8*i:]), step.want)
	}
	a.tell(b)
	s.sameBytes(word.bytes, binary.NativeEndian.AppendUint64(make([]byte, 8), 6))
	a.cannotPost(verbs.SendRequest{Op: verbs.OpFetchAdd, Local: found.all(), Remote: word.Remote()}, unix.EINVAL)
}

func atomicsRefused(s *suite) {
	for name, c := range map[string]struct {
		access verbs.Access
		offset int
		status verbs.Status
	}{
		"NoRight":   {allAccess, 0, verbs.RemoteAccessError},
		"Bounds":    {allAccess | verbs.RemoteAtomic, 16, verbs.RemoteAccessError},
		"Alignment": {allAccess | verbs.RemoteAtomic, 4, verbs.RemoteInvalidRequest},
	} {
		s.each(name, func(s *suite) {
			a, b := s.newPair()
			word := b.register(16, c.access)
			a.post(verbs.SendRequest{Op: verbs.OpFetchAdd, CompareAdd: 1, Local: a.register(8, verbs.LocalWrite).all(), Remote: word.Remote().Add(c.offset)})
			a.expect(0, c.status)
			_ = b.ended()
			s.untouched(word.bytes)
		})
	}
}

package verbstest

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func transferCases() []testCase {
	return []testCase{
		{name: "Sizes", run: sizes},
		{name: "EmptyMessages", run: emptyMessages},
		{name: "ScatterGather", run: scatterGather},
		{name: "Offsets", run: offsets},
		{name: "CompletionOrder", run: completionOrder},
		{name: "Unsignaled", run: unsignaled},
		{name: "Fence", run: fence},
		{name: "ReadsBeyondORD", run: readsBeyondORD},
		{name: "BothWaysAtOnce", run: bothWaysAtOnce},
		{name: "WriteImmediate", run: writeImmediate},
		{name: "More", run: more},
		{name: "AwaitByte", run: awaitByte},
		{name: "NoAllocation", run: noAllocation},
	}
}

func sizes(s *suite) {
	for _, size := range []int{1, 2, 3, 4, 5, 1023, 1024, 2049, 8191, 65535, 65536, 65537, 4<<20 + 1} {
		s.each(fmt.Sprint(size), func(s *suite) {
			a, b := s.newPair()
			source, back := a.register(size, 0).filled(1), a.register(size, allAccess)
			received, written := b.register(size+1, verbs.LocalWrite), b.register(size, allAccess)

			b.postRecv(7, received.all()...)
			a.do(verbs.SendRequest{Op: verbs.OpWrite, Local: source.all(), Remote: written.Remote()})
			a.do(verbs.SendRequest{Op: verbs.OpSend, Local: source.all()})
			c := b.expect(7, verbs.Success)
			testenv.Equal(s, "the completion", c, verbs.Completion{ID: 7, QP: c.QP, Op: verbs.OpRecv, Length: size})
			s.sameBytes(received.bytes[:size], source.bytes)
			s.untouched(received.bytes[size:])
			s.sameBytes(written.bytes, source.bytes)

			a.post(verbs.SendRequest{ID: 8, Op: verbs.OpRead, Local: back.all(), Remote: written.Remote()})
			testenv.Equal(s, "the length read", a.expect(8, verbs.Success).Length, size)
			s.sameBytes(back.bytes, source.bytes)
		})
	}
}

func writeImmediate(s *suite) {
	a, b := s.newPair()
	source, target := a.register(5000, 0).filled(1), b.register(5000, allAccess)
	write := verbs.SendRequest{Op: verbs.OpWriteImmediate, Local: source.all(), Remote: target.Remote(), Immediate: [4]byte{1, 2, 3, 4}}
	if !s.info.Features.Has(verbs.ImmediateData) {
		_, err := a.qp.PostSend([]verbs.SendRequest{write})
		testenv.Fails(s, err, unix.EOPNOTSUPP, "immediate-data")
		return
	}
	b.postRecv(7)
	a.do(write)
	c := b.expect(7, verbs.Success)
	testenv.Equal(s, "the completion", c, verbs.Completion{ID: 7, QP: c.QP, Op: verbs.OpRecv, Length: 5000, HasImmediate: true, Immediate: write.Immediate})
	s.sameBytes(target.bytes, source.bytes)
}

func more(s *suite) {
	a, b := s.newPair()
	source, target := a.register(64, 0).filled(1), b.register(64, allAccess)
	for i := range 64 {
		a.do(verbs.SendRequest{Op: verbs.OpWrite, Flags: verbs.More, Local: []verbs.SGE{source.part(i, i+1)}, Remote: target.Remote().Add(i)})
	}
	a.tell(b)
	s.sameBytes(target.bytes, source.bytes)
}

func awaitByte(s *suite) {
	a, b := s.newPair()
	for size := 100_000; size < 100_004; size++ {
		source, target := a.register(size, 0).filled(1), b.register(size, allAccess)
		source.bytes[size-1] = 0x5a
		a.post(verbs.SendRequest{ID: 1, Op: verbs.OpWrite, Local: source.all(), Remote: target.Remote()})
		s.must(b.qp.AwaitByte(s.ctx, verbs.ByteWait{At: &target.bytes[size-1], Want: 0x5a, NeverSleep: size%2 == 0}))
		s.sameBytes(target.bytes, source.bytes)
		a.expect(1, verbs.Success)
	}

	never := verbs.ByteWait{At: &b.register(1, allAccess).bytes[0], Want: 1}
	ctx, cancel := context.WithCancelCause(s.ctx)
	go cancel(unix.EINTR)
	testenv.Fails(s, b.qp.AwaitByte(ctx, never), unix.EINTR)
	a.qp.Disconnect()
	testenv.Fails(s, b.qp.AwaitByte(s.ctx, never), unix.ECONNRESET)
}

func emptyMessages(s *suite) {
	a, b := s.newPair()
	target := b.register(8, allAccess)
	a.do(verbs.SendRequest{Op: verbs.OpWrite, Remote: target.Remote()})
	a.do(verbs.SendRequest{Op: verbs.OpRead, Remote: target.Remote()})
	a.tell(b)
	s.untouched(target.bytes)
}

func scatterGather(s *suite) {
	const size = 200_000
	a, b := s.newPair()
	source, inbox, target := a.register(size, 0).filled(1), b.register(size, allAccess), b.register(size, allAccess)
	gathered := []verbs.SGE{source.part(100_000, size), source.part(0, 1), source.part(1, 70_000), source.part(70_000, 100_000)}
	message := slices.Concat(source.bytes[100_000:], source.bytes[:100_000])

	b.postRecv(1, inbox.part(150_001, size), inbox.part(3, 150_001), inbox.part(0, 3))
	a.do(verbs.SendRequest{Op: verbs.OpWrite, Local: gathered, Remote: target.Remote()})
	a.do(verbs.SendRequest{Op: verbs.OpSend, Local: gathered})
	b.expect(1, verbs.Success)
	s.sameBytes(slices.Concat(inbox.bytes[150_001:], inbox.bytes[3:150_001], inbox.bytes[:3]), message)
	s.sameBytes(target.bytes, message)

	if s.info.Limits.ReadSGEs >= 2 {
		sink := a.register(size, allAccess)
		a.do(verbs.SendRequest{
			Op: verbs.OpRead, Local: []verbs.SGE{sink.part(9, size), sink.part(0, 9)}, Remote: target.Remote(),
		})
		s.sameBytes(slices.Concat(sink.bytes[9:], sink.bytes[:9]), message)
	}
}

func offsets(s *suite) {
	a, b := s.newPair()
	local, remote := a.register(64, allAccess).filled(1), b.register(64, allAccess)
	a.do(verbs.SendRequest{Op: verbs.OpWrite, Local: []verbs.SGE{local.part(3, 13)}, Remote: remote.Remote().Add(54)})
	a.do(verbs.SendRequest{Op: verbs.OpRead, Local: []verbs.SGE{local.part(40, 45)}, Remote: remote.Remote().Add(59)})
	a.tell(b)
	s.untouched(remote.bytes[:54])
	s.sameBytes(remote.bytes[54:], local.bytes[3:13])
	s.sameBytes(local.bytes[40:45], local.bytes[8:13])
}

func completionOrder(s *suite) {
	a, b := s.newPair()
	sink, small, remote := a.register(1<<20, allAccess), a.register(8, 0), b.register(1<<20, allAccess)
	b.postRecv(1)
	a.post(
		verbs.SendRequest{ID: 1, Op: verbs.OpRead, Local: sink.all(), Remote: remote.Remote()},
		verbs.SendRequest{ID: 2, Op: verbs.OpWrite, Local: small.all(), Remote: b.register(8, allAccess).Remote()},
		verbs.SendRequest{ID: 3, Op: verbs.OpSend},
	)
	for id := range uint64(3) {
		a.expect(id+1, verbs.Success)
	}
}

func unsignaled(s *suite) {
	a, b := s.newPair()
	source, target := a.register(depth, 0).filled(1), b.register(depth, allAccess)
	for round := range uint64(5) { // more work in all than the queue has slots
		requests := make([]verbs.SendRequest, depth)
		for i := range requests {
			requests[i] = verbs.SendRequest{
				Op: verbs.OpWrite, Flags: verbs.Unsignaled,
				Local: []verbs.SGE{source.part(i, i+1)}, Remote: target.Remote().Add(i),
			}
		}
		requests[depth-1].ID, requests[depth-1].Flags = round+1, 0
		a.post(requests...)
		a.expect(round+1, verbs.Success)
	}
	a.tell(b)
	a.expectNothing()
	s.sameBytes(target.bytes, source.bytes)
}

func fence(s *suite) {
	const size = 1 << 20
	a, b := s.newPair()
	from, to, relay := b.register(size, allAccess).filled(1), b.register(size, allAccess), a.register(size, allAccess)
	b.tell(a)
	a.post(
		verbs.SendRequest{Op: verbs.OpRead, Flags: verbs.Unsignaled, Local: relay.all(), Remote: from.Remote()},
		verbs.SendRequest{ID: 1, Op: verbs.OpWrite, Flags: verbs.Fence, Local: relay.all(), Remote: to.Remote()},
	)
	a.expect(1, verbs.Success)
	a.tell(b)
	s.sameBytes(to.bytes, from.bytes)
}

// readsBeyondORD also shows that an end which never waits still answers.
func readsBeyondORD(s *suite) {
	const each = 5000
	a, b := s.newEnd(), s.newEnd()
	sink, source := a.register(depth*each, allAccess), b.register(depth*each, verbs.RemoteRead).filled(1)
	s.connect(a, b, verbs.ConnParams{IRD: 1, ORD: 1})
	requests := make([]verbs.SendRequest, depth)
	for i := range requests {
		requests[i] = verbs.SendRequest{
			ID: uint64(i), Op: verbs.OpRead,
			Local: []verbs.SGE{sink.part(i*each, (i+1)*each)}, Remote: source.Remote().Add(i * each),
		}
	}
	a.post(requests...)
	for id := range uint64(depth) {
		a.expect(id, verbs.Success)
	}
	s.sameBytes(sink.bytes, source.bytes)
}

// bothWaysAtOnce moves more than any socket holds, which hangs an end that stops receiving
// while it cannot send.
func bothWaysAtOnce(s *suite) {
	size := min(12<<20, s.info.Limits.MessageSize)
	var ends [2]*end
	var sources, sinks, targets [2]memory
	ends[0], ends[1] = s.newEnd(), s.newEnd()
	for i, e := range ends {
		sources[i] = e.register(size, verbs.RemoteRead).filled(byte(i))
		sinks[i], targets[i] = e.register(size, allAccess), e.register(size, allAccess)
	}
	s.connect(ends[0], ends[1], verbs.ConnParams{})
	for i, e := range ends {
		e.post(
			verbs.SendRequest{ID: 1, Op: verbs.OpRead, Local: sinks[i].all(), Remote: sources[1-i].Remote()},
			verbs.SendRequest{ID: 2, Op: verbs.OpWrite, Local: sources[i].all(), Remote: targets[1-i].Remote()},
		)
	}
	for _, e := range ends {
		e.expect(1, verbs.Success)
		e.expect(2, verbs.Success)
	}
	for i, e := range ends {
		e.tell(ends[1-i])
		s.sameBytes(sinks[i].bytes, sources[1-i].bytes)
		s.sameBytes(targets[1-i].bytes, sources[i].bytes)
	}
}

func noAllocation(s *suite) {
	testenv.NeedExactAllocations(s)
	a, b := s.newPair()
	local, remote := a.register(100_000, allAccess), b.register(100_000, allAccess)
	receives := []verbs.RecvRequest{{Local: []verbs.SGE{remote.part(0, 64)}}}
	sends := []verbs.SendRequest{
		{Op: verbs.OpWrite, Flags: verbs.Unsignaled, Local: local.all(), Remote: remote.Remote()},
		{Op: verbs.OpRead, Flags: verbs.Unsignaled, Local: local.all(), Remote: remote.Remote()},
		{Op: verbs.OpSend, Flags: verbs.Fence, Local: []verbs.SGE{local.part(0, 64)}},
	}
	out := make([]verbs.Completion, 2)
	allocations := testing.AllocsPerRun(100, func() {
		_, recvErr := b.qp.PostRecv(receives)
		_, sendErr := a.qp.PostSend(sends)
		_, sentErr := a.cq.Wait(s.ctx, out[:1])
		_, gotErr := b.cq.Wait(s.ctx, out[1:])
		if recvErr != nil || sendErr != nil || sentErr != nil || gotErr != nil || out[0].Status|out[1].Status != verbs.Success {
			s.Fatal(recvErr, sendErr, sentErr, gotErr, out)
		}
	})
	testenv.Equal(s, "the allocations in a round", allocations, 0)
}

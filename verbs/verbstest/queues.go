package verbstest

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func queueCases() []testCase {
	return []testCase{
		{name: "SharedCQ", run: sharedCQ},
		{name: "SeparateCQs", run: separateCQs},
		{name: "PollAlone", run: pollAlone},
		{name: "CancelWait", run: cancelWait},
		{name: "CloseEndsWait", run: closeEndsWait},
		{name: "ManyWaiters", run: manyWaiters},
		{name: "FullQueues", run: fullQueues},
		{name: "BadRequests", run: badRequests},
		{name: "EveryOpcode", run: everyOpcode},
		{name: "BadObjects", run: badObjects},
		{name: "ObjectsInUse", run: objectsInUse},
		{name: "SharedReceiveQueue", needs: verbs.SharedReceiveQueue, run: sharedReceiveQueue},
		{name: "GrowCQ", run: growCQ},
		{name: "GrowSRQ", needs: verbs.SharedReceiveQueue, run: growSRQ},
		{name: "SharedReceivesOutliveAQP", needs: verbs.SharedReceiveQueue, run: sharedReceivesOutliveAQP},
	}
}

func sharedCQ(s *suite) {
	for _, count := range []int{2, 12} {
		s.each(fmt.Sprint(count), func(s *suite) {
			pd, cq := s.newPD(), s.newCQ(4*depth)
			due := make(map[uint32]uint64)
			var hub *end
			for id := range uint64(count) {
				hub = s.newEndOn(pd, cq, nil)
				spoke := s.newEnd()
				hub.postRecv(id)
				s.connect(spoke, hub, verbs.ConnParams{})
				spoke.do(verbs.SendRequest{Op: verbs.OpSend})
				due[hub.qp.Number()] = id
			}
			for range count {
				c := hub.wait()
				id, ok := due[c.QP]
				if !ok || c.ID != id || c.Status != verbs.Success {
					s.Fatalf("got %+v while %v were due", c, due)
				}
				delete(due, c.QP)
			}
		})
	}
}

func separateCQs(s *suite) {
	pd, sendCQ, recvCQ := s.newPD(), s.newCQ(depth), s.newCQ(depth)
	qp, err := s.Device.CreateQP(verbs.QPConfig{PD: pd, SendCQ: sendCQ, RecvCQ: recvCQ, SendDepth: 1, RecvDepth: 1})
	s.must(err)
	testenv.CloseLater(s, qp)
	sender, receiver := &end{suite: s, pd: pd, cq: sendCQ, qp: qp}, &end{suite: s, pd: pd, cq: recvCQ, qp: qp}
	peer := s.newEnd()
	s.connect(sender, peer, verbs.ConnParams{})
	for range 10 {
		sender.tell(peer)
		peer.tell(receiver)
	}
	sender.expectNothing()
	receiver.expectNothing()
}

func pollAlone(s *suite) {
	a, b := s.newPair()
	a.expectNothing()
	a.post(verbs.SendRequest{
		ID: 1, Op: verbs.OpRead, Local: a.register(1<<20, allAccess).all(), Remote: b.register(1<<20, allAccess).Remote(),
	})
	out := make([]verbs.Completion, 4)
	for n := 0; n == 0; {
		var err error
		n, err = a.cq.Poll(out)
		s.must(errors.Join(err, s.ctx.Err()))
	}
	testenv.Equal(s, "the completion", out[0], verbs.Completion{ID: 1, QP: a.qp.Number(), Op: verbs.OpRead, Length: 1 << 20})
}

func cancelWait(s *suite) {
	a, b := s.newPair()
	errGaveUp := errors.New("gave up")
	ctx, cancel := context.WithCancelCause(s.ctx)
	go cancel(errGaveUp)
	_, err := a.cq.Wait(ctx, make([]verbs.Completion, 1))
	testenv.Fails(s, err, errGaveUp)
	b.tell(a)
}

func closeEndsWait(s *suite) {
	cq, err := s.Device.CreateCQ(1)
	s.must(err)
	closed := make(chan error)
	go func() { closed <- cq.Close() }()
	_, err = cq.Wait(s.ctx, make([]verbs.Completion, 1))
	testenv.Fails(s, err, unix.EINVAL, "closed")
	s.must(<-closed)
}

func manyWaiters(s *suite) {
	const waiters = 8
	a, b := s.newPair()
	for range 20 {
		results := make(chan error, waiters)
		for range waiters {
			b.postRecv(1)
			go func() {
				_, err := b.cq.Wait(s.ctx, make([]verbs.Completion, 1))
				results <- err
			}()
		}
		for range waiters {
			a.do(verbs.SendRequest{Op: verbs.OpSend})
		}
		for range waiters {
			s.must(<-results)
		}
	}
}

// fullQueues allows for a device that rounds a depth up.
func fullQueues(s *suite) {
	a, b := s.newEndOn(s.newPD(), s.newCQ(16*depth), nil), s.newEnd()
	s.connect(a, b, verbs.ConnParams{})
	n, err := a.qp.PostRecv(make([]verbs.RecvRequest, 4*depth))
	testenv.Fails(s, err, unix.ENOMEM)
	testenv.Equal(s, "having taken the depth", n >= depth, true)

	writes := make([]verbs.SendRequest, 4*depth)
	local, remote := a.register(8, 0), b.register(8, allAccess)
	for i := range writes {
		writes[i] = verbs.SendRequest{ID: uint64(i), Op: verbs.OpWrite, Local: local.all(), Remote: remote.Remote()}
	}
	n, err = a.qp.PostSend(writes)
	testenv.Fails(s, err, unix.ENOMEM)
	testenv.Equal(s, "having taken the depth", n >= depth, true)
	for id := range uint64(n) {
		a.expect(id, verbs.Success)
	}
	a.tell(b)
}

func badRequests(s *suite) {
	a, b := s.newPair()
	local, remote := a.register(8, 0), b.register(8, allAccess)
	tooMany := make([]verbs.SGE, s.info.Limits.SGEs+1)
	for _, bad := range []verbs.SendRequest{{}, {Op: verbs.OpRecv}, {Op: verbs.OpSend, Local: tooMany}} {
		n, err := a.qp.PostSend([]verbs.SendRequest{
			{ID: 1, Op: verbs.OpWrite, Local: local.all(), Remote: remote.Remote()}, bad, {ID: 2, Op: verbs.OpSend},
		})
		testenv.Fails(s, err, unix.EINVAL)
		testenv.Equal(s, "the number posted", n, 1)
		a.expect(1, verbs.Success)
	}
	_, err := a.qp.PostRecv([]verbs.RecvRequest{{Local: tooMany}})
	testenv.Fails(s, err, unix.EINVAL)
	a.tell(b)
}

func badObjects(s *suite) {
	limits, pd, cq := s.info.Limits, s.newPD(), s.newCQ(1)
	for _, config := range []verbs.QPConfig{
		{SendCQ: cq, RecvCQ: cq, SendDepth: 1},
		{PD: pd, SendCQ: cq, SendDepth: 1},
		{PD: pd, SendCQ: cq, RecvCQ: cq},
		{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: limits.QueueDepth + 1},
		{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: 1, RecvDepth: limits.QueueDepth + 1},
		{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: 1, MaxSGEs: limits.SGEs + 1},
	} {
		_, err := s.Device.CreateQP(config)
		testenv.Fails(s, err, unix.EINVAL)
	}
	for _, depth := range []int{0, limits.CQDepth + 1} {
		_, err := s.Device.CreateCQ(depth)
		testenv.Fails(s, err, unix.EINVAL)
	}
	_, err := s.Device.Alloc(0)
	testenv.Fails(s, err, unix.EINVAL)
	_, err = pd.Register(nil, 0)
	testenv.Fails(s, err, unix.EINVAL)
	_, err = pd.Register(s.alloc(8), verbs.RemoteWrite)
	testenv.Fails(s, err, unix.EINVAL)
}

func objectsInUse(s *suite) {
	pd, err := s.Device.CreatePD()
	s.must(err)
	cq, err := s.Device.CreateCQ(4)
	s.must(err)
	qp, err := s.Device.CreateQP(verbs.QPConfig{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: 1, RecvDepth: 1})
	s.must(err)
	mr, err := pd.Register(s.alloc(8), 0)
	s.must(err)

	testenv.Fails(s, cq.Close(), unix.EBUSY)
	s.must(qp.Close())
	testenv.Fails(s, pd.Close(), unix.EBUSY)
	s.must(errors.Join(cq.Close(), mr.Close(), pd.Close()))

	for _, again := range []error{qp.Close(), cq.Close(), mr.Close(), pd.Close()} {
		testenv.Fails(s, again, unix.EINVAL, "closed")
	}
	_, err = qp.PostRecv([]verbs.RecvRequest{{}})
	testenv.Fails(s, err, unix.EINVAL, "closed")
	_, err = pd.Register(s.alloc(8), 0)
	testenv.Fails(s, err, unix.EINVAL, "closed")
}

func sharedReceiveQueue(s *suite) {
	pd := s.newPD()
	srq, err := pd.CreateSRQ(depth, 1)
	s.must(err)
	testenv.CloseLater(s, srq)
	first, second := s.newEndOn(pd, s.newCQ(depth), srq), s.newEndOn(pd, s.newCQ(depth), srq)
	inbox := first.register(3*8, verbs.LocalWrite)
	for i := range 3 {
		_, err = srq.PostRecv([]verbs.RecvRequest{{ID: uint64(i), Local: []verbs.SGE{inbox.part(8*i, 8*i+8)}}})
		s.must(err)
	}
	_, err = first.qp.PostRecv([]verbs.RecvRequest{{}})
	testenv.Fails(s, err, unix.EINVAL, "SRQ")
	testenv.Fails(s, srq.Close(), unix.EBUSY)

	peers := map[*end]*end{first: s.newEnd(), second: s.newEnd()}
	for e, peer := range peers {
		s.connect(peer, e, verbs.ConnParams{})
	}
	deliver := func(to *end, i int) {
		message := peers[to].register(8, 0).filled(byte(i))
		peers[to].do(verbs.SendRequest{Op: verbs.OpSend, Local: message.all()})
		to.expect(uint64(i), verbs.Success)
		s.sameBytes(inbox.bytes[8*i:8*i+8], message.bytes)
	}
	deliver(second, 0)
	deliver(first, 1)
	first.qp.Disconnect()
	first.expectNothing()
	deliver(second, 2)
}

// sharedReceivesOutliveAQP closes QPs that have a completion which nobody took.
func sharedReceivesOutliveAQP(s *suite) {
	pd := s.newPD()
	srq, err := pd.CreateSRQ(2, 1)
	s.must(err)
	testenv.CloseLater(s, srq)
	for range 4 {
		_, err := srq.PostRecv([]verbs.RecvRequest{{}})
		s.must(err)
		e, peer := &end{suite: s, pd: pd, cq: s.newCQ(depth)}, s.newEnd()
		e.qp, err = s.Device.CreateQP(verbs.QPConfig{PD: pd, SendCQ: e.cq, RecvCQ: e.cq, SRQ: srq, SendDepth: 1})
		s.must(err)
		s.connect(peer, e, verbs.ConnParams{})
		peer.do(verbs.SendRequest{Op: verbs.OpSend})
		// The answer to a Read shows that the Send before it has arrived.
		peer.do(verbs.SendRequest{Op: verbs.OpRead, Local: peer.register(1, allAccess).all(), Remote: e.register(1, allAccess).Remote()})
		s.must(e.qp.Close())
	}
}

func (s *suite) mustGrow(err error) {
	if errors.Is(err, unix.EOPNOTSUPP) {
		s.Skip(err)
	}
	s.must(err)
}

func growCQ(s *suite) {
	a, b := s.newEndOn(s.newPD(), s.newCQ(2), nil), s.newEnd()
	s.connect(a, b, verbs.ConnParams{})
	write := verbs.SendRequest{Op: verbs.OpWrite, Remote: b.register(1, allAccess).Remote()}
	a.do(write)
	for write.ID = 0; write.ID < depth; write.ID++ {
		a.post(write)
		if write.ID == 1 {
			s.mustGrow(a.cq.Grow(depth))
		}
	}
	for id := range uint64(depth) {
		a.expect(id, verbs.Success)
	}
}

func growSRQ(s *suite) {
	pd := s.newPD()
	srq, err := pd.CreateSRQ(2, 1)
	s.must(err)
	testenv.CloseLater(s, srq)
	for id := range uint64(depth) {
		if id == 2 {
			s.mustGrow(srq.Grow(depth))
		}
		_, err := srq.PostRecv([]verbs.RecvRequest{{ID: id}})
		s.must(err)
	}
	e, peer := s.newEndOn(pd, s.newCQ(depth), srq), s.newEnd()
	s.connect(peer, e, verbs.ConnParams{})
	for id := range uint64(depth) {
		peer.do(verbs.SendRequest{Op: verbs.OpSend})
		e.expect(id, verbs.Success)
	}
}

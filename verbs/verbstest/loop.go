package verbstest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// The measuring loop is the provider's own if it has one, and otherwise rests on these same calls.
func loopCases() []testCase {
	return []testCase{
		{name: "LoopStreams", run: inBothWaits(loopStreams)},
		{name: "LoopTimes", run: inBothWaits(loopTimes)},
		{name: "LoopEchoes", run: inBothWaits(loopEchoes)},
		{name: "LoopMeetsOtherWork", run: inBothWaits(loopMeetsOtherWork)},
		{name: "LoopCountsWhatCameBefore", run: inBothWaits(loopCountsWhatCameBefore)},
		{name: "LoopFails", run: inBothWaits(loopFails)},
		{name: "LoopReceives", run: inBothWaits(loopReceives)},
		{name: "LoopEchoesSends", run: inBothWaits(loopEchoesSends)},
		{name: "InlineData", run: inlineData},
		{name: "PathMTU", run: pathMTU},
	}
}

func inBothWaits(test func(s *suite, spin bool)) func(*suite) {
	return func(s *suite) {
		s.each("Sleeping", func(s *suite) { test(s, false) })
		s.each("Spinning", func(s *suite) { test(s, true) })
	}
}

func (e *end) newLoop(config loop.Config) loop.Loop {
	config.CQ = e.cq
	l, err := loop.New(e.qp, config)
	e.must(err)
	e.Cleanup(l.Close)
	return l
}

// runUntil returns how many repetitions were timed.
func runUntil(ctx context.Context, l loop.Loop, limit uint64) (timed int, err error) {
	for p := new(loop.Progress); p.Done < limit && err == nil; timed += len(p.Times) {
		p, err = l.Run(ctx, limit)
		if len(p.Others) > 0 || p.Started > limit {
			return 0, fmt.Errorf("%d have started, and these came: %+v", p.Started, p.Others)
		}
		for i, took := range p.Times {
			if took <= 0 || len(p.Posts) > 0 && p.Posts[i] > took {
				return 0, fmt.Errorf("the times are %v, and those of posting %v", p.Times, p.Posts)
			}
		}
	}
	return timed, err
}

// The second receiver takes over the receives of the first.
func loopReceives(s *suite, spin bool) {
	const size, count = 10, 37
	a, b := s.newPair()
	source, inbox := a.register(size, 0).filled(1), b.register(size, verbs.LocalWrite)
	for _, first := range []int{count + 1, 0} {
		receiver, err := loop.New(b.qp, loop.Config{
			CQ: b.cq, Depth: 1, SignalEvery: 1, Receives: []verbs.RecvRequest{{Local: inbox.all()}}, FirstReceives: first, Shares: spin,
		})
		s.must(err)
		sender, err := loop.New(a.qp, loop.Config{
			CQ: a.cq, Requests: []verbs.SendRequest{{Op: verbs.OpSend, Local: source.all()}}, Depth: 9, SignalEvery: 4, PostList: 2, Shares: spin, Epoch: time.Now(),
		})
		s.must(err)
		var last loop.Mark
		for p := new(loop.Progress); p.Done < count; {
			p, err = sender.Run(s.ctx, count)
			s.must(cmp.Or(err, s.ctx.Err()))
			for _, mark := range p.Marks {
				testenv.Equal(s, fmt.Sprint(mark, " following ", last), mark.At >= last.At && mark.Completed >= last.Completed && mark.Started >= mark.Completed, true)
				last = mark
			}
		}
		testenv.Equal(s, "the last mark", last.Completed, count)
		p := new(loop.Progress)
		for p.Received < count {
			p, err = receiver.Run(s.ctx, 0)
			s.must(cmp.Or(err, s.ctx.Err()))
		}
		testenv.Equal(s, "the bytes received", p.ReceivedBytes, count*size)
		sender.Close()
		receiver.Close()
	}
	s.sameBytes(inbox.bytes, source.bytes)
}

func loopEchoesSends(s *suite, spin bool) {
	const rounds = 100 // more than there are receives
	a, b := s.newPair()
	newLoop := func(e *end) loop.Loop {
		return e.newLoop(loop.Config{
			Requests: []verbs.SendRequest{{Op: verbs.OpSend, Local: e.register(8, 0).all()}}, Echo: &loop.Echo{Responds: e == b}, Spin: spin, Sleep: !spin,
			Receives: []verbs.RecvRequest{{Local: e.register(8, verbs.LocalWrite).all()}}, FirstReceives: 2,
		})
	}
	first, second, answered := newLoop(a), newLoop(b), make(chan error, 1)
	var answers int
	go func() {
		var err error
		answers, err = runUntil(s.ctx, second, rounds)
		answered <- err
	}()
	timed, err := runUntil(s.ctx, first, rounds)
	s.must(cmp.Or(err, <-answered))
	testenv.Equal(s, "the rounds that each end timed", [2]int{timed, answers}, [2]int{rounds, rounds})
}

// Neither the depth nor the limits are multiples of anything, so lists wrap and end unevenly.
func loopStreams(s *suite, spin bool) {
	const slots, size = 7, 100
	a, b := s.newPair()
	source, target := a.register(slots*size, 0).filled(1), b.register(slots*size, allAccess|verbs.RelaxedOrdering)
	config := loop.Config{Depth: 13, SignalEvery: 3, Spin: spin}
	for i := range slots {
		config.Requests = append(config.Requests,
			verbs.SendRequest{Op: verbs.OpWrite, Local: []verbs.SGE{source.part(i*size, (i+1)*size)}, Remote: target.Remote().Add(i * size)})
	}
	l := a.newLoop(config)
	for _, limit := range []uint64{2, 5, 500} {
		_, err := runUntil(s.ctx, l, limit)
		s.must(err)
		a.tell(b)
		written := min(int(limit), slots) * size
		s.sameBytes(target.bytes, append(source.bytes[:written:written], make([]byte, slots*size-written)...))
		a.tell(b) // so that the race detector sees that the look came before the next Writes
	}
	a.expectNothing()
}

func loopTimes(s *suite, spin bool) {
	a, b := s.newPair()
	sink, source := a.register(100, s.info.ReadSinkAccess), b.register(100, allAccess).filled(2)
	a.tell(b) // the race detector does not see the order that a socket gives
	l := a.newLoop(loop.Config{Requests: []verbs.SendRequest{{Op: verbs.OpRead, Local: sink.all(), Remote: source.Remote()}}, Spin: spin, TimesPosts: true})
	timed, err := runUntil(s.ctx, l, 50)
	s.must(err)
	testenv.Equal(s, "the number of times", timed, 50)
	s.sameBytes(sink.bytes, source.bytes)
}

func loopEchoes(s *suite, spin bool) {
	const rounds, last = 20, 250 // past the wrap of the byte
	a, b := s.newPair()
	targets := map[*end]memory{a: a.register(8, allAccess), b: b.register(8, allAccess)}
	newLoop := func(e, peer *end) loop.Loop {
		write := verbs.SendRequest{Op: verbs.OpWrite, Local: e.register(8, 0).all(), Remote: targets[peer].Remote()}
		return e.newLoop(loop.Config{Requests: []verbs.SendRequest{write}, Spin: spin, Echo: &loop.Echo{Watched: &targets[e].bytes[7], Last: last, Responds: e == b}})
	}
	asker, responder, responded := newLoop(a, b), newLoop(b, a), make(chan error, 1)
	go func() {
		_, err := runUntil(s.ctx, responder, rounds)
		responded <- err
	}()
	timed, err := runUntil(s.ctx, asker, rounds)
	s.must(errors.Join(err, <-responded))
	testenv.Equal(s, "the number of times", timed, rounds)
	s.sameBytes(targets[a].bytes, []byte{(last + rounds) % 256, 0, 0, 0, 0, 0, 0, (last + rounds) % 256})

	// No echo comes now.
	ctx, cancel := context.WithCancel(s.ctx)
	cancel()
	_, err = runUntil(ctx, asker, rounds+1)
	testenv.Fails(s, err, context.Canceled)
}

func loopMeetsOtherWork(s *suite, spin bool) {
	a, b := s.newPair()
	write := verbs.SendRequest{Op: verbs.OpWrite, Local: a.register(8, 0).all(), Remote: b.register(8, allAccess).Remote()}
	l := a.newLoop(loop.Config{Requests: []verbs.SendRequest{write}, Depth: 8, SignalEvery: 2, Spin: spin})
	a.tell(b) // iWARP lets the acceptor send only after that
	a.postRecv(5)
	b.post(verbs.SendRequest{Op: verbs.OpSend})
	c := a.runToOther(l)
	testenv.Equal(s, "the completion", [2]uint64{c.ID, uint64(c.Status)}, [2]uint64{5, uint64(verbs.Success)})
}

// The loop's completions lie between two others, and are more than one poll takes.
func loopCountsWhatCameBefore(s *suite, spin bool) {
	const count, first, last = 24, 1, 2
	a, b := s.newPair()
	write := verbs.SendRequest{ID: first, Op: verbs.OpWrite, Local: a.register(8, 0).all(), Remote: b.register(8, allAccess).Remote()}
	l := a.newLoop(loop.Config{Requests: []verbs.SendRequest{write}, Depth: count, SignalEvery: 1, Spin: spin})
	a.post(write)
	p, err := l.Run(s.ctx, count)
	write.ID = last
	a.post(write)
	for err == nil && (len(p.Others) == 0 || p.Others[len(p.Others)-1].ID != last) {
		p, err = l.Run(s.ctx, count)
	}
	s.must(err)
	testenv.Equal(s, "the number completed", p.Completed, count)
}

func (e *end) runToOther(l loop.Loop) verbs.Completion {
	for {
		p, err := l.Run(e.ctx, 1<<60)
		e.must(errors.Join(err, e.ctx.Err()))
		if len(p.Others) > 0 {
			return p.Others[0]
		}
	}
}

func loopFails(s *suite, spin bool) {
	a, b := s.newPair()
	read := verbs.SendRequest{ID: 9, Op: verbs.OpRead, Local: a.register(8, s.info.ReadSinkAccess).all(), Remote: b.register(8, verbs.LocalWrite).Remote()}
	c := a.runToOther(a.newLoop(loop.Config{Requests: []verbs.SendRequest{read}, Spin: spin}))
	if c.ID != 9 || c.Status == verbs.Success {
		s.Fatalf("a Read with no right gave %+v", c)
	}
	_ = a.ended()
}

// A device may read other data after the post, but not inline data.
func inlineData(s *suite) {
	pd, cq := s.newPD(), s.newCQ(8)
	qp, err := s.Device.CreateQP(verbs.QPConfig{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: 4, RecvDepth: 1, MaxInline: 1 << 14})
	s.must(err)
	testenv.CloseLater(s, qp)
	a, b, most := &end{suite: s, pd: pd, cq: cq, qp: qp}, s.newEnd(), qp.MaxInline()
	s.connect(a, b, verbs.ConnParams{})
	for _, size := range []int{max(most, 1), most + 1} {
		source, target := a.register(size, 0).filled(3), b.register(size, allAccess)
		a.do(verbs.SendRequest{Op: verbs.OpWrite, Local: source.all(), Remote: target.Remote()})
		a.tell(b)
		s.sameBytes(target.bytes, source.bytes)
	}
}

func pathMTU(s *suite) {
	a, b, listener, params := s.newEnd(), s.newEnd(), s.listen(), verbs.ConnParams{MTU: 256}
	result := a.startConnect(listener.Addr(), params)
	if s.info.Transport == verbs.IWARP {
		testenv.Fails(s, (<-result).err, unix.EOPNOTSUPP)
		return
	}
	accepted, err := s.next(listener).Accept(s.ctx, b.qp, params)
	connected := <-result
	s.must(errors.Join(err, connected.err))
	testenv.Equal(s, "the MTUs", [2]int{accepted.Path.MTU, connected.info.Path.MTU}, [2]int{256, 256})
	source, target := a.register(1000, 0).filled(4), b.register(1000, allAccess)
	a.do(verbs.SendRequest{Op: verbs.OpWrite, Local: source.all(), Remote: target.Remote()})
	a.tell(b)
	s.sameBytes(target.bytes, source.bytes)
}

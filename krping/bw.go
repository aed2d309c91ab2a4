package krping

// bw keeps up to txdepth operations in flight. The completion of a Write or a Send does not show that it
// arrived, and the answer to a Read behind it does. So a probe, which is a Read of one byte, follows them
// now and then, and the clock stops at the answer to the last. With validate the operations go in rounds,
// each to a slot of its own, and the probe reads Writes back.

import (
	"cmp"
	"fmt"
	"math"
	"runtime"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

const (
	probeEvery = 250 * time.Millisecond
	// maxInFlight keeps large operations from queueing for longer than a stop may take.
	maxInFlight = 64 << 20
	// duplexGrace is how long a server may go on writing after its client has finished. The client
	// cannot see those Writes come, so only a bound lets it tell a slow server from a dead one.
	duplexGrace = 500 * time.Millisecond
)

// A stream is an end of bw that posts.
type stream struct {
	*benchmark
	loop.Config
	loop  loop.Loop
	op    verbs.Opcode
	probe [1]verbs.SendRequest

	// Each counts operations. ready is those that may be posted, and probed those ahead of the latest probe.
	goal, ready, posted, completed, probed, arrived uint64
	lastProbe, goodbyeAt                            time.Time
}

func (b *benchmark) runStream() (err error) {
	c := b.config
	s := &stream{benchmark: b, op: c.streamOp(), goal: uint64(cmp.Or(c.clientCount, c.count, math.MaxInt))}
	if c.role == Server && b.messages.peerIsKrpingd() && c.clientCount == 0 {
		s.goal = math.MaxInt // it goes on for as long as its client does
	}
	s.Depth = min(c.txDepth, b.memory.info.Limits.QueueDepth-otherSends, max(maxInFlight/c.size/c.connections(), 2))
	s.SignalEvery, s.Profiled = loop.SignalEvery(s.Depth, c.size), profiledOps
	if b.log.tracing() {
		s.SignalEvery = 1
	}
	s.buildRequests()
	if s.loop, err = b.work.newLoop(s.Config); err != nil {
		return err
	}
	defer s.loop.Close()
	return b.timed(s.run)
}

func (s *stream) buildRequests() {
	count, stride := s.slots()
	for slot := range min(count, s.Depth) {
		local := s.source(slot)
		if s.op == verbs.OpRead {
			local.Key = s.own.local.Key
		}
		s.Requests = append(s.Requests, verbs.SendRequest{
			ID: workID(s.op, 0), Op: s.op, Local: []verbs.SGE{local}, Remote: s.remote.Add(slot * stride),
		})
		if s.op == verbs.OpWrite {
			s.Requests[slot].Flags = verbs.More // a probe ends them
		}
	}
	sink := s.own.local
	sink.Bytes = sink.Bytes[len(s.offered.local.Bytes):][:1]
	s.probe[0] = verbs.SendRequest{ID: workID(verbs.OpRead, 0), Op: verbs.OpRead, Local: []verbs.SGE{sink}, Remote: s.remote}
}

func (s *stream) run() error {
	s.lastProbe = time.Now()
	stopped, isCrowded := false, s.config.connections() > runtime.GOMAXPROCS(0)
	for s.arrived < s.goal {
		now := time.Now()
		switch {
		case s.posted == s.goal, stopped, s.config.validate && s.posted < s.ready:
		case s.posted == 0 && s.config.connections() > 1: // its turn has only now come, though the test has begun
			if s.messages.askedToStop || s.ending.isRequested() {
				s.goal, stopped = 1, true
			} else if s.deadlineReached(now) {
				s.goal = 1
			}
		case s.messages.askedToStop, s.ending.isRequested() && s.posted == 0:
			s.goal, stopped = s.posted, true
			continue
		case s.ending.isRequested(): // one more, so that an answer follows the stop
			s.goal, stopped = s.posted+1, true
		case s.posted > 0 && s.deadlineReached(now):
			s.goal = s.posted
			continue
		}
		if err := s.advance(now); err != nil {
			return fmt.Errorf("after %d %ss: %w", s.completed, strings.TrimPrefix(s.op.String(), "RDMA "), err)
		}
		if isCrowded {
			runtime.Gosched()
		}
	}
	s.streamed = time.Since(s.start)
	s.sends += s.posted
	s.work.watch.Disarm()
	if s.config.role == Server {
		return s.finishServer(stopped)
	}
	finish := s.ending.finish
	if stopped {
		finish = s.ending.finishEarly
	}
	defer s.countPeersStream()
	return finish(s.completed)
}

// deadlineReached ends a server's stream at once if its client has ended short of its count.
func (s *stream) deadlineReached(now time.Time) bool {
	if c := s.config; c.role == Client {
		return c.duration > 0 && now.Sub(s.start) >= c.duration
	}
	return s.messages.gotGoodbye() && (s.messages.peerGoodbye.iterations < s.goal || now.Sub(s.goodbyeAt) >= duplexGrace)
}

func (s *stream) advance(now time.Time) error {
	s.work.watch.Arm()
	s.prepare()
	isDue := s.posted == s.goal || s.config.validate && s.posted == s.ready || !s.config.validate && now.Sub(s.lastProbe) >= probeEvery
	if isDue && s.op != verbs.OpRead && s.probed == s.arrived && s.posted > s.probed {
		if err := s.postProbe(now); err != nil {
			return err
		}
	}
	limit := min(s.ready, s.goal)
	if s.op == verbs.OpSend {
		limit = min(limit, s.config.sendsAllowed(s.messages.credits)-s.sends)
	}
	p, err := s.loop.Run(s.work.watch.Context, limit)
	return cmp.Or(s.reap(p), err)
}

// readsBack reports whether the probe brings the data of a round.
func (s *stream) readsBack() bool { return s.config.validate && s.op == verbs.OpWrite }

func (s *stream) postProbe(now time.Time) error {
	if sink := &s.probe[0].Local[0]; s.readsBack() {
		sink.Bytes = sink.Bytes[:int(s.posted-s.probed)*s.config.size]
		poison(sink.Bytes)
	}
	s.probed, s.lastProbe = s.posted, now
	_, err := s.work.qp.PostSend(s.probe[:])
	return s.work.postError(err)
}

// prepare moves ready on: by a round with validate, and by what the queue has room for with a fault.
func (s *stream) prepare() {
	first := s.ready
	switch {
	case s.config.validate && s.arrived < s.ready:
		return
	case s.config.validate:
		s.ready = min(s.goal, first+uint64(len(s.Requests)))
	case s.faults != nil:
		s.ready = min(s.goal, s.completed+uint64(s.Depth))
	default:
		s.ready = s.goal
		return
	}
	for n := first; n < s.ready; n++ {
		if s.config.validate && s.op == verbs.OpRead {
			poison(s.source(int(n - first)).Bytes)
		} else if s.config.validate {
			fillStreamed(s.source(int(n-first)).Bytes, n)
		}
		s.faults.Before(s.iteration(n), nil)
	}
}

// iteration numbers an operation among those of all connections.
func (e *endpoint) iteration(n uint64) uint64 {
	return n*uint64(e.config.connections()) + uint64(e.index)
}

func fillStreamed(data []byte, n uint64) {
	fillPayload(data, n)
	data[len(data)-1] = byte(1 + n%251) // or a short one would equal the last in its slot
}

func (s *stream) reap(p *loop.Progress) (err error) {
	count, arrived := p.Completed-s.completed, s.arrived
	s.posted, s.completed, s.profile = p.Started, p.Completed, p.Profile
	if s.SignalEvery == 1 {
		s.log.traceCompletions(s.op, count)
	} else {
		s.log.traceCompletions(s.op, min(count, 1))
	}
	if s.op == verbs.OpRead && (!s.config.validate || s.completed == s.ready) {
		s.probed = s.completed
		err = s.confirm()
	}
	for i := 0; i < len(p.Others) && err == nil; i++ {
		switch c := &p.Others[i]; {
		case c.Status != verbs.Success:
			err = s.work.completionError(c)
		case c.Op == verbs.OpRead:
			err = s.confirm()
		default:
			err = s.handleNotice(c)
		}
	}
	size := s.config.size
	s.meter.Add(stats.Work{Counters: stats.Repeated(s.op, size, count), Iterations: count, Payload: (s.arrived - arrived) * uint64(size)})
	return err
}

// handleNotice takes a client's goodbye, or a server's stop request or credit, which are all that may come.
func (s *stream) handleNotice(c *verbs.Completion) error {
	m := s.messages
	switch err := m.take(c); {
	case err != nil:
		return err
	case m.gotGoodbye() && s.config.role == Server:
		s.goodbyeAt = time.Now()
	case m.hasMessage:
		return errOutOfTurn
	}
	return nil
}

// confirm takes the operations up to probed for arrived, if their data is right.
func (s *stream) confirm() (err error) {
	for slot := 0; s.config.validate && s.arrived+uint64(slot) < s.probed && err == nil; slot++ {
		data, n := s.source(slot).Bytes, s.arrived+uint64(slot)
		if s.op == verbs.OpRead {
			s.faults.Arrived(s.iteration(n), data)
			err = s.checkRead(data, slot, s.iteration(n))
		} else if s.readsBack() {
			back := s.probe[0].Local[0].Bytes[slot*len(data):][:len(data)]
			s.faults.Arrived(s.iteration(n), back)
			err = compare(back, data, s.iteration(n))
		}
	}
	if err == nil {
		s.arrived = s.probed
	}
	return err
}

// finishServer waits for the client, so that neither leaves while the other still streams.
func (s *stream) finishServer(stopped bool) error {
	if stopped {
		return harness.ErrAnswered
	}
	if err := s.messages.awaitGoodbye(); err != nil {
		return s.ending.leftUnseen(err)
	}
	s.countPeersStream()
	return s.ending.afterGoodbye(s.messages.peerGoodbye.iterations, s.completed)
}

// countPeersStream adds what a goodbye has told of, in duplex.
func (s *stream) countPeersStream() {
	s.meter.Add(stats.Work{Payload: s.messages.peerGoodbye.iterations * uint64(s.config.size)})
}

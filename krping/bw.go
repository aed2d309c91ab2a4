package krping

// bw keeps up to txdepth operations in flight. The completion of a Write or a Send does not show that it
// arrived, and the answer to a Read behind it does. So a probe, which is a Read of one byte, follows them
// now and then, and the clock stops at the answer to the last. With validate the operations go in rounds,
// each to a slot of its own, and the probe reads Writes back. The streams of a test share a [loop.Window],
// which keeps their backlog short on a slow link.

import (
	"cmp"
	"context"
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
	// lookEvery is how often a stream that waits for its turn looks for its deadline, and for its peer's notices.
	lookEvery = 50 * time.Millisecond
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
	share *loop.Share
	// isStopped says that one end has been stopped, and so the goal is final.
	isStopped bool

	// Each counts operations. ready is those that may be posted, and probed those ahead of the latest probe.
	goal, ready, posted, completed, probed, arrived uint64
	lastProbe, goodbyeAt                            time.Time
}

func (b *benchmark) runStream(share *loop.Share) (err error) {
	c := b.config
	s := &stream{benchmark: b, share: share, op: c.streamOp(), goal: uint64(cmp.Or(c.clientCount, c.count, math.MaxInt))}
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
	isCrowded := s.config.connections() > runtime.GOMAXPROCS(0)
	for now := time.Now(); s.arrived < s.adjustGoal(now); now = time.Now() {
		if err := s.advance(now); err != nil {
			return fmt.Errorf("after %d %ss: %w", s.completed, strings.TrimPrefix(s.op.String(), "RDMA "), err)
		}
		if isCrowded {
			runtime.Gosched()
		}
	}
	s.share.Leave()
	s.streamed = time.Since(s.start)
	s.sends += s.posted
	s.work.watch.Disarm()
	if s.config.role == Server {
		return s.finishServer()
	}
	finish := s.ending.finish
	if s.isStopped {
		finish = s.ending.finishEarly
	}
	defer s.countPeersStream()
	return finish(s.completed)
}

// adjustGoal cuts the goal short at a stop or at the deadline, and returns the goal.
func (s *stream) adjustGoal(now time.Time) uint64 {
	switch {
	case s.posted == s.goal, s.isStopped, s.config.validate && s.posted < s.ready:
	case s.posted == 0 && s.config.connections() > 1: // The test has begun, but this connection has not yet had its turn.
		if s.messages.askedToStop || s.ending.isRequested() {
			s.goal, s.isStopped = 1, true
		} else if s.deadlineReached(now) {
			s.goal = min(s.allowed(), 1)
		}
	case s.messages.askedToStop, s.ending.isRequested() && s.posted == 0:
		s.goal, s.isStopped = s.posted, true
	case s.ending.isRequested(): // It posts one more, so that an answer follows the stop.
		s.goal, s.isStopped = s.posted+1, true
	case s.posted > 0 && s.deadlineReached(now):
		s.goal = s.posted
	}
	return s.goal
}

// completesEarly reports whether an operation may complete while it is still in this host's TCP socket.
func (s *stream) completesEarly() bool {
	return s.memory.info.Transport == verbs.IWARP && s.op != verbs.OpRead
}

// delivered counts the operations that no longer load the link.
func (s *stream) delivered() uint64 {
	if s.completesEarly() {
		return s.arrived
	}
	return s.completed
}

// allowed is how many operations the window lets the stream have posted in all.
func (s *stream) allowed() uint64 {
	if s.isStopped {
		return s.goal
	}
	return min(s.share.Limit(s.posted, s.delivered()), s.goal)
}

// deadlineReached ends a server's stream when its client's time is up, or at once if its client has ended short of its count.
func (s *stream) deadlineReached(now time.Time) bool {
	c := s.config
	if c.role == Client {
		return c.duration > 0 && now.Sub(s.start) >= c.duration
	}
	limit := c.clientDuration
	if s.messages.warming {
		limit = c.clientWarmup
	}
	if limit > 0 && now.Sub(s.start) >= limit {
		return true
	}
	return s.messages.gotGoodbye() && (s.messages.peerGoodbye.iterations < s.goal || now.Sub(s.goodbyeAt) >= duplexGrace)
}

func (s *stream) advance(now time.Time) error {
	allowed := s.allowed()
	if allowed == s.delivered() && s.posted < s.goal && (!s.config.validate || s.arrived == s.ready) {
		return s.awaitTurn()
	}
	s.work.watch.Arm()
	if err := s.prepare(allowed); err != nil {
		return err
	}
	limit := min(s.ready, allowed)
	if s.op != verbs.OpRead && s.probed == s.arrived {
		// The window moves only at the answer to a probe, if operations complete early. A probe that follows
		// the first half of the share is answered while the second half keeps the link busy.
		paces, halfway := s.completesEarly() && !s.config.validate && !s.isStopped, s.share.Halfway()
		if paces && s.posted < halfway {
			limit = min(limit, halfway)
		}
		if s.posted > s.probed && (s.isProbeDue(now) || paces && s.posted >= halfway) {
			if err := s.postProbe(now); err != nil {
				return err
			}
		}
	}
	if s.op == verbs.OpSend {
		limit = min(limit, s.config.sendsAllowed(s.messages.credits)-s.sends)
	}
	p, err := s.loop.Run(s.work.watch.Context, limit)
	return cmp.Or(s.reap(p), err)
}

func (s *stream) isProbeDue(now time.Time) bool {
	if s.config.validate {
		return s.posted == s.ready
	}
	return s.posted == s.goal || now.Sub(s.lastProbe) >= probeEvery
}

// awaitTurn is for a stream that has nothing on its way, and no room in the window. Its peer owes it nothing meanwhile.
func (s *stream) awaitTurn() error {
	s.work.watch.Disarm()
	select {
	case <-s.share.Turn():
		return nil
	case <-s.work.watch.Done():
		return context.Cause(s.work.watch)
	case <-time.After(lookEvery):
	}
	var others [creditInboxes]verbs.Completion
	n, err := s.work.cq.Poll(others[:])
	return cmp.Or(s.reap(&loop.Progress{Started: s.posted, Completed: s.completed, Others: others[:n], Profile: s.profile}), err)
}

// slot returns the place of operation n in the buffers.
func (s *stream) slot(n uint64) int { return int(n % uint64(len(s.Requests))) }

// readsBack reports whether the probe brings the data of a round.
func (s *stream) readsBack() bool { return s.config.validate && s.op == verbs.OpWrite }

func (s *stream) postProbe(now time.Time) error {
	if sink := &s.probe[0].Local[0]; s.readsBack() {
		sink.Bytes = sink.Bytes[:int(s.posted-s.probed)*s.config.size]
		s.probe[0].Remote = s.Requests[s.slot(s.probed)].Remote
		if err := s.memory.poison(sink.Bytes); err != nil {
			return err
		}
	}
	s.probed, s.lastProbe = s.posted, now
	_, err := s.work.qp.PostSend(s.probe[:])
	return s.work.postError(err)
}

// prepare moves ready on: by a round with validate, and by what the queue has room for with a fault.
// A round ends at the last slot, or sooner if the window allows less.
func (s *stream) prepare(allowed uint64) (err error) {
	first := s.ready
	switch {
	case s.config.validate && s.arrived < s.ready:
		return nil
	case s.config.validate:
		s.ready = min(allowed, first+uint64(len(s.Requests)-s.slot(first)))
	case s.faults != nil:
		s.ready = min(allowed, s.completed+uint64(s.Depth))
	default:
		s.ready = s.goal
		return nil
	}
	for n := first; n < s.ready && err == nil; n++ {
		if data := s.source(s.slot(n)).Bytes; s.config.validate && s.op == verbs.OpRead {
			err = s.memory.poison(data)
		} else if s.config.validate {
			fillStreamed(data, n)
			err = s.memory.gpu.CopyIn(data)
		}
		s.faults.Before(s.iteration(n), nil)
	}
	return err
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
	if s.meter.Held && s.delivered() > 0 { // A completion can prove arrival long before a probe does.
		s.meter.NoteUncounted()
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
	for n := s.arrived; s.config.validate && n < s.probed && err == nil; n++ {
		slot := s.slot(n)
		data := s.source(slot).Bytes
		if s.op == verbs.OpRead {
			err = s.memory.gpu.CopyOut(data)
			s.faults.Arrived(s.iteration(n), data)
			err = cmp.Or(err, s.checkRead(data, slot, s.iteration(n)))
		} else if s.readsBack() {
			back := s.probe[0].Local[0].Bytes[int(n-s.arrived)*len(data):][:len(data)]
			err = s.memory.gpu.CopyOut(back)
			s.faults.Arrived(s.iteration(n), back)
			err = cmp.Or(err, compare(back, data, s.iteration(n)))
		}
	}
	if err == nil {
		s.arrived = s.probed
	}
	return err
}

// finishServer waits for the client, so that neither leaves while the other still streams.
func (s *stream) finishServer() error {
	if s.isStopped {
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

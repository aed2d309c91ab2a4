package krping

// bw keeps up to txdepth Writes in flight. A Write's completion does not show that it arrived, and
// the answer to a Read behind it does. So a probe, which is a Read of one byte, follows the Writes
// now and then, and the clock stops at the answer to the last. With validate the Writes go in rounds,
// each to a slot of its own, and the probe reads them all back.

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

const (
	probeEvery = 250 * time.Millisecond
	// maxInFlight keeps large Writes from queueing for longer than a stop may take.
	maxInFlight = 64 << 20
	// duplexGrace is how long a server may go on writing after its client has finished. The client
	// cannot see those Writes come, so only a bound lets it tell a slow server from a dead one.
	duplexGrace = 500 * time.Millisecond
)

// A stream is an end of bw that writes.
type stream struct {
	*benchmark
	writes      []verbs.SendRequest
	probe       [1]verbs.SendRequest
	completions []verbs.Completion

	// Each counts Writes. probed is those ahead of the latest probe.
	goal, posted, completed, probed, arrived uint64
	start, lastProbe, goodbyeAt              time.Time
}

func newStream(b *benchmark) *stream {
	c := b.config
	const others = 2 // a probe and a stop request
	window := min(c.txDepth, b.memory.info.Limits.QueueDepth-others, max(maxInFlight/c.size, 2))
	s := &stream{benchmark: b, goal: uint64(cmp.Or(c.clientCount, c.count, math.MaxInt)), completions: make([]verbs.Completion, window+others)}
	if c.role == Server && b.messages.peerIsKrpingd() && c.clientCount == 0 {
		s.goal = math.MaxInt // it writes for as long as its client does
	}
	for slot := range min(window, b.slots()) {
		s.writes = append(s.writes, verbs.SendRequest{
			ID: workID(verbs.OpWrite, 0), Op: verbs.OpWrite, Flags: verbs.More, // a probe ends them
			Local: []verbs.SGE{b.source(slot)}, Remote: b.remote.Add(slot * c.size),
		})
	}
	if !c.validate {
		s.writes = slices.Repeat(s.writes, window)
	}
	sink := b.own.local
	sink.Bytes = sink.Bytes[b.slots()*c.size:]
	s.probe[0] = verbs.SendRequest{ID: workID(verbs.OpRead, 0), Op: verbs.OpRead, Local: []verbs.SGE{sink}, Remote: b.remote}
	return s
}

func (s *stream) run() error {
	s.start = time.Now()
	s.lastProbe = s.start
	stopped := false
	for s.arrived < s.goal {
		now := time.Now()
		switch {
		case s.posted == s.goal, stopped:
		case s.messages.askedToStop, s.ending.isRequested() && s.posted == 0:
			s.goal, stopped = s.posted, true
			continue
		case s.ending.isRequested(): // one more Write, so that a probe follows the stop
			s.goal, stopped = s.posted+1, true
		case s.posted > 0 && s.deadlineReached(now):
			s.goal = s.posted
			continue
		}
		if err := s.advance(now); err != nil {
			return fmt.Errorf("after %d Writes: %w", s.completed, err)
		}
	}
	s.streamed = time.Since(s.start)
	s.work.watch.Disarm()
	if s.config.role == Server {
		return s.finishServer(stopped)
	}
	finish := s.ending.finish
	if stopped {
		finish = s.ending.finishEarly
	}
	defer s.countPeersWrites()
	return finish(s.completed)
}

// deadlineReached ends a server's Writes at once if its client has ended short of its count.
func (s *stream) deadlineReached(now time.Time) bool {
	if c := s.config; c.role == Client {
		return c.duration > 0 && now.Sub(s.start) >= c.duration
	}
	return s.messages.gotGoodbye() && (s.messages.peerGoodbye.iterations < s.goal || now.Sub(s.goodbyeAt) >= duplexGrace)
}

func (s *stream) advance(now time.Time) error {
	s.work.watch.Arm()
	if err := s.postWrites(); err != nil {
		return err
	}
	if s.probed == s.arrived && s.posted > s.probed && (s.posted == s.goal || s.config.validate || now.Sub(s.lastProbe) >= probeEvery) {
		if sink := &s.probe[0].Local[0]; s.config.validate {
			sink.Bytes = sink.Bytes[:int(s.posted-s.probed)*s.config.size]
			poison(sink.Bytes)
		}
		s.probed, s.lastProbe = s.posted, now
		if _, err := s.work.qp.PostSend(s.probe[:]); err != nil {
			return s.work.postError(err)
		}
	}
	return s.reap()
}

func (s *stream) postWrites() error {
	count := min(uint64(len(s.writes))-(s.posted-s.completed), s.goal-s.posted)
	if count == 0 || s.config.validate && s.arrived < s.posted {
		return nil
	}
	for slot := uint64(0); s.config.validate && slot < count; slot++ {
		data := s.writes[slot].Local[0].Bytes
		fillPayload(data, s.posted+slot)
		data[len(data)-1] = byte(1 + (s.posted+slot)%251) // or a short one would equal the last in its slot
	}
	for n := s.posted; s.faults != nil && n < s.posted+count; n++ {
		var back []byte
		if s.config.validate {
			back = s.own.local.Bytes[(s.slots()+int(n-s.posted))*s.config.size:][:s.config.size]
		}
		s.faults.Before(n, back)
	}
	s.posted += count
	return s.work.postList(s.writes[:count])
}

func (s *stream) reap() error {
	n, err := s.work.next(s.completions)
	completed, arrived := s.completed, s.arrived
	for i := 0; i < n && err == nil; i++ {
		switch c := &s.completions[i]; {
		case c.Status != verbs.Success:
			err = s.work.completionError(c)
		case c.Op == verbs.OpWrite:
			s.completed++
		case c.Op == verbs.OpRead:
			err = s.confirm()
		default:
			err = s.handleNotice(c)
		}
	}
	count, size := s.completed-completed, uint64(s.config.size)
	for i := uint64(0); i < count && s.log.tracing(); i++ {
		s.log.trace("rdma write completion")
	}
	s.meter.Add(stats.Work{
		Counters: stats.Counters{WriteBytes: count * size, WriteMsgs: count}, Iterations: count, Payload: (s.arrived - arrived) * size,
	})
	s.work.sampler.after(s.completed)
	return err
}

// handleNotice takes a client's goodbye or a server's stop request, which are all that may come.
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

func (s *stream) confirm() error {
	back, size := s.probe[0].Local[0].Bytes, s.config.size
	for slot := 0; s.config.validate && slot*size < len(back); slot++ {
		if err := compare(back[slot*size:][:size], s.source(slot).Bytes, s.arrived+uint64(slot)); err != nil {
			return err
		}
	}
	s.arrived = s.probed
	return nil
}

// finishServer waits for the client, so that neither leaves while the other still writes.
func (s *stream) finishServer(stopped bool) error {
	if stopped {
		return harness.ErrAnswered
	}
	if err := s.messages.awaitGoodbye(); err != nil {
		return s.ending.leftUnseen(err)
	}
	s.countPeersWrites()
	return s.ending.afterGoodbye(s.messages.peerGoodbye.iterations, s.completed)
}

// countPeersWrites adds those that a goodbye has told of, in duplex.
func (s *stream) countPeersWrites() {
	s.meter.Add(stats.Work{Payload: s.messages.peerGoodbye.iterations * uint64(s.config.size)})
}

package krping

// bw keeps up to txdepth Writes in flight. A Write's completion does not show that it arrived, and
// the answer to a Read behind it does. So a probe, which is a Read of one byte, follows the Writes
// now and then, and the clock stops at the answer to the last. With validate the Writes go in rounds,
// each to a slot of its own, and the probe reads them all back.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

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

// A stream is the Writes of one end.
type stream struct {
	*endpoint
	writes      []verbs.SendRequest
	probe       [1]verbs.SendRequest
	completions []verbs.Completion

	// Each counts Writes. probed is those ahead of the latest probe.
	goal, posted, completed, probed, arrived uint64
	start, lastProbe, partedAt               time.Time
}

func (e *endpoint) newStream() *stream {
	c := &e.config
	window := min(c.txDepth, e.info.Limits.QueueDepth-1, max(maxInFlight/c.size, 2))
	s := &stream{endpoint: e, goal: uint64(cmp.Or(c.clientCount, c.count, math.MaxInt)), completions: make([]verbs.Completion, window+2)}
	if c.role == Server && e.peerIsKrpingd && c.clientCount == 0 {
		s.goal = math.MaxInt // it writes for as long as its client does
	}
	for slot := range window {
		if slot == e.slots() {
			break
		}
		s.writes = append(s.writes, verbs.SendRequest{
			ID: uint64(verbs.OpWrite), Op: verbs.OpWrite, Flags: verbs.More, // a probe ends them
			Local: []verbs.SGE{e.source(slot)}, Remote: e.remote.Add(slot * c.size),
		})
	}
	if !c.validate {
		s.writes = slices.Repeat(s.writes, window)
	}
	sink := e.own.local
	sink.Bytes = sink.Bytes[e.slots()*c.size:]
	s.probe[0] = verbs.SendRequest{ID: uint64(verbs.OpRead), Op: verbs.OpRead, Local: []verbs.SGE{sink}, Remote: e.remote}
	s.start = time.Now()
	s.lastProbe = s.start
	return s
}

// stream is the part of an end that writes.
func (e *endpoint) stream() error {
	s := e.newStream()
	var stopped error
	for s.arrived < s.goal {
		now := time.Now()
		switch {
		case s.posted == s.goal:
		case e.stop.Err() != nil:
			s.goal, stopped = s.posted, context.Cause(e.stop)
			continue
		case s.posted > 0 && s.deadlineReached(now):
			s.goal = s.posted
			continue
		}
		if err := s.advance(now); err != nil {
			return fmt.Errorf("after %d Writes: %w", s.completed, err)
		}
	}
	e.streamed = time.Since(s.start)
	e.watchdog.Disarm()
	if e.config.role == Server {
		return cmp.Or(stopped, e.finishDuplex())
	}
	return e.sayGoodbye(stopped)
}

// deadlineReached ends a server's Writes at once if its client has ended short of its count.
func (s *stream) deadlineReached(now time.Time) bool {
	if c := &s.config; c.role == Client {
		return c.duration > 0 && now.Sub(s.start) >= c.duration
	}
	return s.gotGoodbye && (s.peerCount < s.goal || now.Sub(s.partedAt) >= duplexGrace)
}

func (s *stream) advance(now time.Time) error {
	s.watchdog.Arm()
	if err := s.postWrites(); err != nil {
		return err
	}
	if s.probed == s.arrived && s.posted > s.probed && (s.posted == s.goal || s.config.validate || now.Sub(s.lastProbe) >= probeEvery) {
		if sink := &s.probe[0].Local[0]; s.config.validate {
			sink.Bytes = sink.Bytes[:int(s.posted-s.probed)*s.config.size]
			poison(sink.Bytes)
		}
		s.probed, s.lastProbe = s.posted, now
		if _, err := s.qp.PostSend(s.probe[:]); err != nil {
			return s.postError(err)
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
	defer s.add(&s.posting, s.now())
	_, err := s.qp.PostSend(s.writes[:count])
	return s.postError(err)
}

func (s *stream) reap() error {
	n, err := s.nextCompletions(s.completions)
	before := s.completed
	for i := 0; i < n && err == nil; i++ {
		switch c := &s.completions[i]; {
		case c.Status != verbs.Success:
			err = s.completionError(c)
		case c.Op == verbs.OpWrite:
			s.completed++
		case c.Op == verbs.OpRead:
			err = s.confirm()
		default:
			err = s.handleGoodbye(c)
		}
	}
	count, size := s.completed-before, uint64(s.config.size)
	for i := uint64(0); i < count && s.tracing(); i++ {
		s.trace("rdma write completion")
	}
	s.update(func(status *Status) {
		status.Iterations, status.PayloadBytes = s.completed, s.arrived*size
		status.Counters.merge(Counters{WriteBytes: count * size, WriteMsgs: count})
	})
	s.after(s.completed)
	return err
}

// handleGoodbye takes the peer's goodbye, which is the only message that may come.
func (s *stream) handleGoodbye(c *verbs.Completion) error {
	if err := s.takeMessage(c); err != nil || s.gotGoodbye {
		s.partedAt = time.Now()
		return err
	}
	return errOutOfTurn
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

// finishDuplex is the end of a server that has written too. It answers its client's goodbye with its
// own, so that neither leaves while the other still writes.
func (e *endpoint) finishDuplex() error {
	e.betweenPings = true
	switch err := e.awaitMessage(); {
	case e.gotGoodbye:
	case err == nil:
		return errOutOfTurn
	case errors.Is(err, verbs.ErrPeerDisconnected) && !e.peerIsKrpingd:
		return nil
	default:
		return fmt.Errorf("waiting for the client to finish: %w", err)
	}
	e.addPeersWrites()
	e.sendGoodbye()
	return cmp.Or(e.awaitClose(), e.clientLeft(e.peerCount))
}

// awaitDuplex is the client's side of that.
func (e *endpoint) awaitDuplex() error {
	e.watchdog.Arm()
	if err := e.awaitMessage(); err != nil {
		return fmt.Errorf("waiting for the server to finish its Writes: %w", err)
	}
	if !e.gotGoodbye {
		return errOutOfTurn
	}
	e.addPeersWrites()
	return nil
}

func (e *endpoint) addPeersWrites() {
	e.stopClock()
	e.update(func(s *Status) { s.PayloadBytes += e.peerCount * uint64(e.config.size) })
}

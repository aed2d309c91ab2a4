package krping

// In round k of wlat, from 1, the client writes a buffer whose first byte is k. The server spins on
// that byte, and writes the same back. Two krpingd ends put k in the last byte too and spin on that
// one, so that a round covers the whole of both Writes.

import (
	"bytes"
	"errors"
	"math"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// A writeLatency is one end of wlat.
type writeLatency struct {
	*repeater
	echo loop.Echo
	// target is where the peer's Writes land.
	target []byte
}

func (b *benchmark) runWriteLatency() (err error) {
	w := writeLatency{target: b.offered.local.Bytes[:b.config.size]}
	w.echo = loop.Echo{Watched: &w.target[0], Last: b.lastRound, Responds: b.config.role == Server}
	if b.messages.peerIsKrpingd() {
		w.echo.Watched = &w.target[len(w.target)-1]
	}
	if w.repeater, err = b.newRepeater(verbs.OpWrite, b.source(0), loop.Config{Echo: &w.echo, Profiled: profiledOps}); err != nil {
		return err
	}
	defer w.loop.Close()
	defer func() { b.lastRound += byte(w.seen.Done) }()
	if w.echo.Responds {
		return b.timed(w.runServer)
	}
	return b.timed(w.runClient)
}

func (w writeLatency) runClient() error {
	next := w.clientStep("waiting for the server to write", w.prepare, w.check)
	w.ending.lastRound = func() error {
		_, err := next(w.seen.Done, w.seen.Done+1)
		return err
	}
	return w.iterate(next)
}

func (w writeLatency) runServer() error {
	m, answeredAt := w.messages, uint64(math.MaxUint64)
	for !m.gotGoodbye() || w.seen.Done < m.peerGoodbye.iterations {
		w.work.watch.Arm()
		if w.seen.Done > 0 && w.seen.Started == w.seen.Done {
			w.allowPause()
		}
		limit := uint64(math.MaxInt)
		if n := w.seen.Done; w.isCareful() {
			limit = n + 1
			if err := w.awaitCarefully(n); errors.Is(err, unix.EBADMSG) {
				return err
			} else if err != nil {
				return w.endOfRounds(err)
			}
		}
		before := w.seen.Done
		err := w.advance(limit)
		w.countRounds(before)
		switch {
		case err != nil:
			return w.endOfRounds(err)
		case !w.ending.isRequested():
		case w.seen.Started >= answeredAt:
			return harness.ErrAnswered
		default: // the next echo follows the stop, and the round after that answers it
			answeredAt = min(answeredAt, w.seen.Started+2)
		}
	}
	m.hasMessage = false
	return w.endOfRounds(nil)
}

// awaitCarefully checks the client's Write before the loop answers it, since the next may then replace it.
func (w writeLatency) awaitCarefully(n uint64) error {
	if w.seen.Started > n {
		return nil
	}
	w.prepare(n)
	if !w.config.validate {
		return nil
	}
	wait := verbs.ByteWait{At: w.echo.Watched, Want: w.number(n), NeverSleep: w.config.poll}
	if err := w.work.qp.AwaitByte(w.work.watch.Context, wait); err != nil {
		return err
	}
	w.work.watch.Arm()
	return w.check(n)
}

// number is the byte of the round after n others.
func (w writeLatency) number(n uint64) byte { return w.echo.Last + byte(n+1) }

// prepare makes the source what both ends write in that round.
func (w writeLatency) prepare(n uint64) {
	if data := w.source(0).Bytes; w.config.validate {
		fillPayload(data, n)
		data[0], data[len(data)-1] = w.number(n), w.number(n)
	}
	w.faults.Before(n, w.target)
}

func (w writeLatency) check(n uint64) error {
	want := w.source(0).Bytes
	if !bytes.Equal(w.target, want) && harness.Settles(w.target, want) && !w.sawDisorder {
		w.sawDisorder = true
		w.log.warn(harness.OutOfOrder)
	}
	return compare(w.target, want, n)
}

// endOfRounds looks for the goodbye, which a server that spins on memory may not have seen come.
func (w writeLatency) endOfRounds(cause error) error {
	m, rounds := w.messages, w.seen.Started
	w.meter.StopClock()
	if w.work.qp.Err() != nil && !m.gotGoodbye() && !w.work.receivesEnded {
		if err := m.awaitGoodbye(); errors.Is(err, errOutOfTurn) {
			return err
		}
	}
	switch {
	case m.gotGoodbye() && m.peerGoodbye.iterations != rounds:
		return errno.Errorf(unix.EPROTO, "the client counted %d rounds, and the server %d", m.peerGoodbye.iterations, rounds)
	case !m.gotGoodbye() && !errors.Is(cause, verbs.ErrPeerDisconnected):
		return w.during(rounds, "waiting for the client to write", cause)
	case rounds > w.seen.Done: // the client may leave as soon as it has seen a Write, before its completion comes
		w.meter.Add(stats.Work{Iterations: 1, Payload: w.config.payload()})
	}
	if m.gotGoodbye() {
		return w.ending.afterGoodbye(rounds, 0)
	}
	return w.ending.clientLeft(rounds)
}

package krping

// In round k of wlat, from 1, the client writes a buffer whose first byte is k. The server spins on
// that byte, and writes the same back. Two krpingd ends put k in the last byte too and spin on that
// one, so that a round covers the whole of both Writes.

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// A writeLatency is one end of wlat.
type writeLatency struct{ *benchmark }

func (w writeLatency) runClient() error { return w.iterate(w.clientRound) }

func (w writeLatency) clientRound(n uint64) (time.Duration, error) {
	w.prepare(n)
	start := time.Now()
	err := w.write()
	if err == nil {
		err = w.await(n)
	}
	if err != nil {
		return 0, w.during(n, "waiting for the server to write", err)
	}
	took := time.Since(start)
	w.work.watch.Disarm()
	w.work.sampler.after(n + 1)
	return took, w.check(n)
}

func (w writeLatency) runServer() error {
	w.work.watch.Arm()
	echoedSinceStop := false
	for n := uint64(0); ; n++ {
		w.prepare(n)
		if err := w.await(n); err != nil {
			return w.endOfRounds(n, false, err)
		}
		if err := w.check(n); err != nil {
			return err
		}
		isRequested := w.ending.isRequested()
		if isRequested && echoedSinceStop {
			return harness.ErrAnswered
		}
		echoedSinceStop = isRequested
		if err := w.write(); err != nil {
			// The client may leave as soon as it has seen this Write, before its completion comes.
			return w.endOfRounds(n+1, true, err)
		}
		w.allowPause()
		w.countRound()
		w.work.sampler.after(n + 1)
	}
}

func (w writeLatency) countRound() {
	w.meter.Add(stats.Work{Iterations: 1, Payload: w.config.payload()})
}

// prepare makes the source what both ends write in the round after n others.
func (w writeLatency) prepare(n uint64) {
	data := w.source(0).Bytes
	if w.config.validate {
		fillPayload(data, n)
	}
	data[0], data[len(data)-1] = byte(n+1), byte(n+1)
	w.faults.Before(n, w.offered.local.Bytes)
}

func (w writeLatency) write() error {
	w.work.queue(verbs.SendRequest{Op: verbs.OpWrite, Remote: w.remote}, w.source(0))
	return w.messages.postAndAwaitWork()
}

func (w writeLatency) await(n uint64) error {
	target := w.offered.local.Bytes
	watched := &target[0]
	if w.messages.peerIsKrpingd() {
		watched = &target[len(target)-1]
	}
	return w.work.qp.AwaitByte(w.work.watch.Context, verbs.ByteWait{At: watched, Want: byte(n + 1), NeverSleep: w.config.poll})
}

func (w writeLatency) check(n uint64) error {
	if !w.config.validate {
		return nil
	}
	return compare(w.offered.local.Bytes, w.source(0).Bytes, n)
}

// endOfRounds looks for the goodbye, which a server that spins on memory has not seen come.
// lastIsUncounted says that cause ended the Write of the last round.
func (w writeLatency) endOfRounds(rounds uint64, lastIsUncounted bool, cause error) error {
	m := w.messages
	w.meter.StopClock()
	if w.work.qp.Err() != nil && !m.gotGoodbye() && !w.work.receivesEnded {
		w.work.outstanding = 0
		if err := m.awaitGoodbye(); errors.Is(err, errOutOfTurn) {
			return err
		}
	}
	switch {
	case m.gotGoodbye() && m.peerGoodbye.iterations != rounds:
		return errno.Errorf(unix.EPROTO, "the client counted %d rounds, and the server %d", m.peerGoodbye.iterations, rounds)
	case !m.gotGoodbye() && !errors.Is(cause, verbs.ErrPeerDisconnected):
		return w.during(rounds, "waiting for the client to write", cause)
	case lastIsUncounted:
		w.countRound()
	}
	if m.gotGoodbye() {
		return w.ending.afterGoodbye(rounds, 0)
	}
	return w.ending.clientLeft(rounds)
}

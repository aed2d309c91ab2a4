package krping

// In round k of wlat, from 1, the client writes a buffer whose first byte is k. The server spins on
// that byte, and writes the same back. Two krpingd ends put k in the last byte too and spin on that
// one, so that a round covers the whole of both Writes.

import (
	"cmp"
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// prepareRound makes the source what both ends write in the round after n others.
func (e *endpoint) prepareRound(n uint64) {
	data := e.source(0).Bytes
	if e.config.validate {
		fillPayload(data, n)
	}
	data[0], data[len(data)-1] = byte(n+1), byte(n+1)
	e.faults.Before(n, e.offered.local.Bytes)
}

func (e *endpoint) writeRound() error {
	e.queue(verbs.SendRequest{Op: verbs.OpWrite, Remote: e.remote}, e.source(0))
	if err := e.post(); err != nil {
		return err
	}
	return e.awaitWork()
}

func (e *endpoint) awaitRound(ctx context.Context, n uint64) error {
	target := e.offered.local.Bytes
	watched := &target[0]
	if e.peerIsKrpingd {
		watched = &target[len(target)-1]
	}
	return e.qp.AwaitByte(ctx, verbs.ByteWait{At: watched, Want: byte(n + 1), NeverSleep: e.config.poll})
}

func (e *endpoint) checkRound(n uint64) error {
	if !e.config.validate {
		return nil
	}
	return compare(e.offered.local.Bytes, e.source(0).Bytes, n)
}

// writeOnce is a round of the client.
func (e *endpoint) writeOnce(n uint64) error {
	e.prepareRound(n)
	start := time.Now()
	err := e.writeRound()
	if err == nil {
		err = e.awaitRound(e.alive, n)
	}
	if err != nil {
		return e.during(n, "waiting for the server to write", err)
	}
	took := time.Since(start)
	e.watchdog.Disarm()
	if err := e.checkRound(n); err != nil {
		return err
	}
	e.countRound(took)
	e.after(n + 1)
	return nil
}

// echoWrites is the server's part. Only the first round is owed to it.
func (e *endpoint) echoWrites() error {
	e.watchdog.Arm()
	for n := uint64(0); e.stop.Err() == nil; n++ {
		e.prepareRound(n)
		if err := e.awaitRound(e.idle, n); err != nil {
			return e.endOfRounds(n, err)
		}
		if err := e.checkRound(n); err != nil {
			return err
		}
		if err := e.writeRound(); err != nil {
			// The client may leave as soon as it has seen this Write, before its completion comes.
			return e.endOfRounds(n+1, err)
		}
		e.watchdog.Disarm()
		e.countRound(0)
		e.after(n + 1)
	}
	return context.Cause(e.stop)
}

// endOfRounds looks for the goodbye, which a server that spins on memory has not seen come.
func (e *endpoint) endOfRounds(rounds uint64, cause error) error {
	e.stopClock()
	if e.qp.Err() != nil && !e.gotGoodbye {
		e.outstanding = 0
		if err := e.awaitMessage(); err == nil && !e.gotGoodbye {
			return errOutOfTurn
		}
	}
	if e.gotGoodbye && e.peerCount != rounds {
		return errno.Errorf(unix.EPROTO, "the client counted %d rounds, and the server %d", e.peerCount, rounds)
	}
	if !e.gotGoodbye && !errors.Is(cause, verbs.ErrPeerDisconnected) {
		return e.during(rounds, "waiting for the client to write", cause)
	}
	e.update(func(s *Status) { s.Iterations, s.PayloadBytes = rounds, rounds*e.config.payload() })
	if e.gotGoodbye {
		return cmp.Or(e.awaitClose(), e.clientLeft(rounds))
	}
	return e.clientLeft(rounds)
}

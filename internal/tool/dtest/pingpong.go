package dtest

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
)

// writePingPong has the ends take turns to write, each spinning on the last byte of its buffer for
// the number of the round.
func (t *test) writePingPong() error {
	t.always("RDMA WRITE PINGPONG %s DATA CHECK", map[bool]string{true: "with", false: "without"}[t.checkData])
	for size := range t.sizes {
		w, round, start := t.newWriter(size), t.serve, time.Now()
		if !t.isServer() {
			round = t.clientRound
		}
		for n := 1; n <= t.burst; n++ {
			t.Before(n - 1)
			if err := round(w, size, n); err != nil {
				return fmt.Errorf("in round %d of size %d: %w", n, size, err)
			}
		}
		t.reportRounds("RDMA write", t.burst, size, time.Since(start))
	}
	return nil
}

// clientRound is a round of the client.
func (t *test) clientRound(w *writer, size, n int) error {
	sent, echo := t.source.Bytes[:size], t.target.Bytes[:size]
	if patterns := []byte{0x00, 0xff, 0x55, 0xaa}; t.checkData && (n-1)%5 < len(patterns) {
		harness.Fill(sent, patterns[(n-1)%5])
	} else if t.checkData {
		rand.Read(sent)
	}
	sent[size-1] = byte(n)
	start := time.Now()
	if err := w.post(); err != nil {
		return err
	}
	if err := t.awaitRound(size, n); err != nil {
		return err
	}
	took := time.Since(start)
	if t.checkData && !harness.Settles(echo, sent) {
		return harness.Mismatch("", echo, sent)
	}
	t.forget(size, n)
	t.Meter.Add(stats.Work{Iterations: 1, Payload: 2 * uint64(size), Took: took})
	return w.drain()
}

// serve is a round of the server.
func (t *test) serve(w *writer, size, n int) error {
	if err := t.awaitRound(size, n); err != nil {
		return err
	}
	t.source.Bytes[size-1] = byte(n)
	if t.checkData {
		copy(t.source.Bytes, t.target.Bytes[:size])
	}
	t.forget(size, n)
	if err := w.post(); err != nil {
		return err
	}
	t.Meter.Add(stats.Work{Iterations: 1, Payload: 2 * uint64(size)})
	// If the client has left too soon, the wait for the next round says so.
	return t.link.IgnorePeerClose(w.drain())
}

func (t *test) awaitRound(size, n int) error {
	t.watch.Arm()
	defer t.watch.Disarm()
	err := t.link.EP.AwaitByte(t.watch.Context, t.target.LMR, size-1, byte(n))
	if err == nil {
		t.Arrived(n-1, t.target.Bytes[:size])
	}
	return cmp.Or(context.Cause(t.watch), err)
}

// forget clears the buffer after the last round of a size, or a byte of it might pass for a round of the next.
func (t *test) forget(size, n int) {
	if n == t.burst {
		clear(t.target.Bytes[:size])
	}
}

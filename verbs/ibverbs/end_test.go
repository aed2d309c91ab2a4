//go:build ibverbs && lab

package ibverbs

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// fallSilent puts a QP in its error state, and sends the peer no disconnect.
func (q *qp) fallSilent() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.halted = true
	q.halt()
}

func statusOfAPost(t *testing.T, q *qp, meanwhile func()) verbs.Status {
	_, err := q.PostSend([]verbs.SendRequest{{Op: verbs.OpWrite}})
	testenv.Must(t, err)
	meanwhile()
	var out [1]verbs.Completion
	_, err = q.sendCQ.Wait(testenv.Context(t), out[:])
	testenv.Must(t, err)
	return out[0].Status
}

func statusOfALoop(t *testing.T, q *qp, meanwhile func()) verbs.Status {
	l, err := loop.New(q, loop.Config{CQ: q.sendCQ, Requests: []verbs.SendRequest{{Op: verbs.OpWrite}}, Depth: 1, SignalEvery: 1})
	testenv.Must(t, err)
	defer l.Close()
	for ctx := testenv.Context(t); ; meanwhile() {
		progress, err := l.Run(ctx, 1)
		testenv.Must(t, err)
		if len(progress.Others) > 0 {
			return progress.Others[0].Status
		}
	}
}

func TestWorkThatRunsOutOfRetries(t *testing.T) {
	d, addr := guestDevice(t)
	if d.info.Transport == verbs.IWARP {
		t.Skip("iWARP leaves retries to TCP")
	}
	params := verbs.ConnParams{AckTimeout: time.Millisecond, Retries: new(1)}
	for name, statusOf := range map[string]func(*testing.T, *qp, func()) verbs.Status{"Post": statusOfAPost, "Loop": statusOfALoop} {
		t.Run(name+"/SilentPeer", func(t *testing.T) {
			active, passive := connectPair(t, d, addr, params)
			passive.fallSilent()
			testenv.Equal(t, "the status", statusOf(t, active.qp, func() {}), verbs.RetriesExceeded)
			testenv.Fails(t, active.Err(), unix.ETIMEDOUT, "stopped answering")
		})
		t.Run(name+"/LateDisconnect", func(t *testing.T) {
			active, passive := connectPair(t, d, addr, params)
			passive.fallSilent()
			status := statusOf(t, active.qp, func() {
				active.sendCQ.prefetch()
				active.endByPeer(verbs.ErrPeerDisconnected)
			})
			testenv.Equal(t, "the status", status, verbs.Flushed)
			testenv.Fails(t, active.Err(), verbs.ErrPeerDisconnected)
		})
	}
}

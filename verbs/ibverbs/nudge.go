//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import "time"

// siw misses a message that arrives just after its handshake, until more bytes follow. Between two
// siw ends nobody else would send them. So until a message has come back, empty Writes follow the
// first post, each after twice the wait of the last.
const (
	firstNudge = 50 * time.Millisecond
	maxNudges  = 8
)

// A nudger is guarded by its QP's lock.
type nudger struct {
	timer *time.Timer
	sent  int
}

func (n *nudger) start(q *qp) {
	if q.device.vendor != vendorSiw || n.timer != nil || n.sent == maxNudges {
		return
	}
	n.timer = q.afterFunc(firstNudge, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if n.sent < maxNudges {
			C.krp_post_empty_write(q.c, idNudge) // if it fails, the QP is about to
			n.sent++
			n.timer.Reset(firstNudge << n.sent)
		}
	})
}

func (n *nudger) stop() {
	if n.timer != nil && n.sent < maxNudges {
		n.timer.Stop()
	}
	n.sent = maxNudges
}

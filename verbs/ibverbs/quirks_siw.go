//go:build ibverbs

package ibverbs

// The work-arounds for Linux's Soft-iWARP. Each does nothing on another device.

// #include "glue.h"
import "C"

import (
	"time"

	"github.com/krpingd/krpingd/verbs/internal/provider"
)

func (d *device) isSiw() bool { return d.vendor == vendorSiw }

// createFiller makes a CQ that lies across offset 1 MiB of the device's mappings, so that no other
// queue starts there. siw's library takes that for a failure, which limits the number of connections.
func (d *device) createFiller() {
	if d.isSiw() {
		d.filler = C.ibv_create_cq(d.context, 32768, nil, nil, 0)
	}
}

// mustSignal reports whether to ask for a completion that the application does not want. siw lets
// later work overtake a Read, so the completion of that work does not show that the Read has ended.
func (d *device) mustSignal(op *provider.OpInfo) bool { return op.HasResponse && d.isSiw() }

// padEmptyReceive gives the last receive an SGE if it has none, since siw refuses an empty list.
func (b *batch) padEmptyReceive(d *device) {
	if last := &b.work[len(b.work)-1]; last.sges == 0 && d.isSiw() {
		last.sges, b.sges = 1, append(b.sges, C.struct_ibv_sge{})
	}
}

// noteReceive follows each message from the peer, with the QP's lock held.
func (q *qp) noteReceive() {
	if q.device.isSiw() {
		q.nudges.stop()
		q.lastReceive = time.Now()
		q.held.release(q)
	}
}

// awaitFINGap returns once the gap since the last receive has passed, or the QP has ended.
func (q *qp) awaitFINGap() {
	q.mu.Lock()
	gap := provider.SiwFINGap - time.Since(q.lastReceive)
	q.mu.Unlock()
	if gap > 0 {
		select {
		case <-time.After(gap):
		case <-q.Done():
		}
	}
}

// A hold keeps posted work from the device until the gap after an acceptance is over, or a message has come. It is
// guarded by its QP's lock, and bounded by the send queue's records.
type hold struct {
	timer *time.Timer // nil unless it is holding
	work  []C.struct_krp_work
	sges  []C.struct_ibv_sge
}

func (h *hold) start(q *qp) {
	if !q.device.isSiw() || !q.lastReceive.IsZero() {
		return
	}
	h.timer = q.afterFunc(provider.SiwReplyGap, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		h.release(q)
	})
}

// keeps reports whether it has taken a copy of b, to post later.
func (h *hold) keeps(b *batch) bool {
	if h.timer != nil {
		h.work, h.sges = append(h.work, b.work...), append(h.sges, b.sges...)
	}
	return h.timer != nil
}

func (h *hold) release(q *qp) {
	if h.timer == nil {
		return
	}
	h.timer.Stop()
	if w := &q.sends; len(h.work) > 0 && !q.halted {
		w.work, w.sges = append(w.work[:0], h.work...), append(w.sges[:0], h.sges...)
		if _, err := q.postResult(q.postBatch(), len(w.work), nil, q.sendCQ); err != nil {
			q.endSoonLocked(err)
		}
	}
	*h = hold{}
}

// maxNudges is the most empty Writes that follow the first post, each after twice the wait of the
// last: see [provider.SiwFirstNudge]. Each takes a place in the send queue.
const maxNudges = 8

// A nudger is guarded by its QP's lock.
type nudger struct {
	timer *time.Timer
	sent  int
}

func (n *nudger) start(q *qp) {
	if !q.device.isSiw() || n.timer != nil || n.sent == maxNudges {
		return
	}
	n.timer = q.afterFunc(provider.SiwFirstNudge, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if n.sent < maxNudges {
			C.krp_post_empty_write(q.c, idNudge, 0) // if it fails, the QP is about to
			n.sent++
			n.timer.Reset(provider.SiwFirstNudge << n.sent)
		}
	})
}

func (n *nudger) stop() {
	if n.timer != nil && n.sent < maxNudges {
		n.timer.Stop()
	}
	n.sent = maxNudges
}

// ackPrompts counts the empty Writes that have followed the work up to one record. It is guarded by its QP's lock.
type ackPrompts struct {
	after uint32
	sent  int
}

// Unacknowledged is 0 on a NIC, which completes work only when the peer has acknowledged it.
func (q *qp) Unacknowledged() int {
	if !q.device.isSiw() {
		return 0
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.connected || q.halted {
		return 0
	}
	p := &q.ackPrompts
	if p.after != q.sends.oldest {
		*p = ackPrompts{after: q.sends.oldest}
	}
	state, _ := tcpInfo(q.keepalive.local, q.keepalive.remote)
	queued := max(state.unacknowledged-p.sent*provider.EmptyWriteLen, 0)
	if queued > 0 && state.Notsent_bytes == 0 && p.sent < provider.AckPrompts && q.sends.records.Len() == 0 && q.held.timer == nil {
		C.krp_post_empty_write(q.c, idNudge, 0) // If this fails, the QP is about to fail too.
		p.sent++
	}
	return queued
}

// withRoomForEmptyWrites returns the depth to ask of the device for a send queue.
func (d *device) withRoomForEmptyWrites(depth int) int {
	if d.isSiw() {
		depth += maxNudges + provider.AckPrompts
	}
	return min(depth+1, d.info.Limits.QueueDepth) // with a keepalive
}

//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import "time"

// replyGap is how long siw waits to speak first on a connection that it accepted. An initiator
// that is siw too drops the connection, if a message comes right behind the MPA reply.
const replyGap = 150 * time.Millisecond

// A hold keeps posted work from the device until the gap is over, or a message has come. It is
// guarded by its QP's lock, and bounded by the send queue's records.
type hold struct {
	timer *time.Timer // nil unless it is holding
	work  []C.struct_krp_work
	sges  []C.struct_ibv_sge
}

func (h *hold) start(q *qp) {
	if q.device.vendor != vendorSiw || !q.lastReceive.IsZero() {
		return
	}
	h.timer = q.afterFunc(replyGap, func() {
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

//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// rxeWithInvalidate is the kernel's flag, which rxe hands on in place of IBV_WC_WITH_INV.
const rxeWithInvalidate = 1 << 2

// complete records a completion, and puts in out the next one that the application is to see, if
// there is one. q is nil if it has been closed. A failed completion has no valid opcode, so the ID
// tells the kind.
func (q *qp) complete(c *cq, wc *C.struct_ibv_wc, out *verbs.Completion) bool {
	if q == nil {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	kind, sequence := uint64(wc.wr_id)&^0xffffffff, uint32(wc.wr_id)
	flushed := wc.status == C.IBV_WC_WR_FLUSH_ERR
	if flushed || kind == idNudge {
		q.endSoonLocked(nil)
	}
	if uint64(wc.wr_id)&idLoop != 0 {
		q.completeForLoop(wc)
		return false
	}
	if kind == idKeepalive {
		q.keepalive.complete(q, wc)
		return false
	}
	if kind == idSharedRecv {
		done := record{id: q.srq.release(sequence), op: verbs.OpRecv}
		q.finish(&done, wc)
		*out = q.report(&done)
		return true
	}

	w := &q.sends
	if kind == idRecv {
		w = &q.receives
	}
	ahead := sequence - w.oldest
	if flushed || kind == idNudge || ahead >= uint32(w.records.Len()) {
		return false
	}
	q.finish(w.records.At(int(ahead)), wc)
	for i := int(ahead) - 1; i >= 0 && !w.records.At(i).awaited && !w.records.At(i).finished; i-- {
		w.records.At(i).finished = true
	}
	done := w.nextDue(false)
	if done == nil {
		return false
	}
	*out = q.report(done)
	if w.records.Len() > 0 && w.records.At(0).finished {
		c.recordsDue.Store(true)
	}
	return true
}

func (q *qp) finish(r *record, wc *C.struct_ibv_wc) {
	r.finished, r.status = true, verbs.Status(wc.status)
	switch {
	case r.status == verbs.Flushed:
	case r.status != verbs.Success:
		r.finished = q.failWork(r.op, wc)
	case r.op == verbs.OpRecv:
		q.noteReceive()
		q.keepalive.mayStart = true
		r.length = int(wc.byte_len)
		r.hasImmediate = wc.opcode == C.IBV_WC_RECV_RDMA_WITH_IMM
		r.sendImmediate = !r.hasImmediate && wc.wc_flags&C.IBV_WC_WITH_IMM != 0
		if r.hasImmediate || r.sendImmediate {
			r.immediate = wc.anon0
		}
		if q.isDatagram {
			r.sourceLID, r.sourceQPN = uint16(wc.slid), uint32(wc.src_qp)
		}
		if wc.wc_flags&C.IBV_WC_WITH_INV != 0 || q.device.vendor == vendorRxe && wc.wc_flags&rxeWithInvalidate != 0 {
			r.invalidated = *(*verbs.Key)(unsafe.Pointer(&wc.anon0))
		}
	}
}

// failWork handles a failed completion, and reports whether it has ended the QP. A peer that disconnects stops
// acknowledging, so the retries can run out before its disconnect event arrives. The QP then waits for that
// event, and the work is reported when the QP has ended.
func (q *qp) failWork(op verbs.Opcode, wc *C.struct_ibv_wc) (hasEnded bool) {
	cause := q.completionError(op, wc)
	if verbs.Status(wc.status) != verbs.RetriesExceeded || q.id == nil {
		q.endLocked(cause)
		return true
	}
	q.fallbackCause = cmp.Or(q.fallbackCause, cause)
	q.endSoonLocked(nil)
	return false
}

// statusAtEnd returns the status of work that was unfinished when the QP ended. The device has reported that status, if any.
func (q *qp) statusAtEnd(reported verbs.Status) verbs.Status {
	if reported == verbs.RetriesExceeded && errors.Is(q.Err(), q.fallbackCause) {
		return reported
	}
	return verbs.Flushed
}

func (q *qp) report(r *record) verbs.Completion {
	if !r.finished {
		r.status = q.statusAtEnd(r.status)
	}
	return verbs.Completion{
		ID: r.id, QP: q.number, Status: r.status, Op: r.op, Length: r.length,
		Invalidated: r.invalidated, HasImmediate: r.hasImmediate, SendImmediate: r.sendImmediate, Immediate: r.immediate,
		SourceLID: r.sourceLID, SourceQPN: r.sourceQPN,
	}
}

// nextDue removes records up to the next that the application is to see, and returns it or nil.
func (w *workQueue) nextDue(flush bool) *record {
	for w.records.Len() > 0 && (flush || w.records.At(0).finished) {
		r := w.pop()
		if r.signaled || !r.finished || r.status != verbs.Success {
			return r
		}
	}
	return nil
}

func (q *qp) completionError(op verbs.Opcode, wc *C.struct_ibv_wc) error {
	if err := q.device.checkPort(int(q.port.Load())); errors.Is(err, unix.ENETDOWN) {
		return err // which is news that may come later
	}
	if status := verbs.Status(wc.status); status == verbs.RetriesExceeded {
		return errno.Errorf(unix.ETIMEDOUT, "the peer stopped answering: %v: %v", op, status)
	}
	return errno.Errorf(unix.EPROTO, "%s reports: %v: %s, vendor code %#x",
		q.device.info.Name, op, C.GoString(C.ibv_wc_status_str(wc.status)), uint32(wc.vendor_err))
}

// deliver puts in out what the QP owes to c, and returns how many.
func (q *qp) deliver(c *cq, flush bool, out []verbs.Completion) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := 0
	for _, side := range [...]struct {
		cq    *cq
		queue *workQueue
	}{{q.sendCQ, &q.sends}, {q.recvCQ, &q.receives}} {
		for ; side.cq == c && n < len(out); n++ {
			done := side.queue.nextDue(flush)
			if done == nil {
				break
			}
			out[n] = q.report(done)
		}
	}
	return n
}

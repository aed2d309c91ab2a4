//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// causeDelay is how long a QP that has failed waits to learn why. The flush, the error completion,
// the asynchronous event and the disconnect come by different roads, in any order.
const causeDelay = 200 * time.Millisecond

// endSoon ends the QP soon, by when a better cause may have come. cause may be nil.
func (q *qp) endSoon(cause error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.endSoonLocked(cause)
}

func (q *qp) endSoonLocked(cause error) {
	q.pendingCause = cmp.Or(q.pendingCause, cause)
	if q.timer == nil && q.alive.Err() == nil {
		q.timer = q.afterFunc(causeDelay, func() {
			q.mu.Lock()
			// This end is about to disconnect, and the event that follows must not be taken for the cause.
			q.pendingCause = cmp.Or(q.pendingCause, q.fallbackCause)
			q.mu.Unlock()
			q.endByPeer(errno.Errorf(unix.EPROTO, "%s put the QP in its error state, and gave no cause", q.device.info.Name))
		})
	}
}

// endByPeer ends the QP with its pendingCause, or else with cause.
func (q *qp) endByPeer(cause error) {
	// The peer may be leaving because of work that failed here, which is then the real cause.
	// Its completion can trail the news, but not the change of state.
	_ = q.whileAlive(func() error {
		q.halt()
		return nil
	})
	q.sendCQ.prefetch()
	q.recvCQ.prefetch()
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.connected && q.device.info.Transport == verbs.IWARP {
		// A link that goes down takes the connection along, and that news may come first.
		if err := q.device.checkPort(int(q.port.Load())); errors.Is(err, unix.ENETDOWN) {
			q.pendingCause = err
		}
	}
	q.endLocked(cmp.Or(q.pendingCause, cause))
}

func (q *qp) end(cause error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.endLocked(cause)
}

// fail is end for a QP whose state may be broken. Its waiters wake even if the end panics.
func (q *qp) fail(cause error) {
	defer func() {
		q.die(cause)
		q.sendCQ.announce()
		q.recvCQ.announce()
	}()
	q.end(cause)
}

// afterFunc is [time.AfterFunc] in which a panic fails the QP.
func (q *qp) afterFunc(delay time.Duration, act func()) *time.Timer {
	return time.AfterFunc(delay, func() {
		defer provider.Recover(q.fail)
		act()
	})
}

// halt stops the device's work. It disconnects on this side too, for until then an InfiniBand peer
// waits. Both calls fail only if there is nothing left to stop.
func (q *qp) halt() {
	if q.id != nil && !q.halted {
		C.rdma_disconnect(q.id.c)
	}
	C.ibv_modify_qp(q.c, &C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, C.IBV_QP_STATE)
	q.halted = true
}

func (q *qp) endLocked(cause error) {
	if q.alive.Err() != nil {
		return
	}
	if q.timer != nil {
		q.timer.Stop()
	}
	q.nudges.stop()
	q.keepalive.stop()
	q.halt()
	q.held.release(q)
	q.die(cause)
	q.sendCQ.announce()
	q.recvCQ.announce()
}

//go:build ibverbs

package ibverbs

// A reliable connection that sends nothing never learns that its path has died, and the end that only
// lends its memory sends nothing. So a QP that has been idle for a while sends an empty Write, which
// the peer's device answers unseen, and which fails the QP if it goes unanswered.

// #include "glue.h"
import "C"

import (
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

const keepaliveEvery = 10 * time.Second

// A keepalive is guarded by its QP's lock.
type keepalive struct {
	timer *time.Timer
	// mayStart is false in an iWARP server until it has heard from its client.
	mayStart bool
	inFlight atomic.Bool
	// busy says that a loop has completed work since the last look.
	busy bool
	// completed is the number of the send queue's oldest record at the last look.
	completed     uint32
	local, remote netip.AddrPort
}

func (k *keepalive) start(q *qp, conn verbs.ConnInfo, accepted bool) {
	// siw's hold covers the only moment at which it minds a server that speaks first.
	k.mayStart = k.mayStart || !accepted || q.device.info.Transport != verbs.IWARP || q.device.isSiw()
	k.local, k.remote = conn.Local, conn.Remote
	k.timer = q.afterFunc(keepaliveEvery, func() {
		if k.inFlight.Load() {
			q.sendCQ.prefetch() // since nobody else has polled
		}
		q.mu.Lock()
		defer q.mu.Unlock()
		if !q.halted {
			k.look(q)
			k.timer.Reset(keepaliveEvery)
		}
	})
}

func (k *keepalive) look(q *qp) {
	if silent := q.device.unacknowledgedFor(k.local, k.remote); silent >= siwDeadAfter {
		q.endLocked(errno.Errorf(unix.ETIMEDOUT, "the peer's host stopped answering %v ago", silent.Round(time.Second)))
		return
	}
	idle := q.sends.oldest == k.completed && !k.busy
	k.completed, k.busy = q.sends.oldest, false
	// The device may have no more room than was asked of it. Work that fills the queue does the same job.
	if idle && k.mayStart && !k.inFlight.Load() && q.sends.records.Len() < q.device.info.Limits.QueueDepth {
		k.inFlight.Store(C.krp_post_empty_write(q.c, idKeepalive, C.IBV_SEND_SIGNALED) == 0) // or else the QP is about to fail
	}
}

func (k *keepalive) complete(q *qp, wc *C.struct_ibv_wc) {
	k.inFlight.Store(false)
	if wc.status != C.IBV_WC_SUCCESS && wc.status != C.IBV_WC_WR_FLUSH_ERR {
		q.failWork(verbs.OpWrite, wc)
	}
}

func (k *keepalive) stop() {
	if k.timer != nil {
		k.timer.Stop()
	}
}

// withRoomForKeepalives returns the depth to ask of the device for a CQ, whose QPs may each have one in it.
func (d *device) withRoomForKeepalives(depth int) int {
	return min(depth+min(depth, 1024), d.info.Limits.CQDepth)
}

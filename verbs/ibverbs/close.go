//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

func (q *qp) Disconnect() {
	q.awaitFINGap()
	if q.beginOrderlyClose() {
		select {
		case <-q.Done():
		case <-time.After(closeLimit):
		}
	}
	q.end(verbs.ErrDisconnected)
}

// closeLimit is how long an iWARP NIC gets to close its TCP connection.
const closeLimit = 100 * time.Millisecond

// beginOrderlyClose reports whether to wait for the event that ends the QP. Intel's NIC resets a
// connection that is still open when its QP goes to the error state.
func (q *qp) beginOrderlyClose() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.device.info.Transport != verbs.IWARP || q.device.isSiw() || !q.connected || q.halted {
		return false
	}
	q.pendingCause = cmp.Or(q.pendingCause, verbs.ErrDisconnected)
	return C.rdma_disconnect(q.id.c) == 0
}

func (q *qp) Close() error {
	q.Disconnect()
	if q.srq != nil {
		q.recvCQ.prefetch() // or the SRQ would lose the slots of receives that nobody polled
	}
	q.handshaking.Lock()
	defer q.handshaking.Unlock()
	q.mu.Lock()
	destroyed, id := q.c, q.id
	q.c, q.id = nil, nil
	q.mu.Unlock()
	if destroyed == nil {
		return provider.ErrClosed("QP")
	}
	q.setListed(nil)
	// The id goes first, because on iWARP it holds a reference to the QP.
	id.destroy()
	q.ending.Wait()
	defer provider.ReleaseAll(q.dependencies())
	q.sends.free()
	q.receives.free()
	code := C.ibv_destroy_qp(destroyed)
	if errors.Is(codeError(code), unix.EBUSY) { // as rxe and devices with type 2A windows say
		q.pd.dropWindowsOf(q)
		code = C.ibv_destroy_qp(destroyed)
	}
	if q.to.handle != nil {
		C.ibv_destroy_ah(q.to.handle)
	}
	return q.device.destroyed("QP", code)
}

//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/spin"
)

// causeDelay is how long a QP that has failed waits to learn why. The flush, the error completion,
// the asynchronous event and the disconnect come by different roads, in any order.
const causeDelay = 200 * time.Millisecond

// finGap is how long after a receive siw waits to disconnect. A peer that is siw too fails its Send,
// if the FIN comes back before its transmit routine has returned.
const finGap = 50 * time.Millisecond

// A qp is not made on a connection manager's id, so that it can exist, with receives posted,
// before there is any address to connect to.
type qp struct {
	seal.Provider
	device         *device
	pd             *pd
	sendCQ, recvCQ *cq
	srq            *srq
	number         uint32
	port           atomic.Uint32 // once it is connecting
	// alive ends with the QP, and has the cause.
	alive context.Context
	die   context.CancelCauseFunc

	// ending is the one goroutine that the connection manager may start, when it sets peerEnded.
	ending    sync.WaitGroup
	peerEnded atomic.Bool

	// handshaking keeps Close away while a handshake call uses c. It comes before mu.
	handshaking sync.Mutex

	mu                         sync.Mutex
	c                          *C.struct_ibv_qp // nil once closed
	id                         *cmID
	accepting                  *cmID // until the handshake ends
	claimed, connected, halted bool
	sends, receives            workQueue
	// pendingCause is the cause so far of a QP that has failed and is yet to end.
	pendingCause error
	timer        *time.Timer
	nudges       nudger
	held         hold
	// lastReceive is kept only on siw.
	lastReceive time.Time
}

func (d *device) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	q := &qp{device: d}
	q.pd, _ = config.PD.(*pd)
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	q.srq, _ = config.SRQ.(*srq)
	if q.pd == nil || q.pd.device != d || q.sendCQ == nil || q.sendCQ.device != d || q.recvCQ == nil || q.recvCQ.device != d ||
		config.SRQ != nil && (q.srq == nil || q.srq.pd != q.pd) {
		return nil, provider.ErrForeignParts
	}
	if err := provider.CheckQueues(config, d.info.Limits); err != nil {
		return nil, err
	}
	if err := provider.AcquireAll(q.dependencies()); err != nil {
		return nil, err
	}
	sges := max(config.MaxSGEs, 1)
	if err := q.create(config.SendDepth, config.RecvDepth, sges); err != nil {
		provider.ReleaseAll(q.dependencies())
		return nil, d.cannot("create a QP", err)
	}
	q.alive, q.die = context.WithCancelCause(context.Background())
	q.sends = newWorkQueue(config.SendDepth, sges, C.sizeof_struct_ibv_send_wr)
	q.receives = newWorkQueue(config.RecvDepth, sges, C.sizeof_struct_ibv_recv_wr)
	q.setListed(q)
	if err := context.Cause(d.alive); err != nil {
		q.end(err)
	}
	return q, nil
}

func (q *qp) create(sendDepth, recvDepth, sges int) error {
	d := q.device
	if d.vendor == vendorSiw {
		sendDepth = min(sendDepth+maxNudges, d.info.Limits.QueueDepth)
	}
	attr := C.struct_ibv_qp_init_attr{send_cq: q.sendCQ.c, recv_cq: q.recvCQ.c, qp_type: C.IBV_QPT_RC}
	attr.cap = C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(sendDepth), max_recv_wr: C.uint32_t(max(recvDepth, 1)),
		max_send_sge: C.uint32_t(sges), max_recv_sge: C.uint32_t(sges),
	}
	if q.srq != nil {
		attr.srq = q.srq.c
	}
	var err error
	q.c, err = C.ibv_create_qp(q.pd.c, &attr)
	if q.c == nil {
		return cmp.Or(err, error(unix.EIO))
	}
	q.number = uint32(q.c.qp_num)

	// Receives can be posted from state INIT on. Connecting sets the real port and rights.
	state := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT, port_num: 1}
	mask := C.int(C.IBV_QP_STATE | C.IBV_QP_ACCESS_FLAGS)
	if d.info.Transport != verbs.IWARP {
		mask |= C.IBV_QP_PORT | C.IBV_QP_PKEY_INDEX
	}
	if err = codeError(C.ibv_modify_qp(q.c, &state, mask)); err != nil {
		C.ibv_destroy_qp(q.c)
	}
	return err
}

func (q *qp) dependencies() []*provider.Usage {
	used := []*provider.Usage{&q.pd.usage, &q.sendCQ.usage, &q.recvCQ.usage}
	if q.srq != nil {
		used = append(used, &q.srq.usage)
	}
	return used
}

// setListed lets events and completions find the QP or, given nil, stops them.
func (q *qp) setListed(as *qp) {
	q.sendCQ.setQP(q.number, as)
	q.recvCQ.setQP(q.number, as)
	d := q.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.qps[q.number] = as
	if as == nil {
		delete(d.qps, q.number)
	}
}

func (q *qp) Number() uint32        { return q.number }
func (q *qp) Done() <-chan struct{} { return q.alive.Done() }
func (q *qp) Err() error            { return context.Cause(q.alive) }

func (q *qp) Disconnect() {
	q.mu.Lock()
	gap := finGap - time.Since(q.lastReceive)
	q.mu.Unlock()
	if gap > 0 {
		select {
		case <-time.After(gap):
		case <-q.Done():
		}
	}
	q.end(verbs.ErrDisconnected)
}

func (q *qp) AwaitByte(ctx context.Context, wait verbs.ByteWait) error {
	// Go has no atomic byte, so this loads the word around it, which is on the same page.
	offset := uintptr(unsafe.Pointer(wait.At)) % 4
	word := (*uint32)(unsafe.Add(unsafe.Pointer(wait.At), -int(offset)))
	return spin.Until(ctx, wait.NeverSleep, q.Err, func() (reached, moved bool) {
		var bytes [4]byte
		binary.NativeEndian.PutUint32(bytes[:], atomic.LoadUint32(word))
		return bytes[offset] == wait.Want, false
	})
}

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
	if q.connected && !q.halted {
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
	q.halt()
	q.held.release(q)
	q.die(cause)
	q.sendCQ.announce()
	q.recvCQ.announce()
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
	return q.device.destroyed("QP", code)
}

// Packets has nothing to tell, since a NIC counts for a whole port.
func (*qp) Packets() (verbs.PacketCounters, bool) { return verbs.PacketCounters{}, false }

//go:build ibverbs

package ibverbs

// Drivers differ in what they complete, and when: siw lets a Write overtake a Read and drops work
// that is posted as its connection ends, and a removed device flushes nothing. So a QP keeps its
// own record of outstanding work:
//
//  1. PostSend and PostRecv record each request, and give the device its sequence number.
//  2. complete matches a completion to its record. It ignores the device's flushes.
//  3. deliver hands records out in the order posted. Once the QP has ended and the device has no
//     more to say, it flushes what is left.

// #include "glue.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// A work request's ID on the device is one of these and a sequence number, or a slot of an SRQ.
const (
	idSend = iota << 32
	idRecv
	idSharedRecv
	idNudge
	idKeepalive
	// idLoop is KRP_LOOP_ID.
	idLoop = 1 << 63
)

type record struct {
	id     uint64
	op     verbs.Opcode
	length int
	// signaled work is reported to the application, and awaited work by the device.
	signaled, awaited           bool
	invalidated                 verbs.Key
	immediate                   [4]byte
	hasImmediate, sendImmediate bool
	sourceLID                   uint16
	sourceQPN                   uint32
	finished                    bool
	status                      verbs.Status
}

// A workQueue is the record of one queue, and the room in which its posts are built.
type workQueue struct {
	records provider.Ring[record]
	oldest  uint32 // the sequence number of the first record
	batch
}

// A batch is the requests of one post.
type batch struct {
	// domain has the regions of the requests.
	domain  *pd
	maxSGEs int
	work    []C.struct_krp_work
	// These two are linked by pointers, so they are in C's memory.
	sges []C.struct_ibv_sge
	wrs  unsafe.Pointer
}

func (p *pd) newBatch(depth, sges int, wrSize C.size_t) batch {
	depth = max(depth, 1)
	list := (*C.struct_ibv_sge)(C.malloc(C.size_t(depth*sges) * C.sizeof_struct_ibv_sge))
	return batch{
		domain: p, maxSGEs: sges, work: make([]C.struct_krp_work, 0, depth),
		sges: unsafe.Slice(list, depth*sges)[:0], wrs: C.malloc(C.size_t(depth) * wrSize),
	}
}

func (p *pd) newWorkQueue(depth, sges int, wrSize C.size_t) workQueue {
	return workQueue{records: provider.NewRing[record](depth), batch: p.newBatch(depth, sges, wrSize)}
}

func (b *batch) free() {
	C.free(unsafe.Pointer(unsafe.SliceData(b.sges)))
	C.free(b.wrs)
}

func (b *batch) reset() { b.work, b.sges = b.work[:0], b.sges[:0] }

// add leaves out empty elements, since to some devices a length of 0 means 2 GiB.
func (b *batch) add(work C.struct_krp_work, list []verbs.SGE) {
	for _, sge := range list {
		if len(sge.Bytes) > 0 {
			work.sges++
			address := uint64(provider.AddressOf(sge.Bytes)) + b.domain.shiftOf(sge.Key)
			b.sges = append(b.sges, C.struct_ibv_sge{addr: C.uint64_t(address), length: C.uint32_t(len(sge.Bytes)), lkey: C.uint32_t(sge.Key)})
		}
	}
	b.work = append(b.work, work)
}

func (b *batch) addReceive(d *device, id C.uint64_t, list []verbs.SGE) {
	b.add(C.struct_krp_work{id: id}, list)
	b.padEmptyReceive(d)
}

// nextID is that of the next request to join the batch.
func (w *workQueue) nextID(kind uint64) C.uint64_t {
	return C.uint64_t(kind | uint64(w.oldest+uint32(w.records.Len()+len(w.work))))
}

func (w *workQueue) full() bool { return w.records.Len()+len(w.work) == w.records.Cap() }

func (w *workQueue) pop() *record {
	w.oldest++
	return w.records.Pop()
}

func (q *qp) PostSend(requests []verbs.SendRequest) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.c == nil:
		return 0, provider.ErrClosed("QP")
	case !q.connected && q.alive.Err() == nil:
		return 0, provider.ErrNotConnected
	}
	q.pd.mu.RLock()
	defer q.pd.mu.RUnlock()
	w := &q.sends
	w.reset()
	var refusal error
	for i := 0; i < len(requests) && refusal == nil; i++ {
		refusal = q.prepareSend(&requests[i])
	}

	posted := C.struct_krp_posted{count: C.int(len(w.work))}
	if posted.count > 0 && !q.halted && !q.held.keeps(&w.batch) {
		posted = q.postBatch()
	}
	count, err := q.postResult(posted, len(w.work), refusal, q.sendCQ)
	for i := range requests[:count] {
		r := &requests[i]
		length, _ := provider.Measure(r.Local, w.maxSGEs, q.device.info.Limits.MessageSize)
		*w.records.Push() = record{
			id: r.ID, op: r.Op, length: length, signaled: r.Flags&verbs.Unsignaled == 0, awaited: w.work[i].flags&C.IBV_SEND_SIGNALED != 0,
		}
	}
	return count, err
}

func (q *qp) postBatch() C.struct_krp_posted {
	w := &q.sends
	q.nudges.start(q)
	return C.krp_post_send(q.c, &w.work[0], C.int(len(w.work)), unsafe.SliceData(w.sges), (*C.struct_ibv_send_wr)(w.wrs))
}

func (q *qp) prepareSend(request *verbs.SendRequest) error {
	w := &q.sends
	work, err := q.translate(request)
	if err != nil {
		return err
	}
	if w.full() {
		return provider.ErrSendQueueFull
	}
	work.id = w.nextID(idSend)
	w.add(work, request.Local)
	return nil
}

// translate checks a request, and returns it with no ID and no SGEs.
func (q *qp) translate(request *verbs.SendRequest) (work C.struct_krp_work, err error) {
	info := &q.device.info
	if err := provider.CheckShape(request); err != nil {
		return work, err
	}
	op := provider.Op(request.Op)
	if !info.Features.Has(op.Needs) {
		return work, info.Require(op.Needs)
	}
	opcode, found := deviceOpcode(request.Op)
	if !found {
		return work, provider.ErrUnimplemented(request.Op)
	}
	work.opcode, work.remote_addr, work.key = opcode, C.uint64_t(request.Remote.Addr), C.uint32_t(request.Remote.Key)
	work.compare_add, work.swap = C.uint64_t(request.CompareAdd), C.uint64_t(request.Swap)
	maxSGEs := q.sends.maxSGEs
	if op.HasResponse {
		maxSGEs = min(maxSGEs, info.Limits.ReadSGEs)
	}
	if op.HasImmediate {
		work.immediate = C.uint32_t(binary.NativeEndian.Uint32(request.Immediate[:]))
	}
	if request.Op == verbs.OpBind {
		if err := q.pd.prepareBind(q, request, &work); err != nil {
			return work, err
		}
	}
	if request.Flags&verbs.Unsignaled == 0 || q.device.mustSignal(op) {
		work.flags |= C.IBV_SEND_SIGNALED
	}
	if request.Flags&verbs.Fence != 0 {
		work.flags |= C.IBV_SEND_FENCE
	}
	length, err := provider.Measure(request.Local, maxSGEs, info.Limits.MessageSize)
	if op.IsTransfer && !op.HasResponse && length > 0 && length <= q.maxInline && !q.pd.isOnGPU(request.Local) {
		work.flags |= C.IBV_SEND_INLINE
	}
	if to := &q.to; to.handle != nil && err == nil {
		work.ah, work.remote_addr, work.key = C.uintptr_t(uintptr(unsafe.Pointer(to.handle))), C.uint64_t(to.qpn), C.uint32_t(to.qkey)
		err = provider.CheckDatagram(request.Op, length, to.mtu)
	}
	return work, err
}

// deviceOpcode returns rdma-core's number for op.
func deviceOpcode(op verbs.Opcode) (opcode C.uint32_t, found bool) {
	switch op {
	case verbs.OpSend:
		return C.IBV_WR_SEND, true
	case verbs.OpSendInvalidate:
		return C.IBV_WR_SEND_WITH_INV, true
	case verbs.OpWrite:
		return C.IBV_WR_RDMA_WRITE, true
	case verbs.OpWriteImmediate:
		return C.IBV_WR_RDMA_WRITE_WITH_IMM, true
	case verbs.OpRead:
		return C.IBV_WR_RDMA_READ, true
	case verbs.OpSendImmediate:
		return C.IBV_WR_SEND_WITH_IMM, true
	case verbs.OpCompareSwap:
		return C.IBV_WR_ATOMIC_CMP_AND_SWP, true
	case verbs.OpFetchAdd:
		return C.IBV_WR_ATOMIC_FETCH_AND_ADD, true
	case verbs.OpBind:
		return C.IBV_WR_BIND_MW, true
	case verbs.OpInvalidate:
		return C.IBV_WR_LOCAL_INV, true
	case verbs.OpReadInvalidate, verbs.OpFastRegister, verbs.OpRecv: // user space cannot post these
	}
	return 0, false
}

// postResult returns how many of the prepared requests count as posted, and why no more.
func (q *qp) postResult(posted C.struct_krp_posted, prepared int, refusal error, c *cq) (int, error) {
	switch err := codeError(posted.code); {
	case q.alive.Err() != nil:
		c.announce()
	case err == nil:
	case errno.Of(err) == unix.ENOMEM:
		return int(posted.count), q.device.cannot("take the work", err)
	default:
		q.postFailed(err)
	}
	return prepared, refusal
}

// postFailed leaves time for a better cause, since siw and cxgb4 refuse work as soon as the peer has closed.
func (q *qp) postFailed(err error) {
	q.fallbackCause = cmp.Or(q.fallbackCause, errno.Errorf(unix.EPROTO, "%s refused the work: %v", q.device.info.Name, err))
	q.endSoonLocked(nil)
}

func (q *qp) PostRecv(requests []verbs.RecvRequest) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.c == nil:
		return 0, provider.ErrClosed("QP")
	case q.srq != nil:
		return 0, provider.ErrUsesSRQ
	}
	w := &q.receives
	w.reset()
	var refusal error
	for _, request := range requests {
		_, refusal = provider.Measure(request.Local, w.maxSGEs, q.device.info.Limits.MessageSize)
		if refusal == nil && w.full() {
			refusal = provider.ErrRecvQueueFull
		}
		if refusal != nil {
			break
		}
		w.addReceive(q.device, w.nextID(idRecv), request.Local)
	}

	posted := C.struct_krp_posted{count: C.int(len(w.work))}
	if posted.count > 0 && !q.halted {
		posted = C.krp_post_recv(q.c, nil, &w.work[0], posted.count, unsafe.SliceData(w.sges), (*C.struct_ibv_recv_wr)(w.wrs))
	}
	count, err := q.postResult(posted, len(w.work), refusal, q.recvCQ)
	for _, request := range requests[:count] {
		*w.records.Push() = record{id: request.ID, op: verbs.OpRecv, signaled: true, awaited: true}
	}
	return count, err
}

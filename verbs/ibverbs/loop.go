//go:build ibverbs

package ibverbs

// A loop's requests have no records. Its counts are in C, where a step moves them on, and so does any
// other poll of the CQ. A step holds the locks of the CQ and the QP for a slice at most.

// #include "loop.h"
import "C"

import (
	"context"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/spin"
)

const (
	// patience is how long C waits before Go looks at the context, and decides whether to sleep.
	patience = 50 * time.Microsecond
	// maxSteps is how many loops of a device may be in C at once, since each then takes a thread.
	maxSteps = 256
)

type nativeLoop struct {
	loop.Config
	loop.Progress
	qp                 *qp
	c                  *C.struct_krp_loop
	requests, receives batch
	// failure is the status of the request that has failed. It and the counts in c are under the CQ's lock.
	failure verbs.Status
	// pendingFailure is the status of a request whose QP still waits for the cause. It is under the QP's lock.
	pendingFailure verbs.Status
	polled         [C.KRP_LOOP_POLL]verbs.Completion
}

// NewLoop implements [loop.Provider].
func (q *qp) NewLoop(config loop.Config) (loop.Loop, error) {
	if q.device.isSiw() || config.CQ != verbs.CQ(q.sendCQ) { // the work-arounds for siw are in PostSend
		return loop.NewPortable(q, config)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.connected && q.alive.Err() == nil && len(config.Requests) > 0 {
		return nil, provider.ErrNotConnected
	}
	l := &nativeLoop{Config: config, qp: q, c: (*C.struct_krp_loop)(C.calloc(1, C.sizeof_struct_krp_loop))}
	l.describe()
	err := l.buildRequests()
	if err == nil {
		err = l.buildReceives()
	}
	if err != nil {
		l.free()
		return nil, err
	}
	q.loop = l
	return l, nil
}

func (l *nativeLoop) buildRequests() error {
	q, distinct := l.qp, len(l.Requests)
	if distinct == 0 {
		return nil
	}
	count := (max(l.Depth, 1) + distinct - 1) / distinct * distinct // so that a list never meets its own start
	l.requests = q.pd.newBatch(count, q.sends.maxSGEs, C.sizeof_struct_ibv_send_wr)
	for i := range count {
		request := l.Requests[i%distinct]
		request.Flags |= verbs.Unsignaled
		work, err := q.translate(&request)
		if err != nil {
			return err
		}
		l.requests.add(work, request.Local)
	}
	wrs := unsafe.Slice((*C.struct_ibv_send_wr)(l.requests.wrs), count)
	C.krp_build_sends(&l.requests.work[0], C.int(count), unsafe.SliceData(l.requests.sges), &wrs[0])
	if l.Depth > 0 {
		wrs[count-1].next = &wrs[0]
	} else {
		wrs[count-1].send_flags |= C.IBV_SEND_SIGNALED
	}
	l.c.requests, l.c.count = &wrs[0], C.uint32_t(count)
	return nil
}

// buildReceives also posts the first.
func (l *nativeLoop) buildReceives() error {
	q, distinct := l.qp, len(l.Receives)
	if distinct == 0 {
		return nil
	}
	count := (C.KRP_LOOP_POLL + distinct - 1) / distinct * distinct
	l.receives = q.pd.newBatch(count, q.receives.maxSGEs, C.sizeof_struct_ibv_recv_wr)
	wrs := unsafe.Slice((*C.struct_ibv_recv_wr)(l.receives.wrs), count)
	for i := range wrs {
		list, first := l.Receives[i%distinct].Local, len(l.receives.sges)
		if _, err := provider.Measure(list, q.receives.maxSGEs, q.device.info.Limits.MessageSize); err != nil {
			return err
		}
		l.receives.add(C.struct_krp_work{}, list)
		sges := l.receives.sges[first:]
		wrs[i] = C.struct_ibv_recv_wr{wr_id: loop.ReceiveID, next: &wrs[(i+1)%count], sg_list: unsafe.SliceData(sges), num_sge: C.int(len(sges))}
	}
	l.c.receives, l.c.next_receive, l.c.owed = &wrs[0], &wrs[0], C.uint32_t(l.FirstReceives)
	if !q.halted && !bool(C.krp_loop_repost(l.c)) {
		return q.device.cannot("take the receives", codeError(l.c.post_error))
	}
	return nil
}

// isShortSend is true of those that can be posted faster than a peer posts their receives.
func isShortSend(r *verbs.SendRequest) bool {
	const page = 4096
	return (r.Op == verbs.OpSend || r.Op == verbs.OpSendImmediate) && len(r.Local) == 1 && len(r.Local[0].Bytes) <= page
}

func (l *nativeLoop) describe() {
	c, now := l.c, C.krp_now()
	c.qp, c.cq, c.post_list, c.began = l.qp.c, l.qp.sendCQ.c, C.uint32_t(l.PostList), now
	c.takes_turns = C.bool(l.Shares && len(l.Requests) > 0 && isShortSend(&l.Requests[0]))
	if !l.Epoch.IsZero() {
		c.marks, c.epoch = true, C.krp_now()-C.int64_t(time.Since(l.Epoch))
	}
	c.depth, c.signal_every, c.profiled = C.uint32_t(l.Depth), C.uint32_t(l.SignalEvery), C.uint64_t(l.Profiled)
	c.times_posts = C.bool(l.TimesPosts)
	c.echoes, c.responds = C.bool(l.Echo != nil), C.bool(l.responds())
	if l.Echo != nil && l.Echo.Watched != nil {
		data := l.Requests[0].Local[0].Bytes
		c.watched, c.first, c.last = (*C.uint8_t)(l.Echo.Watched), (*C.uint8_t)(&data[0]), (*C.uint8_t)(&data[len(data)-1])
		c.offset = C.uint8_t(l.Echo.Last)
	}
}

func (l *nativeLoop) Close() {
	l.qp.mu.Lock()
	defer l.qp.mu.Unlock()
	l.qp.loop = nil
	l.free()
}

func (l *nativeLoop) free() {
	l.requests.free()
	l.receives.free()
	C.free(unsafe.Pointer(l.c))
}

// completeForLoop takes a completion that another poll has found, with the QP's lock held.
func (q *qp) completeForLoop(wc *C.struct_ibv_wc) {
	switch l, isReceive := q.loop, wc.wr_id == loop.ReceiveID; {
	case isReceive && wc.status == C.IBV_WC_SUCCESS:
		q.unclaimed.messages++
		q.unclaimed.bytes += uint64(wc.byte_len)
	case l == nil || wc.status == C.IBV_WC_WR_FLUSH_ERR:
	case wc.status == C.IBV_WC_SUCCESS:
		l.c.completed = wc.wr_id &^ C.KRP_LOOP_ID
	case isReceive || len(l.Requests) == 0:
		l.failure = verbs.Status(wc.status)
		q.endLocked(q.completionError(verbs.OpRecv, wc))
	case q.failWork(l.Requests[0].Op, wc):
		l.failure = verbs.Status(wc.status)
	default:
		l.pendingFailure = verbs.Status(wc.status)
	}
}

func (l *nativeLoop) responds() bool { return l.Echo != nil && l.Echo.Responds }

// awaitsEcho reports whether it is watching a byte.
func (l *nativeLoop) awaitsEcho() bool {
	return l.Echo != nil && l.Echo.Watched != nil && (l.Completed > l.Done || l.responds() && l.Started == l.Done)
}

func (l *nativeLoop) Run(ctx context.Context, limit uint64) (*loop.Progress, error) {
	l.Others, l.c.timed, l.c.marked = l.Others[:0], 0, 0
	err := l.run(ctx, limit)
	l.Times = unsafe.Slice((*time.Duration)(unsafe.Pointer(&l.c.times)), l.c.timed)
	l.Marks = unsafe.Slice((*loop.Mark)(unsafe.Pointer(&l.c.mark)), l.c.marked)
	if l.TimesPosts {
		l.Posts = unsafe.Slice((*time.Duration)(unsafe.Pointer(&l.c.posts)), l.c.timed)
	}
	return &l.Progress, err
}

func (l *nativeLoop) run(ctx context.Context, limit uint64) error {
	if l.Shares {
		return l.step(limit, loop.Slice, 0, 0)
	}
	cq, backoff := l.qp.sendCQ, spin.Backoff{NeverSleep: l.Spin}
	moves := func() uint64 { return l.Started + l.Completed + l.Done + l.Received }
	// An echo announces nothing, so it is spun for. A completion is while that pays.
	maySpin, armed := true, false
	for slice, first := loop.Slice, moves(); ; slice = 0 {
		before, completed := moves(), l.Completed
		mustSpin := l.Spin || l.awaitsEcho()
		spins := !mustSpin && !l.Sleep && maySpin && cq.spin.Begin()
		wait, later := time.Duration(0), time.Duration(0)
		if mustSpin || spins || l.Echo != nil && l.Echo.Watched != nil {
			later = patience
		}
		if slice > 0 || !l.awaitsEcho() || l.Spin { // the looks between naps are short
			wait = later
		}
		err := l.step(limit, slice, wait, later)
		if spins {
			cq.spin.End(l.Completed > completed || l.Depth > 0 && l.Started == limit && moves() > before)
		}

		inHand := l.Depth == 0 && !l.responds() && l.Started > l.Done
		switch {
		case err != nil, len(l.Others) > 0, moves() > first && !inHand:
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case l.Spin || l.awaitsEcho():
			backoff.Pause(moves() > before)
			maySpin, armed = true, false
		case !armed: // and the next step finds what came before the arming
			cq.arm()
			maySpin, armed = false, true
		default:
			select {
			case <-cq.wake:
			case <-ctx.Done():
			}
			maySpin, armed = true, false
		}
	}
}

// step crosses into C once, and then takes in the completions of other work.
func (l *nativeLoop) step(limit uint64, slice, wait, later time.Duration) error {
	q, cq := l.qp, l.qp.sendCQ
	ended := q.Err() // first, since what came before the end counts
	done := l.Done + l.Received
	hasOthers, failure := l.stepLocked(limit, slice, wait, later)
	if failure != verbs.Success {
		l.Others = append(l.Others, verbs.Completion{ID: l.FailureID(), QP: q.number, Status: failure})
		return nil
	}
	if hasOthers {
		room := l.polled[:]
		if l.Depth == 0 { // as in the portable loop
			room = room[:1]
		}
		n, err := cq.Poll(room)
		l.Others = append(l.Others, room[:n]...)
		cq.mu.Lock()
		defer cq.mu.Unlock()
		l.Completed = uint64(l.c.completed) // the poll may have passed some of the loop's
		if l.Depth > 0 {
			l.Done = l.Completed
		}
		return err
	}
	switch {
	case ended == nil || l.Done+l.Received > done:
	case l.awaitsEcho():
		return ended
	default:
		q.mu.Lock()
		defer q.mu.Unlock()
		l.Others = append(l.Others, verbs.Completion{ID: l.FailureID(), QP: q.number, Status: q.statusAtEnd(l.pendingFailure)})
	}
	return nil
}

func (l *nativeLoop) stepLocked(limit uint64, slice, wait, later time.Duration) (hasOthers bool, failure verbs.Status) {
	q, cq, c := l.qp, l.qp.sendCQ, l.c
	q.device.steps <- struct{}{}
	defer func() { <-q.device.steps }()
	cq.mu.Lock()
	defer cq.mu.Unlock()
	q.mu.Lock()
	if c.receives != nil {
		c.received += C.uint64_t(q.unclaimed.messages)
		c.received_bytes += C.uint64_t(q.unclaimed.bytes)
		c.owed += C.uint32_t(q.unclaimed.messages)
		q.unclaimed.messages, q.unclaimed.bytes = 0, 0
	}
	limit = max(limit, uint64(c.started))
	if q.halted || q.timer != nil || cq.hasNews() { // it only finishes what has completed
		limit, wait, later = uint64(c.started), 0, 0
	}
	C.krp_loop_step(c, C.uint64_t(limit), C.int64_t(slice), C.int64_t(wait), C.int64_t(later))
	if c.post_error != 0 {
		q.postFailed(codeError(c.post_error))
		c.post_error = 0
	}
	q.keepalive.busy = q.keepalive.busy || uint64(c.completed) > l.Completed || uint64(c.received) > l.Received
	q.keepalive.mayStart = q.keepalive.mayStart || c.received > 0
	q.mu.Unlock()

	if c.poll_failed && cq.err == nil && q.device.alive.Err() == nil {
		cq.err = errno.Errorf(unix.EIO, "%s cannot poll the CQ", q.device.info.Name)
	}
	for i := range c.others {
		var out verbs.Completion
		if wc := &c.other[i]; cq.qps[uint32(wc.qp_num)].complete(cq, wc, &out) {
			cq.prefetched = append(cq.prefetched, out)
		}
	}
	c.others = 0
	l.Started, l.Completed, l.Done = uint64(c.started), uint64(c.completed), uint64(c.done)
	l.Received, l.ReceivedBytes = uint64(c.received), uint64(c.received_bytes)
	l.Profile = loop.Profile{Posting: time.Duration(c.posting), Waiting: time.Duration(c.waiting), LastPoll: time.Duration(c.last_poll)}
	return cq.hasNews(), l.failure
}

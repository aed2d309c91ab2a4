//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"context"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/spin"
)

// pollBatch is the most completions that one call into C takes.
const pollBatch = 64

// A cq's lock comes before that of any QP.
type cq struct {
	seal.Provider
	device *device
	usage  provider.Usage
	spin   spin.Policy
	wake   chan struct{}
	// recordsDue says that one of qps has completions that the device will not report.
	recordsDue atomic.Bool
	waiters    atomic.Int32

	mu         sync.Mutex
	c          *C.struct_ibv_cq // nil once closed
	err        error
	qps        map[uint32]*qp
	polled     [pollBatch]C.struct_ibv_wc
	prefetched []verbs.Completion
	pending    []pendingQP // kept so that polling allocates nothing
}

// A pendingQP may have records to deliver that the device will not report.
type pendingQP struct {
	qp    *qp
	ended bool
}

func (d *device) CreateCQ(depth int) (verbs.CQ, error) {
	if err := provider.CheckRange("CQ depth", depth, 1, d.info.Limits.CQDepth); err != nil {
		return nil, err
	}
	if err := d.acquire(); err != nil {
		return nil, err
	}
	// Each vector has an interrupt of its own, so the waiters of many CQs wake on many cores.
	vector := C.int((d.lastVector.Add(1) - 1) % uint32(max(d.context.num_comp_vectors, 1)))
	created, err := C.ibv_create_cq(d.context, C.int(d.withRoomForKeepalives(depth)), nil, d.channel, vector)
	if created == nil {
		d.usage.Release()
		return nil, d.cannot("create a CQ", err)
	}
	c := &cq{
		device: d, c: created, spin: spin.NewPolicy(&d.spinners),
		wake: make(chan struct{}, 1), qps: make(map[uint32]*qp),
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cqs[uintptr(unsafe.Pointer(created))] = c
	return c, nil
}

// setQP adds a QP or, given nil, removes one.
func (c *cq) setQP(number uint32, q *qp) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.qps[number] = q
	if q == nil {
		delete(c.qps, number)
	}
}

func (c *cq) signal() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *cq) announce() {
	c.recordsDue.Store(true)
	c.signal()
}

func (c *cq) fail(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = cause
	}
	c.signal()
}

func (c *cq) Poll(out []verbs.Completion) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := copy(out, c.prefetched)
	c.prefetched = c.prefetched[n:]
	for more := c.c != nil; more && n < len(out); {
		// A QP that ended before this poll has all of its real completions in the queue by now.
		c.pending = c.pending[:0]
		if c.recordsDue.Swap(false) {
			for _, q := range c.qps {
				c.pending = append(c.pending, pendingQP{qp: q, ended: q.alive.Err() != nil})
			}
		}
		taken, emptied := c.pollDevice(out[n:])
		n += taken
		for _, p := range c.pending {
			n += p.qp.deliver(c, p.ended && emptied, out[n:])
		}
		if len(c.pending) > 0 && (!emptied || n == len(out)) {
			c.recordsDue.Store(true)
		}
		more = !emptied || c.recordsDue.Load()
	}
	if n > 0 {
		return n, nil
	}
	return 0, c.err
}

// hasNews reports whether a Poll has more to tell than the device has. It needs the lock.
func (c *cq) hasNews() bool { return len(c.prefetched) > 0 || c.recordsDue.Load() || c.err != nil }

// prefetch polls ahead of the application, which gets the completions from its next Poll.
func (c *cq) prefetch() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for emptied := c.c == nil; !emptied; {
		var out [pollBatch]verbs.Completion
		var n int
		n, emptied = c.pollDevice(out[:])
		c.prefetched = append(c.prefetched, out[:n]...)
	}
	c.signal()
}

// pollDevice crosses into C once.
func (c *cq) pollDevice(out []verbs.Completion) (n int, emptied bool) {
	asked := min(len(out), pollBatch)
	got := int(C.ibv_poll_cq(c.c, C.int(asked), &c.polled[0]))
	if got < 0 && c.err == nil && c.device.alive.Err() == nil {
		c.err = errno.Errorf(unix.EIO, "%s cannot poll the CQ", c.device.info.Name)
	}
	for i := range got {
		if wc := &c.polled[i]; c.qps[uint32(wc.qp_num)].complete(c, wc, &out[n]) {
			n++
		}
	}
	return n, got < asked
}

func (c *cq) Wait(ctx context.Context, out []verbs.Completion) (int, error) {
	if len(out) == 0 {
		return 0, provider.ErrNoRoom
	}
	if n, err := c.spinFor(out); n > 0 || err != nil {
		return n, err
	}
	// An arming yields one event, and so wakes one waiter. Each that leaves wakes the next.
	c.waiters.Add(1)
	defer func() {
		if c.waiters.Add(-1) > 0 {
			c.signal()
		}
	}()
	for {
		c.arm()
		if n, err := c.Poll(out); n > 0 || err != nil { // for what came before the arming
			return n, err
		}
		select {
		case <-c.wake:
		case <-ctx.Done():
			if n, err := c.Poll(out); n > 0 || err != nil {
				return n, err
			}
			return 0, context.Cause(ctx)
		}
		if n, err := c.Poll(out); n > 0 || err != nil {
			return n, err
		}
	}
}

func (c *cq) spinFor(out []verbs.Completion) (int, error) {
	n, err := c.Poll(out)
	if n > 0 || err != nil || !c.spin.Begin() {
		return n, err
	}
	for n == 0 && err == nil && c.spin.Again(false) {
		n, err = c.Poll(out)
	}
	c.spin.End(n > 0)
	return n, err
}

func (c *cq) arm() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.c == nil {
		return
	}
	if err := codeError(C.ibv_req_notify_cq(c.c, 0)); err != nil && c.err == nil && c.device.alive.Err() == nil {
		c.err = c.device.cannot("arm the CQ", err)
	}
}

func (c *cq) Grow(depth int) error {
	if err := provider.CheckRange("CQ depth", depth, 1, c.device.info.Limits.CQDepth); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	depth = c.device.withRoomForKeepalives(depth)
	if c.err != nil || depth <= int(c.c.cqe) {
		return c.err
	}
	if err := codeError(C.ibv_resize_cq(c.c, C.int(depth))); err != nil {
		return c.device.cannot("resize a CQ", err)
	}
	return nil
}

func (c *cq) Close() error {
	if err := c.usage.Close("CQ"); err != nil {
		return err
	}
	c.spin.Close()
	d := c.device
	defer d.usage.Release()
	c.mu.Lock()
	destroyed := c.c
	c.c, c.prefetched, c.err = nil, nil, provider.ErrClosed("CQ")
	c.mu.Unlock()
	c.signal()

	d.mu.Lock()
	delete(d.cqs, uintptr(unsafe.Pointer(destroyed)))
	d.mu.Unlock()
	return d.destroyed("CQ", C.ibv_destroy_cq(destroyed))
}

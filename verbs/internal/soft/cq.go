package soft

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/spin"
)

// maxDriven is the most sockets that a waiter reads for itself. For more, one epoll call in the
// reactor is cheaper.
const maxDriven = 8

type cq struct {
	seal.Provider
	device *Device
	usage  provider.Usage
	spin   spin.Policy
	wake   chan struct{}
	// driven is the sockets that a waiter reads. It is replaced, never changed.
	driven atomic.Pointer[[]*PolledSocket]
	// mayBeReady is false only while there is nothing to take, so that an idle poll needs no lock. It changes under mu.
	mayBeReady atomic.Bool

	mu      sync.Mutex
	ring    provider.Ring[verbs.Completion]
	err     error
	parked  int
	sockets map[*PolledSocket]int
}

// CreateCQ implements [verbs.Device].
func (d *Device) CreateCQ(depth int) (verbs.CQ, error) {
	if err := provider.CheckRange("CQ depth", depth, 1, maxCQDepth); err != nil {
		return nil, err
	}
	c := &cq{
		device: d, spin: spin.NewPolicy(&d.spinners), wake: make(chan struct{}, 1),
		ring: provider.NewRing[verbs.Completion](depth), sockets: make(map[*PolledSocket]int),
	}
	c.driven.Store(new([]*PolledSocket))
	return c, nil
}

func (c *cq) attach(socket *PolledSocket) { c.countSocket(socket, 1) }
func (c *cq) detach(socket *PolledSocket) { c.countSocket(socket, -1) }

func (c *cq) countSocket(socket *PolledSocket, change int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sockets[socket] += change
	if c.sockets[socket] == 0 {
		delete(c.sockets, socket)
	}
	var driven []*PolledSocket
	if len(c.sockets) <= maxDriven {
		driven = slices.Collect(maps.Keys(c.sockets))
	}
	c.driven.Store(&driven)
}

func (c *cq) push(completion verbs.Completion) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.add(completion)
	c.wakeOne()
}

// add is push for a caller that holds the lock, and wakes a waiter itself.
func (c *cq) add(completion verbs.Completion) {
	switch {
	case c.err != nil:
	case c.ring.Full():
		c.err = errno.Errorf(unix.EOVERFLOW, "the CQ overflowed its depth of %d", c.ring.Len())
	default:
		*c.ring.Push() = completion
	}
}

// wakeOne follows each change that may have made the queue ready. It wakes a parked waiter, which wakes the next.
func (c *cq) wakeOne() {
	if !c.ready() {
		return
	}
	if !c.mayBeReady.Load() {
		c.mayBeReady.Store(true)
	}
	if c.parked > 0 {
		select {
		case c.wake <- struct{}{}:
		default:
		}
	}
}

// wakeToSpin wakes a parked waiter that has nothing to take, if it would spin.
func (c *cq) wakeToSpin() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.parked > 0 && !c.ready() && c.spin.Due() {
		select {
		case c.wake <- struct{}{}:
		default:
		}
	}
}

func (c *cq) ready() bool { return c.ring.Len() > 0 || c.err != nil }

func (c *cq) take(out []verbs.Completion) (int, error) {
	if !c.mayBeReady.Load() {
		return 0, nil
	}
	return c.takeReady(out)
}

func (c *cq) takeReady(out []verbs.Completion) (n int, err error) {
	c.mu.Lock()
	if c.ring.Len() == 0 {
		err = c.err
	}
	for ; n < len(out) && c.ring.Len() > 0; n++ {
		out[n] = *c.ring.Pop()
	}
	if !c.ready() {
		c.mayBeReady.Store(false)
	}
	c.mu.Unlock()
	return n, err
}

// drive does the I/O of the connections behind the queue, and reports whether any bytes moved.
func (c *cq) drive() bool {
	moved, sockets, borrowed := false, *c.driven.Load(), &c.device.Reactor.borrowed
	for _, socket := range sockets {
		moved = socket.drive() || moved
	}
	return moved || int(borrowed.count.Load()) > len(sockets) && borrowed.pollOne()
}

func (c *cq) Poll(out []verbs.Completion) (int, error) {
	if !c.mayBeReady.Load() {
		c.drive()
	}
	return c.take(out)
}

func (c *cq) Wait(ctx context.Context, out []verbs.Completion) (int, error) {
	if len(out) == 0 {
		return 0, provider.ErrNoRoom
	}
	for {
		if n, err := c.take(out); n > 0 || err != nil {
			return n, err
		}
		if ctx.Err() != nil {
			return 0, context.Cause(ctx)
		}
		if !c.spinUntilReady(ctx) {
			c.park(ctx)
		}
	}
}

// spinUntilReady drives the connections for as long as that pays. It reports whether there is
// now something for the waiter.
func (c *cq) spinUntilReady(ctx context.Context) bool {
	if len(*c.driven.Load()) == 0 || !c.spin.Begin() {
		return false
	}
	for ctx.Err() == nil {
		moved := c.drive()
		if c.mayBeReady.Load() {
			break
		}
		if !c.spin.Again(moved) {
			c.spin.End(false)
			return false
		}
	}
	c.spin.End(true)
	return true
}

// park sleeps until the reactor, or another waiter, has something for the queue.
func (c *cq) park(ctx context.Context) {
	c.mu.Lock()
	if c.ready() {
		c.mu.Unlock()
		return
	}
	c.parked++
	c.mu.Unlock()

	sockets := *c.driven.Load()
	for _, socket := range sockets {
		socket.beginPark(c)
	}
	c.device.Reactor.borrowed.returnAll()
	select {
	case <-c.wake:
	case <-ctx.Done():
	}
	for _, socket := range sockets {
		socket.endPark()
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.parked--
	c.wakeOne()
}

func (c *cq) Grow(depth int) error {
	if err := provider.CheckRange("CQ depth", depth, 1, maxCQDepth); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.ring.Grow(depth)
	}
	return c.err
}

func (c *cq) Close() error {
	if err := c.usage.Close("CQ"); err != nil {
		return err
	}
	c.spin.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ring, c.err = provider.Ring[verbs.Completion]{}, provider.ErrClosed("CQ")
	c.wakeOne()
	return nil
}

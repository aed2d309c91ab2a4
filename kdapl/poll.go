package kdapl

// How completions become events. An EVD has no goroutine for that:
//
//  1. await makes the first waiter the poller, which waits on the CQ without the EVD's lock, and so
//     does the I/O. Other waiters sleep.
//  2. wakeAll interrupts the poller when an event comes from elsewhere.
//  3. queueCompletions finds the record of each completion in its queue pair, and queues the event.

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

// A poller is the part of an EVD that has a CQ. The EVD's lock guards it.
type poller struct {
	pairs map[uint32]*queuePair
	// polling says that a waiter is in the CQ, and has polled to itself.
	polling bool
	polled  [16]verbs.Completion
	// barred counts those who wait for it to leave.
	barred int

	// waitCtx is a waiter's context, made interruptible. It is kept so that the next wait with the
	// same one, known by its Done channel, allocates nothing.
	waitCtx   context.Context
	waitDone  <-chan struct{}
	interrupt context.CancelFunc
}

// A waiter holds an EVD's lock, except while it is in the CQ or in an upcall. It knows which, so that
// one deferred call can put things right after a panic in either.
type waiter struct {
	evd            *EVD
	inCQ, inUpcall bool
}

// lockWaiter locks the EVD. The caller must defer [waiter.unlock].
func (evd *EVD) lockWaiter() waiter {
	evd.mu.Lock()
	return waiter{evd: evd}
}

func (w *waiter) unlock() {
	if w.inCQ || w.inUpcall {
		w.relock()
		w.evd.wakeAll()
	}
	w.evd.mu.Unlock()
}

// relock follows the CQ's wait or the upcall.
func (w *waiter) relock() {
	w.evd.mu.Lock()
	if w.inCQ {
		w.evd.polling = false
	} else {
		w.evd.running--
	}
	w.inCQ, w.inUpcall = false, false
}

// await returns nil once reached is true, and otherwise why it never will be.
func (w *waiter) await(ctx context.Context, reached func() bool) error {
	evd := w.evd
	for !reached() {
		switch {
		case evd.dead != nil:
			return evd.dead
		case ctx.Err() != nil:
			evd.pollOnce()
			if !reached() {
				return waitError(ctx)
			}
		case evd.mayPoll() && evd.barred == 0:
			w.waitOnCQ(ctx)
		default:
			evd.sleep(ctx.Done())
		}
	}
	return nil
}

func (evd *EVD) mayPoll() bool {
	return evd.cq != nil && !evd.polling && evd.dead == nil && evd.events.len() < evd.length+2*cqSlack
}

// enterCQ makes the waiter the poller, and lets go of the lock. It returns ctx, made interruptible.
func (w *waiter) enterCQ(ctx context.Context) context.Context {
	evd := w.evd
	if evd.waitCtx == nil || evd.waitCtx.Err() != nil || evd.waitDone != ctx.Done() {
		evd.stopPolling()
		evd.waitCtx, evd.interrupt = context.WithCancel(ctx)
		evd.waitDone = ctx.Done()
	}
	interruptible := evd.waitCtx
	evd.polling, w.inCQ = true, true
	evd.mu.Unlock()
	return interruptible
}

func (w *waiter) waitOnCQ(ctx context.Context) {
	evd, interruptible := w.evd, w.enterCQ(ctx)
	n, err := evd.cq.Wait(interruptible, evd.polled[:])
	w.relock()
	if interruptible.Err() != nil {
		err = nil // a CQ that has failed will say so again
	}
	evd.queueCompletions(n, err)
	evd.wakeAll()
}

func (evd *EVD) sleep(done <-chan struct{}) {
	if evd.changed == nil {
		evd.changed = make(chan struct{})
	}
	changed := evd.changed
	evd.mu.Unlock()
	select {
	case <-changed:
	case <-done:
	}
	evd.mu.Lock()
}

func (evd *EVD) wakeAll() {
	if evd.changed != nil {
		close(evd.changed)
		evd.changed = nil
	}
	if evd.polling {
		evd.interrupt()
	}
}

// stopPolling returns once nobody waits on the CQ.
func (evd *EVD) stopPolling() {
	if evd.interrupt != nil {
		evd.interrupt()
	}
	if evd.polling {
		for evd.barred++; evd.polling; {
			evd.sleep(nil)
		}
		evd.barred--
		evd.wakeAll()
	}
}

// pollOnce reports whether the CQ may have more.
func (evd *EVD) pollOnce() bool {
	if !evd.mayPoll() {
		return false
	}
	n, err := evd.cq.Poll(evd.polled[:])
	evd.queueCompletions(n, err)
	if n > 0 {
		evd.wakeAll()
	}
	return n > 0
}

// collect takes in all that the CQ has now, as far as there is room.
func (evd *EVD) collect() {
	if evd.polling {
		evd.stopPolling()
	}
	// Completions that give no event take no room, so that alone would not end the loop.
	for range evd.length + cqSlack {
		if !evd.pollOnce() {
			return
		}
	}
}

func (evd *EVD) queueCompletions(n int, err error) {
	for i := range n {
		c := &evd.polled[i]
		if pair := evd.pairs[c.QP]; pair != nil && c.ID&loop.OwnID == 0 {
			if event, wanted := pair.complete(c); wanted && !evd.discards {
				evd.events.push(event)
			}
		}
	}
	switch {
	case err == nil || evd.dead != nil:
	case errors.Is(err, unix.EOVERFLOW):
		evd.loseCompletions()
	default:
		evd.fail(evd.ia.deviceError("poll the EVD", ErrInternal, err))
	}
}

// fail ends the EVD, unless it has ended already, and tells the async EVD why.
func (evd *EVD) fail(why error) {
	if evd.dead != nil {
		return
	}
	evd.die(why)
	if evd != evd.ia.async {
		evd.ia.async.post(Event{Number: IACatastrophic, EVD: evd, Err: why})
	}
}

func (evd *EVD) loseCompletions() {
	if evd.dead == nil {
		evd.die(ErrInvalidState.because("an EVD of length %d lost completions: %w", evd.length, unix.EOVERFLOW))
		evd.reportOverflow(evd.dead)
	}
}

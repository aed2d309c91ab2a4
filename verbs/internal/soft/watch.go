package soft

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// loanPeriod is how long a socket stays out of the reactor after a waiter last drove it. Handing
// it back after every wait would cost two system calls each time.
const loanPeriod = 2 * time.Millisecond

// A Watch sees to it that someone drives a socket: a waiter that has borrowed it, or else the reactor.
type Watch struct {
	reactor  *Reactor
	poller   *poller
	fd       int
	lock     *sync.Mutex
	progress func() bool
	fail     func(error)

	borrowed atomic.Bool // changes under mu
	driven   atomic.Bool // since the loan was last checked
	attended atomic.Bool // since another waiter last offered to help
	parked   atomic.Int32
	// sleeper is the CQ of the waiter that parked last.
	sleeper atomic.Pointer[cq]

	mu      sync.Mutex
	events  uint32
	stopped bool
	loan    *time.Timer
}

// Watch has progress called, with lock held, whenever fd may be ready. It does what I/O it can
// without blocking, and reports whether any bytes moved. Its goroutine may be the reactor's or
// another connection's, so a panic goes to fail, also with lock held. The caller holds lock, and
// must later call Stop and then Release.
func (r *Reactor) Watch(fd int, lock *sync.Mutex, progress func() bool, fail func(error)) (*Watch, error) {
	p, err := r.join()
	if err != nil {
		return nil, err
	}
	w := &Watch{reactor: r, poller: p, fd: fd, lock: lock, progress: progress, fail: fail, events: unix.EPOLLIN}
	w.loan = time.AfterFunc(time.Hour, w.checkLoan)
	w.loan.Stop()
	p.mu.Lock()
	if err = w.control(unix.EPOLL_CTL_ADD); err == nil {
		p.watches[int32(fd)] = w
	}
	p.mu.Unlock()
	if err != nil {
		r.leave(p)
		return nil, fmt.Errorf("cannot watch the socket: %w", err)
	}
	return w, nil
}

func (w *Watch) control(op int) error {
	return unix.EpollCtl(w.poller.fd, op, w.fd, &unix.EpollEvent{Events: w.events, Fd: int32(w.fd)})
}

// WantWrite says whether room to write is also a reason to call progress.
func (w *Watch) WantWrite(want bool) {
	events := uint32(unix.EPOLLIN)
	if want {
		events |= unix.EPOLLOUT
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if events == w.events {
		return
	}
	w.events = events
	if !w.stopped && !w.borrowed.Load() {
		_ = w.control(unix.EPOLL_CTL_MOD) // cannot fail for a socket that is in the set
	}
}

// serve makes progress for the reactor. Traffic that completes nothing, as at the target of Reads
// and Writes, rouses a parked waiter to spin for more: each sleep costs the peer a wake-up.
func (w *Watch) serve() {
	moved := w.Progress()
	if moved && w.parked.Load() > 0 {
		w.sleeper.Load().rouse()
	}
}

// Progress takes the lock, does the socket's I/O once, and reports whether any bytes moved.
func (w *Watch) Progress() bool {
	w.lock.Lock()
	defer w.recoverAndUnlock()
	return w.progress()
}

func (w *Watch) recoverAndUnlock() {
	if cause := recover(); cause != nil {
		provider.Fail(w.fail, errno.Panicked(cause))
	}
	w.lock.Unlock()
}

// lockAndFail is for a panic outside progress.
func (w *Watch) lockAndFail(cause error) {
	w.lock.Lock()
	defer w.lock.Unlock()
	w.fail(cause)
}

// drive makes progress on a waiter's own goroutine.
func (w *Watch) drive() bool {
	if !w.driven.Load() || !w.attended.Load() {
		w.driven.Store(true)
		w.attended.Store(true)
	}
	if !w.borrowed.Load() && w.parked.Load() == 0 {
		w.borrow()
	}
	return w.tryProgress()
}

func (w *Watch) tryProgress() bool {
	if !w.lock.TryLock() {
		return false // its holder is making the progress
	}
	defer w.recoverAndUnlock()
	return w.progress()
}

func (w *Watch) borrow() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.stopped && !w.borrowed.Load() && w.control(unix.EPOLL_CTL_DEL) == nil {
		w.borrowed.Store(true)
		w.reactor.loans.add(w)
		w.loan.Reset(loanPeriod)
	}
}

func (w *Watch) checkLoan() {
	defer provider.Recover(w.lockAndFail)
	if !w.driven.Swap(false) {
		w.GiveBack()
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.stopped && w.borrowed.Load() {
		w.loan.Reset(loanPeriod)
	}
}

// GiveBack returns a borrowed socket to the reactor now.
func (w *Watch) GiveBack() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopped || !w.borrowed.Load() {
		return
	}
	if w.control(unix.EPOLL_CTL_ADD) != nil {
		w.loan.Reset(loanPeriod) // the kernel is short of memory: try again
		return
	}
	w.borrowed.Store(false)
	w.reactor.loans.remove(w)
	w.loan.Stop()
}

// beginPark keeps the socket in the reactor for a waiter that goes to sleep.
func (w *Watch) beginPark(sleeper *cq) {
	w.sleeper.Store(sleeper)
	w.parked.Add(1)
	w.GiveBack()
}

func (w *Watch) endPark() { w.parked.Add(-1) }

// Stop must come before the socket is closed. A late call of progress may still follow it.
func (w *Watch) Stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopped = true
	w.reactor.loans.remove(w)
	w.loan.Stop()
	_ = w.control(unix.EPOLL_CTL_DEL) // a borrowed socket is out of the set already
	w.poller.mu.Lock()
	defer w.poller.mu.Unlock()
	delete(w.poller.watches, int32(w.fd))
}

// Release may wait for the reactor's goroutine, so the caller must not hold the watch's lock.
func (w *Watch) Release() { w.reactor.leave(w.poller) }

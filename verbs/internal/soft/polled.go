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

// borrowPeriod is how long a socket stays out of the reactor after a waiter last drove it. Handing
// it back after every wait would cost two system calls each time.
const borrowPeriod = 2 * time.Millisecond

// A PolledSocket sees to it that someone drives a socket: a waiter that has borrowed it, or else the reactor.
type PolledSocket struct {
	reactor  *Reactor
	poller   *poller
	fd       int
	lock     *sync.Mutex
	progress func() bool
	fail     func(error)

	borrowed atomic.Bool // changes under mu
	driven   atomic.Bool // since returnIfIdle last looked
	attended atomic.Bool // since another waiter last called pollOne on it
	parked   atomic.Int32
	// sleeper is the CQ of the waiter that parked last.
	sleeper atomic.Pointer[cq]

	mu          sync.Mutex
	events      uint32
	stopped     bool
	returnTimer *time.Timer
}

// Add has progress called, with lock held, whenever fd may be ready. It does what I/O it can
// without blocking, and reports whether any bytes moved. Its goroutine may be the reactor's or
// another connection's, so a panic goes to fail, also with lock held. The caller holds lock, and
// must later call Stop and then Release.
func (r *Reactor) Add(fd int, lock *sync.Mutex, progress func() bool, fail func(error)) (*PolledSocket, error) {
	p, err := r.join()
	if err != nil {
		return nil, err
	}
	s := &PolledSocket{reactor: r, poller: p, fd: fd, lock: lock, progress: progress, fail: fail, events: unix.EPOLLIN}
	s.returnTimer = time.AfterFunc(time.Hour, s.returnIfIdle)
	s.returnTimer.Stop()
	p.mu.Lock()
	if err = s.control(unix.EPOLL_CTL_ADD); err == nil {
		p.sockets[int32(fd)] = s
	}
	p.mu.Unlock()
	if err != nil {
		r.leave(p)
		return nil, fmt.Errorf("cannot watch the socket: %w", err)
	}
	return s, nil
}

func (s *PolledSocket) control(op int) error {
	return unix.EpollCtl(s.poller.fd, op, s.fd, &unix.EpollEvent{Events: s.events, Fd: int32(s.fd)})
}

// WantWrite says whether room to write is also a reason to call progress.
func (s *PolledSocket) WantWrite(want bool) {
	events := uint32(unix.EPOLLIN)
	if want {
		events |= unix.EPOLLOUT
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if events == s.events {
		return
	}
	s.events = events
	if !s.stopped && !s.borrowed.Load() {
		_ = s.control(unix.EPOLL_CTL_MOD) // cannot fail for a socket that is in the set
	}
}

// serve makes progress for the reactor. Traffic that completes nothing, as at the target of Reads
// and Writes, wakes a parked waiter to spin for more: each sleep costs the peer a wake-up.
func (s *PolledSocket) serve() {
	moved := s.Progress()
	if moved && s.parked.Load() > 0 {
		s.sleeper.Load().wakeToSpin()
	}
}

// Progress takes the lock, does the socket's I/O once, and reports whether any bytes moved.
func (s *PolledSocket) Progress() bool {
	s.lock.Lock()
	defer s.recoverAndUnlock()
	return s.progress()
}

func (s *PolledSocket) recoverAndUnlock() {
	if cause := recover(); cause != nil {
		provider.Fail(s.fail, errno.Panicked(cause))
	}
	s.lock.Unlock()
}

// lockAndFail is for a panic outside progress.
func (s *PolledSocket) lockAndFail(cause error) {
	s.lock.Lock()
	defer s.lock.Unlock()
	s.fail(cause)
}

// drive makes progress on a waiter's own goroutine.
func (s *PolledSocket) drive() bool {
	if !s.driven.Load() || !s.attended.Load() {
		s.driven.Store(true)
		s.attended.Store(true)
	}
	if !s.borrowed.Load() && s.parked.Load() == 0 {
		s.borrow()
	}
	return s.tryProgress()
}

func (s *PolledSocket) tryProgress() bool {
	if !s.lock.TryLock() {
		return false // its holder is making the progress
	}
	defer s.recoverAndUnlock()
	return s.progress()
}

func (s *PolledSocket) borrow() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopped && !s.borrowed.Load() && s.control(unix.EPOLL_CTL_DEL) == nil {
		s.borrowed.Store(true)
		s.reactor.borrowed.add(s)
		s.returnTimer.Reset(borrowPeriod)
	}
}

func (s *PolledSocket) returnIfIdle() {
	defer provider.Recover(s.lockAndFail)
	if !s.driven.Swap(false) {
		s.GiveBack()
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopped && s.borrowed.Load() {
		s.returnTimer.Reset(borrowPeriod)
	}
}

// GiveBack returns a borrowed socket to the reactor now.
func (s *PolledSocket) GiveBack() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped || !s.borrowed.Load() {
		return
	}
	if s.control(unix.EPOLL_CTL_ADD) != nil {
		s.returnTimer.Reset(borrowPeriod) // the kernel is short of memory: try again
		return
	}
	s.borrowed.Store(false)
	s.reactor.borrowed.remove(s)
	s.returnTimer.Stop()
}

// beginPark keeps the socket in the reactor for a waiter that goes to sleep.
func (s *PolledSocket) beginPark(sleeper *cq) {
	s.sleeper.Store(sleeper)
	s.parked.Add(1)
	s.GiveBack()
}

func (s *PolledSocket) endPark() { s.parked.Add(-1) }

// Stop must come before the socket is closed. A late call of progress may still follow it.
func (s *PolledSocket) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.reactor.borrowed.remove(s)
	s.returnTimer.Stop()
	_ = s.control(unix.EPOLL_CTL_DEL) // a borrowed socket is out of the set already
	s.poller.mu.Lock()
	defer s.poller.mu.Unlock()
	delete(s.poller.sockets, int32(s.fd))
}

// Release may wait for the reactor's goroutine, so the caller must not hold the socket's lock.
func (s *PolledSocket) Release() { s.reactor.leave(s.poller) }

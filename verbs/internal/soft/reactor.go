package soft

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// A Reactor drives the sockets that no waiter is driving, so that a connection answers Reads and
// places Writes while its owner does something else. It has a goroutine only while it has sockets.
//
// The sockets sit in epoll sets of its own, and only those sets in Go's poller, because a socket
// there would wake a thread for every packet, even while a waiter spins on it.
type Reactor struct {
	borrowed borrowedSet

	mu      sync.Mutex
	pollers []*poller
}

// A poller is one epoll set and the goroutine that serves it.
type poller struct {
	fd      int
	file    *os.File
	stopped chan struct{}
	users   int // guarded by the Reactor's lock
	// serving is the socket that the goroutine is at, for it alone to use.
	serving *PolledSocket

	mu      sync.Mutex
	sockets map[int32]*PolledSocket
}

// join returns the least busy poller, starting one if all have work and there are cores for more.
func (r *Reactor) join() (*poller, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.pollers) < runtime.GOMAXPROCS(0) {
		started, err := startPoller()
		if err != nil {
			return nil, err
		}
		r.pollers = append(r.pollers, started)
	}
	p := slices.MinFunc(r.pollers, func(a, b *poller) int { return cmp.Compare(a.users, b.users) })
	p.users++
	return p, nil
}

// Sockets is how many the reactor has.
func (r *Reactor) Sockets() (count int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.pollers {
		count += p.users
	}
	return count
}

// leave stops a poller that has lost its last user, and waits for its goroutine.
func (r *Reactor) leave(p *poller) {
	r.mu.Lock()
	p.users--
	unused := p.users == 0
	if unused {
		r.pollers = slices.DeleteFunc(r.pollers, func(other *poller) bool { return other == p })
	}
	r.mu.Unlock()
	if unused {
		_ = p.file.Close() // an epoll set has nothing to lose
		<-p.stopped
	}
}

func startPoller() (*poller, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("cannot make an epoll set: %w", err)
	}
	_ = unix.SetNonblock(fd, true) // cannot fail on a descriptor this new
	p := &poller{
		fd: fd, file: os.NewFile(uintptr(fd), "epoll"),
		stopped: make(chan struct{}), sockets: make(map[int32]*PolledSocket),
	}
	// Only a file that Go's poller has accepted takes a deadline.
	raw, err := p.file.SyscallConn()
	if err = cmp.Or(err, p.file.SetReadDeadline(time.Time{})); err != nil {
		_ = p.file.Close()
		return nil, fmt.Errorf("cannot watch an epoll set: %w", err)
	}
	go p.run(raw)
	return p, nil
}

func (p *poller) run(raw syscall.RawConn) {
	defer close(p.stopped)
	events := make([]unix.EpollEvent, 64)
	serveUntilClosed := func() {
		_ = raw.Read(func(uintptr) bool { // returns when the file is closed
			for p.serve(events) {
			}
			return false
		})
	}
	for err := provider.Catch(serveUntilClosed); err != nil; err = provider.Catch(serveUntilClosed) {
		if p.serving != nil {
			provider.Fail(p.serving.lockAndFail, err)
		}
	}
}

// serve drives the sockets that are ready, and reports whether there may be more.
func (p *poller) serve(events []unix.EpollEvent) bool {
	// A call that goes through the scheduler would wake its monitor thread each time.
	n, _, code := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.fd), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if code != 0 {
		return code == unix.EINTR
	}
	for _, event := range events[:n] {
		p.mu.Lock()
		p.serving = p.sockets[event.Fd]
		p.mu.Unlock()
		if p.serving != nil {
			p.serving.serve()
		}
	}
	p.serving = nil
	return n > 0
}

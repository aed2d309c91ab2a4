package roce

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// A window keeps all the QPs between a socket and one peer within the peer's receive buffer, and
// their Read data within this end's. Those that find it full wait in line.
type window struct {
	size  int
	users int // guarded by the device's lock

	mu      sync.Mutex
	used    int
	waiting []*qp
	waiters atomic.Int32
}

// joinWindow is called with the device's lock held, as is leaveWindow.
func (s *socket) joinWindow(p path) *window {
	w := s.windows[p.remote]
	if w == nil {
		buffer := s.buffer
		if !p.staysOnMachine() {
			buffer = min(buffer, stockBuffer)
		}
		// A buffer must hold the peer's requests, and the answers to this end's, which a repeated Read may overshoot.
		w = &window{size: buffer * 3 / 10}
		s.windows[p.remote] = w
	}
	w.users++
	return w
}

func (s *socket) leaveWindow(peer netip.Addr) {
	w := s.windows[peer]
	w.users--
	if w.users == 0 {
		delete(s.windows, peer)
	}
}

// take reserves what is free, unless others are ahead, and a fair share if others are behind. A call of adjust must follow.
func (w *window) take(hasTurn bool) (allowance int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if hasTurn || len(w.waiting) == 0 {
		allowance = max(min(w.size-w.used, w.size/(len(w.waiting)+1)+1), 0)
	}
	w.used += allowance
	return allowance
}

// adjust corrects what is in use, and puts waiter in line unless it is nil.
func (w *window) adjust(change int, waiter *qp) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.used += change
	if waiter != nil {
		w.waiting = append(w.waiting, waiter)
		w.waiters.Add(1)
	}
}

func (w *window) next() *qp {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.waiting) == 0 || w.used >= w.size {
		return nil
	}
	first := w.waiting[0]
	w.waiting = slices.Delete(w.waiting, 0, 1)
	w.waiters.Add(-1)
	return first
}

// serve gives turns while there is room. The caller holds no QP's lock.
func (w *window) serve() {
	for w.waiters.Load() > 0 {
		q := w.next()
		if q == nil {
			return
		}
		q.takeTurn()
	}
}

// takeTurn runs on the goroutine of whichever QP has made room.
func (q *qp) takeTurn() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	defer provider.Recover(q.fail)
	q.awaitsWindow = false
	q.transmit(true)
}

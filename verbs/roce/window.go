package roce

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/roce/internal/rc"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A window keeps all the QPs between a socket and one peer within what the path takes and the peer's receive
// buffer holds, and their Read data within this end's. Those that find it full wait in line.
type window struct {
	// users counts the QPs, and choosers counts those that have chosen their source port. The device's lock guards both.
	users, choosers int
	// peerIsRoce0 is set by an offer, or the answer to one.
	peerIsRoce0 atomic.Bool

	mu sync.Mutex
	rc.PathWindow
	offers  offers
	used    int
	waiting []*qp
	waiters atomic.Int32
}

// shareOf is the largest window for a buffer, which must hold the peer's requests, and the answers to this end's,
// which a repeated Read may overshoot.
func shareOf(buffer int) int { return buffer * 3 / 10 }

// joinWindow is called with the device's lock held, as is leaveWindow.
func (s *socket) joinWindow(p path) *window {
	w := s.windows[p.remote]
	if w == nil {
		assumed := min(s.usualBuffer, stockBuffer)
		if p.staysOnMachine() {
			assumed = s.usualBuffer
		}
		w = &window{PathWindow: rc.NewPathWindow(shareOf(assumed))}
		s.windows[p.remote] = w
	}
	w.count(p, 1)
	return w
}

func (s *socket) leaveWindow(p path) {
	w := s.windows[p.remote]
	w.count(p, -1)
	if w.users == 0 {
		delete(s.windows, p.remote)
	}
}

func (w *window) count(p path, change int) {
	w.users += change
	if p.wantedPort != 0 {
		w.choosers += change
		w.mu.Lock()
		defer w.mu.Unlock()
		w.Spread(w.choosers)
	}
}

// turn is the least allowance. Smaller ones would split as they are freed and shared again, until each packet had a system call.
func (w *window) turn() int { return min(w.Size()/4, rc.CostOf(32, 32*wire.MaxMTU)) }

func (w *window) hasRoom() bool { return w.Size()-w.used >= w.turn() }

// take reserves what is free, unless others are ahead, and a fair share if others are behind. A call of adjust must follow.
func (w *window) take(hasTurn bool) (allowance int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.hasRoom() && (hasTurn || len(w.waiting) == 0) {
		allowance = min(w.Size()-w.used, max(w.Size()/(len(w.waiting)+1), w.turn()))
	}
	w.used += allowance
	return allowance
}

// adjust corrects what is in use, and puts waiter in line unless it is nil.
func (w *window) adjust(change int, waiter *qp, feedback rc.Feedback, now time.Duration) (mayOffer bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.used += change
	w.Update(feedback, waiter != nil, now)
	w.offers.wanted = w.offers.wanted || w.used >= min(w.Size(), shareOf(stockBuffer))/4
	if waiter != nil {
		w.waiting = append(w.waiting, waiter)
		w.waiters.Add(1)
	}
	return feedback.RoundTrip > 0 && w.offers.areDue(now)
}

func (w *window) next() *qp {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.waiting) == 0 || !w.hasRoom() {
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

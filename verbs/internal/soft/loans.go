package soft

import (
	"slices"
	"sync"
	"sync/atomic"
)

// loans is the sockets of one reactor that waiters have borrowed. A waiter that goes on to another
// CQ leaves its socket borrowed, and the peer may need an answer there before it sends what the
// waiter now wants. So waiters look after the sockets that others have left.
type loans struct {
	count atomic.Int32

	// mu comes after a watch's.
	mu      sync.Mutex
	watches []*Watch
	turn    int
}

func (l *loans) add(w *Watch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watches = append(l.watches, w)
	l.count.Add(1)
}

func (l *loans) remove(w *Watch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watches = slices.DeleteFunc(l.watches, func(other *Watch) bool { return other == w })
	l.count.Store(int32(len(l.watches)))
}

// next goes round the loans. It returns nil if there are none.
func (l *loans) next() *Watch {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.watches) == 0 {
		return nil
	}
	l.turn = (l.turn + 1) % len(l.watches)
	return l.watches[l.turn]
}

func (l *loans) last() *Watch {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.watches) == 0 {
		return nil
	}
	return l.watches[len(l.watches)-1]
}

// help drives one socket, if nobody has since the last offer, and reports whether any bytes moved.
func (l *loans) help() bool {
	w := l.next()
	return w != nil && !w.attended.Swap(false) && w.tryProgress()
}

// recall is for a waiter that parks, and so can help no more.
func (l *loans) recall() {
	for range l.count.Load() {
		if w := l.last(); w != nil {
			w.GiveBack()
		}
	}
}

package soft

import (
	"slices"
	"sync"
	"sync/atomic"
)

// A borrowedSet is the sockets of one reactor that waiters have borrowed. A waiter that goes on to another
// CQ leaves its socket borrowed, and the peer may need an answer there before it sends what the
// waiter now wants. So waiters look after the sockets that others have left.
type borrowedSet struct {
	count atomic.Int32

	// mu comes after a polled socket's.
	mu      sync.Mutex
	sockets []*PolledSocket
	turn    int
}

func (b *borrowedSet) add(s *PolledSocket) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sockets = append(b.sockets, s)
	b.count.Add(1)
}

func (b *borrowedSet) remove(s *PolledSocket) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sockets = slices.DeleteFunc(b.sockets, func(other *PolledSocket) bool { return other == s })
	b.count.Store(int32(len(b.sockets)))
}

// next goes round the sockets. It returns nil if there are none.
func (b *borrowedSet) next() *PolledSocket {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.sockets) == 0 {
		return nil
	}
	b.turn = (b.turn + 1) % len(b.sockets)
	return b.sockets[b.turn]
}

func (b *borrowedSet) last() *PolledSocket {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.sockets) == 0 {
		return nil
	}
	return b.sockets[len(b.sockets)-1]
}

// pollOne drives the next socket, unless someone has since its last turn, and reports whether any bytes moved.
func (b *borrowedSet) pollOne() bool {
	s := b.next()
	return s != nil && !s.attended.Swap(false) && s.tryProgress()
}

// returnAll gives every socket back to the reactor, for a waiter that parks and so can poll none.
func (b *borrowedSet) returnAll() {
	for range b.count.Load() {
		if s := b.last(); s != nil {
			s.GiveBack()
		}
	}
}

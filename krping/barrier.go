package krping

import (
	"sync"
	"time"
)

// A barrier has the connections of a test start together, and from one moment. Or else the first would
// take the cores from those that are still getting ready.
type barrier struct {
	mu               sync.Mutex
	members, waiting int
	next             *release
}

type release struct {
	done chan struct{}
	at   time.Time
}

// await returns once every member has come or left, which their own time limits see to.
func (b *barrier) await() time.Time {
	b.mu.Lock()
	if b.next == nil {
		b.next = &release{done: make(chan struct{})}
	}
	r := b.next
	b.waiting++
	b.releaseIfFull()
	b.mu.Unlock()
	<-r.done
	return r.at
}

func (b *barrier) leave() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.members--
	b.releaseIfFull()
}

func (b *barrier) releaseIfFull() {
	if b.next != nil && b.waiting == b.members {
		b.next.at = time.Now()
		close(b.next.done)
		b.next, b.waiting = nil, 0
	}
}

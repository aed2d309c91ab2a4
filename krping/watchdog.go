package krping

import (
	"sync"
	"sync/atomic"
	"time"
)

// A watchdog barks when the peer has owed an answer for too long. Its timer only looks in now and
// then, so a ping pays for one reading of the clock and no timer operation.
type watchdog struct {
	limit time.Duration
	epoch time.Time
	// due is when the answer is late, counted from epoch, or 0 while none is owed.
	due atomic.Int64

	mu    sync.Mutex
	timer *time.Timer
	bark  func()
}

// newWatchdog returns one that never barks if limit is 0.
func newWatchdog(limit time.Duration, bark func()) *watchdog {
	w := &watchdog{limit: limit, epoch: time.Now(), bark: bark}
	if limit > 0 {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.timer = time.AfterFunc(limit, w.look)
	}
	return w
}

func (w *watchdog) expect() { w.due.Store(int64(time.Since(w.epoch) + w.limit)) }
func (w *watchdog) rest()   { w.due.Store(0) }

func (w *watchdog) look() {
	w.mu.Lock()
	defer w.mu.Unlock()
	now, due := time.Since(w.epoch), time.Duration(w.due.Load())
	switch {
	case w.timer == nil:
	case due == 0:
		w.timer.Reset(max(w.limit, time.Millisecond))
	case now < due:
		w.timer.Reset(due - now)
	default:
		w.bark()
	}
}

func (w *watchdog) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer != nil {
		w.timer.Stop()
		w.timer = nil
	}
}

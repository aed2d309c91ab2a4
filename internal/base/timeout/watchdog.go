package timeout

import (
	"sync"
	"sync/atomic"
	"time"
)

// A Watchdog expires when the peer has owed an answer for too long. Its timer only looks in now and
// then, so a wait pays for one reading of the clock and no timer operation.
type Watchdog struct {
	limit time.Duration
	epoch time.Time
	// due is when the answer is late, counted from epoch, or 0 while none is owed.
	due atomic.Int64

	mu       sync.Mutex
	timer    *time.Timer
	onExpire func()
}

// NewWatchdog returns one that never expires if limit is 0.
func NewWatchdog(limit time.Duration, onExpire func()) *Watchdog {
	w := &Watchdog{limit: limit, epoch: time.Now(), onExpire: onExpire}
	if limit > 0 {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.timer = time.AfterFunc(limit, w.look)
	}
	return w
}

// Arm starts the time for an answer anew.
func (w *Watchdog) Arm() { w.due.Store(int64(time.Since(w.epoch) + w.limit)) }

// Disarm says that no answer is owed.
func (w *Watchdog) Disarm() { w.due.Store(0) }

func (w *Watchdog) look() {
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
		w.onExpire()
	}
}

// Stop ends the watch. No call of onExpire follows it.
func (w *Watchdog) Stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer != nil {
		w.timer.Stop()
		w.timer = nil
	}
}

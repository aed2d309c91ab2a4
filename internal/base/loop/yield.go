package loop

import (
	"runtime"
	"time"
)

// A Yielder lets a goroutine that polls give way to another end that is a goroutine too, and needs its core.
// That also wakes a thread, which disturbs the measurement, so it is done less often while nobody takes the
// offer. Its zero value is ready for use.
type Yielder struct{ polls, unanswered int }

// Idle follows each poll that has found nothing.
func (y *Yielder) Idle() {
	y.polls++
	if y.polls < 256<<y.unanswered {
		return
	}
	start := time.Now()
	runtime.Gosched()
	y.polls, y.unanswered = 0, min(y.unanswered+1, 4)
	if time.Since(start) >= 50*time.Microsecond {
		y.unanswered = 0
	}
}

// Reset follows a poll that has found something, so that a quick operation never has a yield in it.
func (y *Yielder) Reset() { y.polls = 0 }

package soft

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// spinLimit outlasts a round trip to a sleeping peer on the same machine or the same switch.
	spinLimit = 100 * time.Microsecond
	// yieldEvery lets other goroutines in, which Go would otherwise do only every 10 ms.
	yieldEvery = time.Millisecond
	// maxBackoff is the most waits that park at once before spinning is tried again.
	maxBackoff = 1024
)

// A spinPolicy decides when the waiter on a CQ spins. Nothing tells a process that cores are to
// spare, but a spin that finds nothing suggests that they are not, or that the peer is far away.
// So each such spin doubles the number of waits that do without.
type spinPolicy struct {
	spinners *atomic.Int32 // across the device
	cores    int32
	epoch    time.Time

	// busy admits one spinner to a CQ, and guards the rest.
	busy                atomic.Bool
	skip, backoff       int
	deadline, nextYield time.Duration
}

func newSpinPolicy(spinners *atomic.Int32) spinPolicy {
	return spinPolicy{spinners: spinners, cores: int32(runtime.GOMAXPROCS(0)), epoch: time.Now()}
}

// begin reports whether to spin. If so, the caller must call end.
func (p *spinPolicy) begin() bool {
	if p.cores < 2 || !p.busy.CompareAndSwap(false, true) {
		return false
	}
	if p.skip > 0 {
		p.skip--
		p.busy.Store(false)
		return false
	}
	if p.spinners.Add(1) > p.cores {
		p.end(false)
		return false
	}
	p.deadline = time.Since(p.epoch) + spinLimit
	return true
}

// again reports whether to go on, after a turn that moved bytes or did not.
func (p *spinPolicy) again(moved bool) bool {
	now := time.Since(p.epoch)
	if moved {
		p.deadline = now + spinLimit
	}
	if now > p.nextYield {
		p.nextYield = now + yieldEvery
		runtime.Gosched()
	}
	return now < p.deadline
}

func (p *spinPolicy) end(paid bool) {
	if paid {
		p.backoff /= 2
	} else {
		p.skip = p.backoff
		p.backoff = min(2*p.backoff+1, maxBackoff)
	}
	p.spinners.Add(-1)
	p.busy.Store(false)
}

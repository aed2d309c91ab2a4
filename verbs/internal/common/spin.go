package common

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// spinLimit outlasts a round trip to a sleeping peer on the same machine or the same switch.
	spinLimit = 100 * time.Microsecond
	// yieldEvery lets other goroutines in, which Go would otherwise do only every 10 ms.
	yieldEvery = time.Millisecond
	// movesThatPay is how often a spin that ends with no completion must have served the peer.
	movesThatPay = 4
	// maxBackoff is the most waits that park at once before spinning is tried again.
	maxBackoff = 1024
)

// A SpinPolicy decides when the waiter on a CQ spins. Nothing tells a process that cores are to
// spare, but a spin that finds nothing suggests that they are not, or that the peer is far away.
// So each such spin doubles the number of waits that do without.
type SpinPolicy struct {
	spinners *atomic.Int32 // across the device
	cores    int32
	epoch    time.Time

	skip atomic.Int32
	// busy admits one spinner to a CQ, and guards the rest.
	busy                atomic.Bool
	backoff, moves      int32
	deadline, nextYield time.Duration
}

// NewSpinPolicy returns a policy that shares its count of spinners with others.
func NewSpinPolicy(spinners *atomic.Int32) SpinPolicy {
	return SpinPolicy{spinners: spinners, cores: int32(runtime.GOMAXPROCS(0)), epoch: time.Now()}
}

// Due reports whether the next wait would spin. If not, it counts as one that did without.
func (p *SpinPolicy) Due() bool {
	return p.cores > 1 && (p.skip.Load() <= 0 || p.skip.Add(-1) < 0)
}

// Begin reports whether to spin. If so, the caller must call End.
func (p *SpinPolicy) Begin() bool {
	if p.cores < 2 || !p.busy.CompareAndSwap(false, true) {
		return false
	}
	if !p.Due() {
		p.busy.Store(false)
		return false
	}
	if p.spinners.Add(1) > p.cores {
		p.End(false)
		return false
	}
	p.deadline, p.moves = time.Since(p.epoch)+spinLimit, 0
	return true
}

// Again reports whether to go on, after a turn that moved bytes or did not.
func (p *SpinPolicy) Again(moved bool) bool {
	now := time.Since(p.epoch)
	if moved {
		p.deadline, p.moves = now+spinLimit, min(p.moves+1, movesThatPay)
	}
	if now > p.nextYield {
		p.nextYield = now + yieldEvery
		runtime.Gosched()
	}
	return now < p.deadline
}

// End records whether the spin found what it waited for.
func (p *SpinPolicy) End(paid bool) {
	if paid || p.moves == movesThatPay {
		p.backoff /= 2
	} else {
		p.skip.Store(p.backoff)
		p.backoff = min(2*p.backoff+1, maxBackoff)
	}
	p.spinners.Add(-1)
	p.busy.Store(false)
}

// SpinUntil waits for something that nothing announces, unless ctx ends or ended gives an error.
// Once look has long seen nothing move, it looks less and less often.
func SpinUntil(ctx context.Context, ended func() error, look func() (reached, moved bool)) error {
	const turnsPerYield, patience, longestNap = 256, 5 * time.Millisecond, 10 * time.Millisecond
	stillSince := time.Now()
	for turn := 1; ; turn++ {
		err := ended() // first, since what came before the end counts
		reached, moved := look()
		switch {
		case reached:
			return nil
		case err != nil:
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case moved:
			stillSince = time.Now()
		}
		if waited := time.Since(stillSince); waited > patience {
			time.Sleep(min(waited/50, longestNap))
		} else if turn%turnsPerYield == 0 {
			runtime.Gosched() // the peer may be a goroutine that needs this core
		}
	}
}

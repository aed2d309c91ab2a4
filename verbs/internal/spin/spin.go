// Package spin decides when a waiter spins, and when it gives its core away.
package spin

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// shortSpin outlasts a round trip to a peer that is awake, on the same machine or the same switch.
	shortSpin = 50 * time.Microsecond
	// longSpin outlasts the waking of a peer too, which in a busy virtual machine is slow. Two ends
	// that gave up sooner would keep each other asleep.
	longSpin = time.Millisecond
	// A thread that takes an offered core for longer than takenAfter has run, and one that keeps it for
	// longer than briefTurn is no peer that was waiting to answer.
	takenAfter, briefTurn = 4 * time.Microsecond, 200 * time.Microsecond
	// fewCQs is how many a device may have for its waiters to try long spins. More would waste too
	// much time in learning that they do not pay.
	fewCQs = 16
	// yieldEvery lets other goroutines in when every core spins, which Go would do only every 10 ms.
	yieldEvery = time.Millisecond
	// movesThatPay is how often a spin that ends with no completion must have served the peer.
	movesThatPay = 4
	// maxBackoff is the most waits that park at once before spinning is tried again.
	maxBackoff = 1024
)

// Spinners is what the policies of one device share. Its zero value is ready for use.
type Spinners struct {
	spinning, policies atomic.Int32
}

// A Policy decides when the waiter on a CQ spins. A spin that finds nothing, or finds another
// thread with long use for its core, suggests that cores are short or that the peer is far away. So each such
// spin doubles the number of waits that do without.
type Policy struct {
	shared *Spinners
	cores  int32
	// giveWay is the function of that name, but for tests.
	giveWay func() time.Duration
	epoch   time.Time
	skip    atomic.Int32

	// busy admits one spinner to a CQ, and guards the rest.
	busy                  atomic.Bool
	backoff, moves        int32
	stillSince, nextYield time.Duration
	// sharesCore says that the last offer of the core was taken, briefly.
	sharesCore bool
}

// NewPolicy returns a policy, which the caller must close.
func NewPolicy(shared *Spinners) Policy {
	shared.policies.Add(1)
	return Policy{shared: shared, cores: int32(runtime.GOMAXPROCS(0)), giveWay: giveWay, epoch: time.Now()}
}

// Close follows that of the CQ.
func (p *Policy) Close() { p.shared.policies.Add(-1) }

// Due reports whether the next wait would spin. If not, it counts as one that did without.
func (p *Policy) Due() bool {
	return p.skip.Load() <= 0 || p.skip.Add(-1) < 0
}

// Begin reports whether to spin. If so, the caller must call End.
func (p *Policy) Begin() bool {
	if !p.Due() || !p.busy.CompareAndSwap(false, true) {
		return false
	}
	p.moves = 0
	if p.shared.spinning.Add(1) > p.cores {
		p.End(false)
		return false
	}
	p.stillSince = time.Since(p.epoch)
	return true
}

// Again reports whether to go on, after a turn that moved bytes or did not.
func (p *Policy) Again(moved bool) bool {
	now := time.Since(p.epoch)
	if moved {
		p.stillSince, p.moves = now, min(p.moves+1, movesThatPay)
	}
	if now > p.nextYield && p.shared.spinning.Load() >= p.cores {
		p.nextYield = now + yieldEvery
		runtime.Gosched()
	}
	still := now - p.stillSince
	if still <= shortSpin && (moved || !p.sharesCore) {
		return true
	}
	if still >= longSpin || p.shared.policies.Load() > fewCQs {
		p.sharesCore = false
		return false
	}
	// The kernel may wake a peer on this core. If both then parked, only one would be runnable at a time, and
	// it would have no reason to part them: their round trips could stay twice as long for a whole test.
	away := p.giveWay()
	p.sharesCore = away > takenAfter && away <= briefTurn
	return away <= briefTurn
}

// giveWay offers the core to other threads, and returns how long that took.
func giveWay() time.Duration {
	start := time.Now()
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	return time.Since(start)
}

// End records whether the spin found what it waited for.
func (p *Policy) End(paid bool) {
	if paid || p.moves == movesThatPay {
		p.backoff /= 2
	} else {
		p.skip.Store(p.backoff)
		p.backoff = min(2*p.backoff+1, maxBackoff)
	}
	p.shared.spinning.Add(-1)
	p.busy.Store(false)
}

// A Backoff paces the looks of one goroutine at something that nothing announces. Its zero value is ready for use.
type Backoff struct {
	// NeverSleep keeps it spinning. Otherwise it looks less and less often once it has long seen nothing move.
	NeverSleep bool

	stillSince time.Time
	turns      int
}

// Pause comes after a look that has seen something move, or has not.
func (b *Backoff) Pause(moved bool) {
	const turnsPerYield, patience, longestNap = 256, 5 * time.Millisecond, 10 * time.Millisecond
	if moved || b.stillSince.IsZero() {
		b.stillSince = time.Now()
	} else if waited := time.Since(b.stillSince); waited > patience && !b.NeverSleep {
		time.Sleep(min(waited/50, longestNap))
	} else if waited > shortSpin {
		giveWay()
	}
	b.turns++
	if b.turns%turnsPerYield == 0 {
		runtime.Gosched() // the peer may be a goroutine that needs this core
	}
}

// Until looks until it has reached what it waits for, ctx ends or ended gives an error.
func Until(ctx context.Context, neverSleep bool, ended func() error, look func() (reached, moved bool)) error {
	backoff := Backoff{NeverSleep: neverSleep}
	for {
		err := ended() // first, since what came before the end counts
		reached, moved := look()
		switch {
		case reached:
			return nil
		case err != nil:
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		}
		backoff.Pause(moved)
	}
}

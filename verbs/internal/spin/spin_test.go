package spin

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func policyOn(cores int32, shared *Spinners) *Policy {
	p := new(NewPolicy(shared))
	p.cores = cores
	return p
}

// skipped begins a spin, and returns how many waits did without first.
func skipped(t *testing.T, p *Policy) int {
	for waits := range maxBackoff + 1 {
		if p.Begin() {
			return waits
		}
	}
	t.Fatal("the policy spins no more")
	return 0
}

func TestEachSpinInVainDoublesTheWaitsThatSkip(t *testing.T) {
	p := policyOn(2, new(Spinners))
	var got []int
	for range 14 {
		got = append(got, skipped(t, p))
		p.End(false)
	}
	if want := []int{0, 0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, maxBackoff, maxBackoff}; !slices.Equal(got, want) {
		t.Errorf("the waits that skipped are %v, want %v", got, want)
	}

	skipped(t, p)
	p.End(true)
	testenv.Equal(t, "the skips after a spin that paid", skipped(t, p), 0)
	p.End(false)
	testenv.Equal(t, "the skips after the next in vain", skipped(t, p), maxBackoff/2)
}

func TestASpinThatServesThePeerPays(t *testing.T) {
	p := policyOn(2, new(Spinners))
	for range 3 {
		testenv.Equal(t, "the skips", skipped(t, p), 0)
		for range movesThatPay {
			testenv.Equal(t, "going on after a move", p.Again(true), true)
		}
		p.End(false)
	}
}

func TestSpinnersAreLimited(t *testing.T) {
	testenv.Equal(t, "spinning under taskset", policyOn(1, new(Spinners)).Begin(), true)

	shared := new(Spinners)
	first, second, third := policyOn(2, shared), policyOn(2, shared), policyOn(2, shared)
	testenv.Equal(t, "the first spinning", first.Begin(), true)
	testenv.Equal(t, "a second spinner on one CQ", first.Begin(), false)
	testenv.Equal(t, "the second spinning", second.Begin(), true)
	testenv.Equal(t, "more spinners than cores", third.Begin(), false)
	first.End(true)
	testenv.Equal(t, "spinning on the core that came free", third.Begin(), true)
}

func TestOnlyADeviceWithFewCQsSpinsLong(t *testing.T) {
	for cqs, limit := range map[int]time.Duration{fewCQs: longSpin, fewCQs + 1: shortSpin} {
		synctest.Test(t, func(t *testing.T) {
			shared := new(Spinners)
			for range cqs - 1 {
				policyOn(2, shared)
			}
			policyOn(2, shared).Close()
			p := policyOn(2, shared)
			skipped(t, p)
			time.Sleep(limit - 1)
			testenv.Equal(t, "going on within the limit", p.Again(false), true)
			time.Sleep(2 * time.Nanosecond)
			testenv.Equal(t, "going on past the limit", p.Again(false), false)
		})
	}
}

func TestASpinnerTakesTurnsWithAPeerOnItsCore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, offers := policyOn(2, new(Spinners)), 0
		turn := func(what string, away time.Duration, goesOn bool, wantOffers int) {
			p.giveWay = func() time.Duration {
				offers++
				return away
			}
			testenv.Equal(t, "going on "+what, p.Again(false), goesOn)
			testenv.Equal(t, "the offers "+what, offers, wantOffers)
		}
		skipped(t, p)
		turn("at first", 0, true, 0)
		time.Sleep(shortSpin + 1)
		turn("after a peer's turn", briefTurn, true, 1)
		p.End(true)

		skipped(t, p)
		turn("in the next wait, when the peer has left the core", takenAfter, true, 2)
		turn("after that", 0, true, 2)
		time.Sleep(shortSpin + 1)
		turn("beside other work", briefTurn+1, false, 3)
	})
}

func TestUntilPrefersWhatCameBeforeTheEnd(t *testing.T) {
	errEnded, errCancelled := errors.New("ended"), errors.New("cancelled")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errCancelled)
	until := func(ended error, reached bool) error {
		return Until(ctx, false, func() error { return ended }, func() (bool, bool) { return reached, false })
	}
	testenv.Must(t, until(errEnded, true))
	testenv.Fails(t, until(errEnded, false), errEnded)
	testenv.Fails(t, until(nil, false), errCancelled)
}

func TestOneCoreSpins(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	p := NewPolicy(new(Spinners))
	defer p.Close()
	testenv.Equal(t, "spinning", p.Begin(), true)
	p.End(true)
}

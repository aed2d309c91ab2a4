package session

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/testenv"
)

// doing is a job that is only its Run.
type doing struct {
	Refusal
	run func(context.Context, *Session)
}

func (d doing) Run(ctx context.Context, s *Session) error {
	d.run(ctx, s)
	return nil
}

func TestStuckJobFailsAndKeepsItsPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limits := DefaultLimits()
		limits.Live = 1
		table := NewTable(kmsg.New(kmsg.DefaultSize, nil), limits)
		driver := make(chan struct{})
		stuck := table.Start(Spec{Job: doing{run: func(context.Context, *Session) { <-driver }}})
		time.Sleep(time.Hour)
		testenv.Equal(t, "the state before a stop", stuck.Result().State, Connecting)

		stopped := time.Now()
		stuck.Stop(ErrStopRequested)
		testenv.Fails(t, stuck.Wait(t.Context(), false), unix.ETIMEDOUT, "still stuck 1m0s after it was stopped")
		testenv.Equal(t, "the wait", time.Since(stopped), time.Minute)
		quick := Spec{Job: doing{run: func(context.Context, *Session) {}}}
		testenv.Fails(t, table.Start(quick).Wait(t.Context(), false), unix.EAGAIN)

		close(driver)
		synctest.Wait()
		testenv.Equal(t, "the state once the job is back", stuck.Result().State, Failed)
		testenv.Must(t, table.Start(quick).Wait(t.Context(), false))
	})
}

func TestStuckJobDoesNotHoldUpAShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(kmsg.New(kmsg.DefaultSize, nil), DefaultLimits())
		stuck := table.Start(Spec{Job: doing{run: func(context.Context, *Session) { <-t.Context().Done() }}})
		table.Close()
		testenv.Equal(t, "the state", stuck.Result().State, Failed)
	})
}

func TestWatchedCallMayOverrunItsContextByThePatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(kmsg.New(kmsg.DefaultSize, nil), DefaultLimits())
		overrun := func(by time.Duration) error {
			s := table.Start(Spec{Job: doing{run: func(ctx context.Context, s *Session) {
				ctx, cancel := context.WithTimeout(ctx, time.Hour)
				defer cancel()
				defer s.Watch(ctx, "connecting")()
				time.Sleep(time.Hour + by)
			}}})
			time.Sleep(2 * time.Hour)
			return s.Wait(t.Context(), false)
		}
		testenv.Must(t, overrun(19*time.Second))
		testenv.Fails(t, overrun(21*time.Second), unix.ETIMEDOUT, "stuck for 20s in connecting")
	})
}

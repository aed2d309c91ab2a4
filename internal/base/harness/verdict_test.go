package harness

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var errStop = errors.New("stopped by the test")

func stopped() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	cancel(errStop)
	return ctx
}

func TestVerdictAtAStop(t *testing.T) {
	there, gone, ask := func() bool { return false }, func() bool { return true }, func() {}
	for name, c := range map[string]struct {
		peer      Peer
		result    error // nil for a test that waits until it is told not to
		satisfied bool
		want      Verdict
		takes     time.Duration
	}{
		"an endless test is answered":          {Peer{Gone: there, Ask: ask}, ErrAnswered, true, Passed, 0},
		"a test with more to do is answered":   {Peer{Gone: there, Ask: ask}, ErrAnswered, false, Stopped, 0},
		"the peer does not answer":             {Peer{Gone: there, Ask: ask}, nil, true, Stopped, grace},
		"no answer could help":                 {Peer{Gone: there}, nil, false, Stopped, 2 * transit},
		"the peer had left":                    {Peer{Gone: gone, Ask: ask}, unix.ECONNRESET, true, Failed, 0},
		"the peer had left, and nothing tells": {Peer{Gone: gone}, nil, true, Stopped, grace},
		"the peer leaves afterwards":           {Peer{Gone: there, Ask: ask}, unix.ECONNRESET, true, Stopped, 2 * transit},
		"its leaving was on its way":           {Peer{Gone: there, Ask: ask}, unix.ECONNRESET, true, Failed, transit / 2},
		"it does so without its goodbye":       {Peer{Gone: there, Ask: ask, SaysGoodbye: true}, unix.ECONNRESET, true, Failed, 2 * transit},
		"the last iteration has wrong data":    {Peer{Gone: there, Ask: ask}, unix.EBADMSG, true, Failed, 0},
		"asking panics":                        {Peer{Gone: there, Ask: func() { panic("oops") }}, nil, true, Failed, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start, stop, result := time.Now(), NewStop(stopped(), c.peer), c.result
				synctest.Wait()
				if result == nil {
					<-stop.Done()
					result = context.Cause(stop)
				} else {
					time.Sleep(c.takes)
				}
				verdict, _ := Judge(stop.Verdict(result, c.satisfied), errStop, false)
				testenv.Equal(t, "the verdict", verdict, c.want)
				testenv.Equal(t, "the time", time.Since(start), c.takes)
			})
		})
	}
}

func TestVerdictOfAStandingServer(t *testing.T) {
	cutShort := fmt.Errorf("ping 3: %w", errStop)
	for _, c := range []struct {
		clients []error
		want    Verdict
		counts  stats.Clients
	}{
		{nil, Passed, stats.Clients{}},
		{[]error{nil, nil}, Passed, stats.Clients{Passed: 2}},
		{[]error{nil, cutShort}, Stopped, stats.Clients{Passed: 1, Stopped: 1}},
		{[]error{unix.ECANCELED}, Stopped, stats.Clients{Stopped: 1}},
		{[]error{nil, cutShort, unix.EBADMSG}, Failed, stats.Clients{Passed: 1, Failed: 1, Stopped: 1}},
	} {
		var server Standing
		for _, result := range c.clients {
			server.Go(stopped(), func() error { return result })
		}
		verdict, _ := Judge(server.Wait(stopped(), errStop), errStop, c.counts.Failed > 0)
		testenv.Equal(t, fmt.Sprint("the verdict for ", c.clients), verdict, c.want)
		testenv.Equal(t, "the clients", server.Clients(), c.counts)
	}
}

func TestAServerThatIsToldToQuitIsStoppedIfAClientWas(t *testing.T) {
	var server Standing
	server.Go(t.Context(), func() error { return unix.ECANCELED })
	verdict, err := Judge(server.Wait(t.Context(), nil), nil, false)
	testenv.Equal(t, "the verdict", verdict, Stopped)
	testenv.Fails(t, err, unix.ECANCELED, "1 of 1 clients cut short")
}

func TestAClientThatPanicsFailsAlone(t *testing.T) {
	var server Standing
	server.Go(t.Context(), func() error { panic("oops") })
	server.Go(t.Context(), func() error { return nil })
	testenv.Fails(t, server.Wait(t.Context(), nil), unix.EIO, "1 of 2 clients failed", "panic: oops")
}

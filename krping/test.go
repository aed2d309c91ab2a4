package krping

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// A Test is one end of one test. It runs once.
type Test struct {
	config config
	// request and serverFaults are set in a test that a standing server made for one client.
	request      verbs.Request
	serverFaults *fault.Injector
	begun        atomic.Bool

	mu     sync.Mutex
	status Status
	// earlier has the figures of the attempts that have failed.
	earlier      Status
	runningSince time.Time
	latency      stats.Histogram
	packets      stats.Packets
}

// Env is what a test needs from the program that runs it. Only Device must be set.
type Env struct {
	// Device chooses the device on which to listen at addr, to reach it, or to connect from it.
	// name is the one that the command asks for, or empty.
	Device func(name string, addr netip.Addr) (verbs.Device, error)
	// Log takes the lines that are always logged. The verdict is not among them.
	Log func(line string)
	// Trace takes the module's debug lines, if the command has the debug option or while
	// Tracing returns true.
	Trace   func(line string)
	Tracing func() bool
	// Ready is called once a server listens, or a client has connected or will retry.
	Ready func()
	// Timed is told each time that goes into [Test.Latency]. It must be quick.
	Timed func(took time.Duration)
	// RunClient runs the test that a standing server has made for one client, and returns its
	// result. It is called on many goroutines at once. By default the test runs with this Env.
	RunClient func(ctx context.Context, client *Test) error
	// Admit is Device for such a test: it returns the request to answer in the place of the one
	// that the server's listener gave.
	Admit func(verbs.Request) verbs.Request
}

func newTest(c config) *Test {
	return &Test{config: c, status: Status{
		Name: c.name, Background: c.background, Standing: c.persist,
		Role: c.role, Kind: c.kind(), Size: c.size, MemMode: c.memMode, Validate: c.validate,
	}}
}

// Run runs the test, and returns nil if it passed. When it returns, its port is free.
//
// Ending ctx stops the test. An endless test that has completed a ping then passes, as does a
// standing server with no failed client. Any other returns the context's cause. It first
// finishes the ping in hand, and does not pass if that takes a second.
//
// A failure matches an errno: EBADMSG for wrong data, ECONNRESET if the peer left, ETIMEDOUT if
// it fell silent, EPROTO if it broke the protocol, or that of the device.
func (t *Test) Run(ctx context.Context, env Env) error {
	switch {
	case env.Device == nil:
		return errno.New(unix.EINVAL, "the test has no device to run on")
	case t.begun.Swap(true):
		return errno.New(unix.EINVAL, "the test has run already")
	}
	faults := fault.New(t.config.fault)
	if t.config.persist {
		faults = fault.NewStanding(t.config.fault)
	} else if t.request != nil {
		faults = t.serverFaults.ForClient()
	}
	ctx, cancel := faults.Watch(ctx, t.config.timeout)
	defer cancel()
	r := &run{Test: t, env: env, stop: ctx, faults: faults}
	return faults.Verdict(r.run())
}

func (r *run) run() error {
	t := r.Test
	for _, line := range t.config.trace {
		r.trace(line)
	}
	if request := t.request; request != nil {
		if r.env.Admit != nil {
			request = r.env.Admit(request)
		}
		return r.verdict(r.serveClient(r.faults.Admit(request)))
	}
	r.trace("created cm_id " + pointer(r))
	defer r.trace("destroy cm_id " + pointer(r))
	if t.config.role == Server {
		return r.serve()
	}
	if t.config.retry {
		return r.runClientWithRetry()
	}
	return r.verdict(r.runClient())
}

// A run is a Test under way.
type run struct {
	*Test
	env Env
	// stop ends when the user wants the test to.
	stop   context.Context
	faults *fault.Injector
}

func (r *run) ready() {
	if ready := r.env.Ready; ready != nil {
		r.env.Ready = nil
		ready()
	}
}

// verdict decides what the end of a test means.
func (r *run) verdict(err error) error {
	stopped := context.Cause(r.stop)
	// When both ends are stopped at once, either may see the other leave first.
	if stopped == nil || err == nil || errors.Is(err, errUnanswered) ||
		!errors.Is(err, stopped) && errno.Of(err) != unix.ECONNRESET {
		return err
	}
	if r.config.satisfiedBy(r.attempt().Iterations) {
		return nil
	}
	return stopped
}

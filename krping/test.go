package krping

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// A Test is one end of one test. It runs once.
type Test struct {
	config config
	// request, join and serverFaults are set in a test that a standing server made for one client.
	request      verbs.Request
	join         joiner
	serverFaults *fault.Injector
	begun        atomic.Bool

	progress progress
}

// Env is what a test needs from the program that runs it. Only Device must be set.
type Env struct {
	// Device chooses the device on which to listen at addr, to reach it, or to connect from it.
	// name is the one that the command asks for, or empty. A device with another name fails the test.
	// Package verbs/devices has the choice that krpingd's command line makes.
	Device func(name string, addr netip.Addr) (verbs.Device, error)
	// GPU opens the GPU that gpu= names, for a test on that device, as gpu.Choose of package verbs/gpu does.
	// If it returns nil and no error, the test uses host memory.
	GPU func(name, device string) (verbs.GPU, error)
	// Log takes the lines that are always logged. The verdict is not among them.
	Log func(line string)
	// Warn, if set, takes in the place of Log the lines about options that do nothing.
	Warn func(line string)
	// Data, if set, takes the whole data of each ping in the place of the verbose option's line. The
	// bytes are the peer's, and are valid only during the call.
	Data func(data []byte)
	// Trace takes the module's debug lines, if the command has the debug option or while
	// Tracing returns true.
	Trace   func(line string)
	Tracing func() bool
	// Ready is called once a server listens, or a client has connected or will retry.
	Ready func()
	// Timed is told each time that goes into [Test.Latency]. It must be quick.
	Timed func(took time.Duration)
	// AttemptFailed is told why an attempt of a client with retry has failed. The next attempt waits until it returns.
	AttemptFailed func(err error)
	// RunClient runs the test that a standing server has made for one client, and returns its
	// result. It is called on many goroutines at once. By default the test runs with this Env.
	// Before the test runs, its Status shows who the client is, and what it has asked for. Size is 0 if the server
	// has no size= and the client is not krpingd, because such a client tells its size only later.
	RunClient func(ctx context.Context, client *Test) error
	// Admit is Device for such a test: it returns the request to answer in the place of the one
	// that the server's listener gave.
	Admit func(verbs.Request) verbs.Request
}

func newTest(c config) *Test {
	t := &Test{config: c}
	t.progress.status = Status{
		Name: c.Name, Background: c.Background, Standing: c.persist, Retries: c.retry,
		Role: c.role, MemMode: c.memMode, Validate: c.checksData(),
	}
	t.progress.status.describe(&c)
	return t
}

// Run runs the test, and returns nil if it passed. When it returns, its port is free.
//
// Ending ctx stops the test. An endless test that has completed a ping then passes, if its peer then
// answers within a second. So does a standing server, if each of its clients has passed. If the peer has
// already failed or left, the result is what it would have been with no stop. Any other result matches
// the context's cause.
//
// A failure matches an errno: EBADMSG for wrong data, ECONNRESET if the peer left, ETIMEDOUT if
// it fell silent, EPROTO if it broke the protocol, ERANGE for a figure outside its bound, or that of the device.
func (t *Test) Run(ctx context.Context, env Env) error {
	switch {
	case env.Device == nil:
		return errno.New(unix.EINVAL, "the test has no device to run on")
	case t.begun.Swap(true):
		return errno.New(unix.EINVAL, "the test has run already")
	}
	faults := t.newFaults()
	ctx, cancel := faults.Watch(ctx, t.config.Timeout)
	defer cancel()
	t.progress.meter.Timed = env.Timed
	r := &run{config: &t.config, progress: &t.progress, env: env, stop: ctx, faults: faults, log: newLogger(env, &t.config)}
	if err := faults.Verdict(r.run(t.request, t.join)); err != nil {
		return err
	}
	return t.config.bounds.check(&t.progress.meter)
}

func (t *Test) newFaults() *fault.Injector {
	switch {
	case t.config.persist:
		return fault.NewStanding(t.config.Fault)
	case t.request != nil:
		return t.serverFaults.ForClient()
	}
	return fault.New(t.config.Fault)
}

// A run is a Test under way, up to the point where it has a peer. An [endpoint] does the rest.
type run struct {
	config   *config
	progress *progress
	env      Env
	log      *logger
	faults   *fault.Injector
	// stop ends when the user wants the test to.
	stop context.Context
	// kernelDevice is the last that the test has had, if any. It never goes on in software after that.
	kernelDevice string
}

// run takes the request of a standing server's client, or nil.
func (r *run) run(request verbs.Request, join joiner) error {
	for _, line := range r.config.trace {
		r.log.trace(line)
	}
	for _, line := range r.config.warnings {
		r.log.warn(line)
	}
	if request != nil {
		return r.serveClient(r.admit(request), func(ctx context.Context) (verbs.Request, error) {
			request, err := join(ctx)
			if err != nil {
				return nil, err
			}
			return r.admit(request), nil
		})
	}
	if r.config.cpu != unset { // so that a bad one fails now, and not when a peer comes
		unpin, err := r.config.pinToCPU()
		if err != nil {
			return err
		}
		unpin()
	}
	r.log.trace("created cm_id " + pointer(r.log))
	defer r.log.trace("destroy cm_id " + pointer(r.log))
	switch {
	case r.config.role == Server:
		return r.runServer()
	case r.config.retry:
		return r.runClientWithRetry()
	}
	return r.runClient()
}

// admit makes a standing server's request this test's own.
func (r *run) admit(request verbs.Request) verbs.Request {
	if r.env.Admit != nil {
		request = r.env.Admit(request)
	}
	return r.faults.Admit(request)
}

func (r *run) ready() {
	if ready := r.env.Ready; ready != nil {
		r.env.Ready = nil
		ready()
	}
}

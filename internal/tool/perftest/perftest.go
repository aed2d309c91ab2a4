// Package perftest has the arguments, the output and the wire protocol of perftest's ib_write_bw and its seven kin.
//
// The ends meet on a side channel (channel.go), agree on the test (negotiate.go), make their QPs (lanes.go) and connect
// them (connect.go). protocol.go has the order of all that, and measure.go the timed part.
package perftest

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// Env is what a test needs from the program that runs it.
type Env struct {
	Devices *devices.Set
	Guard   *guard.Guard
	// FileWriter returns what replaces the text of a file, if the command's user may have that.
	FileWriter func(name string) (func(text []byte) error, error)
}

// Parse makes a job of a command line. It returns the options that it understood even of a bad one.
func Parse(env Env, words []string) (session.Job, harness.Options, error) {
	options, own, err := harness.TakeOptions(words)
	a, parseErr := parse(own)
	if err = cmp.Or(err, parseErr); err != nil {
		if _, hasOwnWords := errors.AsType[*cmdline.UsageError](err); !hasOwnWords {
			err = &cmdline.UsageError{Cause: err, Stderr: "perftest: " + escape.Line(err.Error()) + "\n"}
		}
		return nil, options, errno.Wrap(unix.EINVAL, err)
	}
	options.IsServer = !a.dials()
	a.given["--timeout"] = slices.ContainsFunc(words, func(word string) bool { return strings.HasPrefix(word, "--timeout") })
	c := &command{Env: env, Options: options, args: *a}
	if a.jsonFile != "" {
		if c.writeJSON, err = env.FileWriter(a.jsonFile); err != nil {
			return nil, options, harness.During("--out_json", err)
		}
	}
	j := c.newJob()
	j.run = j.runCommand
	if a.persist {
		j.clients = new(harness.Standing)
	}
	return j, options, nil
}

// A command is what the sessions of one command line share.
type command struct {
	Env
	harness.Options
	args      args
	writeJSON func(text []byte) error
	// gpu is nil for a test on host memory. It is open while the command runs.
	gpu verbs.GPU
}

// A job is one session: an end of a test, or a standing server.
type job struct {
	*command
	run     func(ctx context.Context) error
	session *session.Session
	faults  *fault.Injector
	meter   stats.Meter
	clients *harness.Standing

	mu       sync.Mutex
	progress session.Progress
}

func (c *command) newJob() *job {
	a := &c.args
	return &job{command: c, progress: session.Progress{State: session.Connecting, Test: a.name, Role: a.role(), Size: a.size, QPs: a.qps, Validate: a.validates}}
}

func (j *job) Run(ctx context.Context, s *session.Session) error {
	j.session, j.meter.Timed = s, s.Timed
	return j.run(ctx)
}

func (j *job) runCommand(ctx context.Context) (err error) {
	var scope harness.Scope
	defer scope.Close(&err)
	if err := j.openGPU(&scope); err != nil {
		return err
	}
	j.faults = fault.New(j.Fault)
	if j.args.persist {
		j.faults = fault.NewStanding(j.Fault)
	}
	if j.args.dials() {
		return j.faults.Verdict(j.dial(ctx))
	}
	return j.faults.Verdict(j.serve(ctx))
}

func (j *job) update(change func(*session.Progress)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change(&j.progress)
}

func (j *job) Progress() session.Progress {
	j.mu.Lock()
	p := j.progress
	if j.clients != nil {
		p.Clients = new(j.clients.Clients())
	}
	j.mu.Unlock()
	p.SetFigures(j.meter.Figures())
	return p
}

func (j *job) Latency() *session.Latency { return session.NewLatency(j.meter.Latency()) }

// Package dtest has the arguments, the output and the wire protocol of Debian's dtest, and the trace
// of the 2006 one. It uses package kdapl alone.
package dtest

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/verbs/fault"
)

// A test is one end of one dtest.
type test struct {
	dapl.Run
	*args
	output
	objects
	times
	// scope has what the trace does not show.
	scope dapl.Scope
	watch dapl.Watch

	sideServer *sideServer
	side       *sideChannel
	// peerIsKrpingd says that the peer has the same flags, and data that is known throughout.
	peerIsKrpingd bool
	keys
}

// Parse makes a job of a command line. It returns the options that it understood even of a bad one.
func Parse(env dapl.Env, words []string) (session.Job, harness.Options, error) {
	options, own, err := harness.TakeOptions(words)
	a, parseErr := parse(own)
	if err = cmp.Or(err, parseErr); err != nil {
		return nil, options, errno.Wrap(unix.EINVAL, err)
	}
	options.IsServer = a.isServer()
	t := &test{Run: dapl.Run{Env: env, Options: options}, args: a}
	t.output = output{printf: t.Printf, tracing: a.verbose}
	t.Update(func(p *session.Progress) {
		p.Test, p.Role, p.Size, p.Validate = "phases", a.role(), a.size, a.checkData || !a.pingPong
		if a.pingPong {
			p.Test = "pingpong"
		} else if a.writeOnly {
			p.Test = "write"
		}
	})
	return runner{t}, options, nil
}

// A runner is a test as a [session.Job].
type runner struct{ *test }

func (r runner) Run(ctx context.Context, s *session.Session) error {
	r.Faults = fault.New(r.Fault)
	err := r.Do(ctx, s, r.Faults, r.run)
	switch {
	case err == nil:
		r.report()
		r.row("DAPL Test Complete. PASSED")
	case ctx.Err() == nil || !errors.Is(err, context.Cause(ctx)):
		r.row("DAPL Test Complete. FAILED")
	}
	return err
}

func (t *test) run(ctx context.Context) (err error) {
	defer func() { err = cmp.Or(err, harness.During("cannot free the test's resources", t.freeAll())) }()
	defer t.scope.Close(&err)
	t.watch = t.Watch(ctx, &t.scope)
	if t.namedByL {
		t.always("DAPL_PROVIDER is %s", t.provider)
	}
	t.trace("Verbose")
	if t.mode == dapl.Poll {
		t.always("Polling")
	}
	if t.checkData {
		t.always("Running DATA CHECK mode")
	}
	establish := t.connect
	if t.isServer() {
		establish = t.accept
	}
	if err := establish(); err != nil {
		return err
	}
	if err := t.greet(); err != nil {
		return harness.During("exchanging keys", err)
	}
	t.Meter.StartClock()
	err = t.runPhases()
	t.Meter.StopClock()
	if err == nil {
		err = harness.During("disconnecting", t.disconnect())
	}
	if err != nil && !t.peerIsKrpingd {
		return fmt.Errorf("%w; check that both ends have the same flags", err)
	}
	return err
}

func (t *test) runPhases() error {
	if t.pingPong {
		return t.writePingPong()
	}
	if err := t.writePhase(); err != nil || t.writeOnly {
		return harness.During("in the write phase", err)
	}
	if err := t.readPhase(); err != nil {
		return harness.During("in the read phase", err)
	}
	return harness.During("in the ping phase", t.pingPhase())
}

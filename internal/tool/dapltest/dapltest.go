// Package dapltest is kdapltest, with the arguments, the reports and the wire protocol (version 6)
// of Debian's dapltest. It uses package kdapl alone.
package dapltest

import (
	"cmp"
	"context"
	"errors"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/verbs/fault"
)

// A job is one command line.
type job struct {
	dapl.Run
	*args
	// clients are those of a server.
	clients harness.Standing
}

// Parse makes a job of a command line. It returns the options that it understood even of a bad one.
func Parse(env dapl.Env, words []string) (session.Job, harness.Options, error) {
	options, own, err := harness.TakeOptions(words)
	if len(own) == 2 && own[0] == "-f" && err == nil {
		var inFile []string
		if inFile, err = readArguments(own[1], env.ReadFile); err == nil {
			own, err = cmdline.TakeLongFlags(options.Flags(), inFile)
		}
	}
	a, parseErr := parse(own)
	if err = cmp.Or(err, parseErr); err != nil {
		return nil, options, refusal(unix.EINVAL, err)
	}
	options.IsServer = a.test.letter == "S"
	j := &job{Run: dapl.Run{Env: env, Options: options, Debug: a.debug}, args: a}
	j.Update(func(p *session.Progress) { p.Test = a.test.name })
	return runner{j}, options, nil
}

// refusal gives code to a command that makes no sense, and EAGAIN or EACCES to one that asks too much.
func refusal(code syscall.Errno, why error) error {
	if errors.Is(why, errOverLimit) {
		code = unix.EAGAIN
	} else if errors.Is(why, unix.EACCES) {
		code = unix.EACCES
	}
	return errno.Wrap(code, why)
}

// A runner is a job as a [session.Job].
type runner struct{ *job }

func (r runner) Run(ctx context.Context, s *session.Session) error {
	if r.IsServer {
		r.Session, r.Faults = s, fault.NewStanding(r.Fault)
		return r.Faults.Verdict(r.serve(ctx))
	}
	test := r.runClient
	switch r.test.letter {
	case "L":
		test = r.runLimits
	case "F":
		test = r.runCases
	}
	r.Faults = fault.New(r.Fault)
	return r.Do(ctx, s, r.Faults, test)
}

func (r runner) Progress() session.Progress {
	clients := r.clients.Clients() // first, so that the figures include all that it counts
	p := r.job.Progress()
	if r.IsServer {
		p.Clients = &clients
	}
	return p
}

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
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/verbs/fault"
)

// A job is one command line.
type job struct {
	dapl.Run
	*args
}

// Parse makes a job of a command line. It returns the options that it understood even of a bad one.
func Parse(env dapl.Env, words []string) (session.Job, dapl.Options, error) {
	options, own, err := dapl.TakeOptions(words)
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
	r.Session = s
	if r.IsServer {
		r.Faults = fault.NewStanding(r.Fault)
		return r.Faults.Verdict(r.serve(ctx))
	}
	r.Faults = fault.New(r.Fault)
	ctx, cancel := r.Faults.Watch(ctx, r.Timeout)
	defer cancel()
	switch r.test.letter {
	case "L":
		return r.Verdict(ctx, r.runLimits(ctx))
	case "F":
		return r.Verdict(ctx, r.runCases(ctx))
	default:
		return r.Verdict(ctx, r.runClient(ctx))
	}
}

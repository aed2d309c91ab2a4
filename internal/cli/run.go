package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// Run runs a program's command line on host, until it ends, ctx ends, or the reader of the output leaves.
// It returns the exit status, and an error if there is one that has not been shown.
func (c *Console) Run(ctx context.Context, host tool.Host, p tool.Program, args []string) (status int, err error) {
	host.Foreground, host.Sessions.Observer = true, c
	c.noSummary = !p.TakesOptionString
	ctx, c.stop = context.WithCancelCause(ctx)
	defer c.stop(nil)
	return c.runSteps(ctx, p, args, func(args []string) (int, error) {
		return c.runOne(ctx, host.ParseArgs(p, args, session.Self()), p.Statuses), nil
	})
}

// RunAttached is Run for krping's options, in the daemon at c.Attach.
func (c *Console) RunAttached(ctx context.Context, p tool.Program, args []string) (status int, err error) {
	daemon, err := attach.Open(ctx, c.Attach)
	if err != nil {
		return p.Statuses.Failed, err
	}
	defer daemon.Close()
	ctx, c.stop = context.WithCancelCause(ctx)
	defer c.stop(nil)
	var refresh time.Duration
	if canRedraw() {
		refresh = redrawEvery
	}
	return c.runSteps(ctx, p, args, func(args []string) (int, error) {
		result, err := attach.Run(ctx, daemon, attach.Command{Program: p.Name, Args: args}, refresh, c.showOutput)
		_ = c.print(io.Discard, "")
		switch {
		case errors.Is(err, unix.E2BIG):
			return p.Statuses.BadCommand, err
		case err != nil && errors.Is(err, context.Cause(ctx)):
			return p.Statuses.Stopped, nil
		case err != nil:
			return p.Statuses.Failed, err
		}
		return statusOf(result, p.Statuses), nil
	})
}

func (c *Console) showOutput(out attach.Output) {
	for _, e := range out.Events {
		if e.Result != nil {
			c.finished(*e.Result)
		} else {
			_ = c.Log(e.Level, 0, e.Line) // The status does not depend on it.
		}
	}
	switch isFinal := out.Now.State.IsFinal(); {
	case isFinal && out.IsOver:
		c.finished(out.Now)
	case !isFinal && !out.IsOver && canRedraw():
		c.draw(progressLine(out.Now))
	}
}

// runSteps runs one session, or those of a sweep.
func (c *Console) runSteps(ctx context.Context, p tool.Program, args []string, run func(args []string) (int, error)) (status int, err error) {
	steps := [][]string{args}
	if c.Sweep {
		if steps, err = sweepSteps(args); err != nil {
			return p.Statuses.BadCommand, err
		}
	}
	for i, args := range steps {
		if i > 0 && ctx.Err() != nil {
			return p.Statuses.Stopped, nil //nolint:nilerr // the status says it
		}
		if status, err := run(args); status != 0 {
			return status, err
		}
		if err := c.lostResult(); err != nil {
			return p.Statuses.Failed, fmt.Errorf("cannot print the result: %w", err)
		}
	}
	return 0, nil
}

func (c *Console) runOne(ctx context.Context, command tool.Command, statuses tool.Statuses) int {
	if usage, ok := errors.AsType[*cmdline.UsageError](command.Err); ok && !c.JSON {
		_ = c.print(os.Stdout, usage.Stdout) // the status says the same
		_ = c.print(os.Stderr, usage.Stderr)
		return statuses.BadCommand
	}
	s := command.Start()
	defer context.AfterFunc(ctx, func() { s.Stop(context.Cause(ctx)) })()
	c.showProgress(s)
	return statusOf(s.Result(), statuses)
}

// statusOf gives 0 also for a session that has been left in the background.
func statusOf(r session.Result, statuses tool.Statuses) int {
	switch {
	case r.State == session.Stopped:
		return statuses.Stopped
	case r.State != session.Failed:
		return 0
	case r.Errno == errno.Name(unix.EINVAL) || r.Errno == errno.Name(unix.E2BIG):
		return statuses.BadCommand
	}
	return statuses.Failed
}

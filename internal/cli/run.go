package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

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
	return c.runSteps(ctx, p, args, func(args []string) (int, error) { return c.runOne(ctx, host.ParseArgs(p, args), p.Statuses), nil })
}

// RunAttached is Run for krping's options, in the daemon at c.Attach.
func (c *Console) RunAttached(ctx context.Context, p tool.Program, args []string) (status int, err error) {
	if _, err := attach.ReadStatus(c.Attach); err != nil {
		return p.Statuses.Failed, err
	}
	ctx, c.stop = context.WithCancelCause(ctx)
	defer c.stop(nil)
	isLive := canRedraw()
	show := func(out attach.Output) {
		for _, e := range out.Events {
			if e.Result != nil {
				c.finished(*e.Result)
			} else {
				_ = c.Log(e.Level, 0, e.Line) // the status does not depend on it
			}
		}
		if isLive && out.Now != nil && !out.Now.State.IsFinal() {
			c.draw(progressLine(*out.Now))
		}
	}
	return c.runSteps(ctx, p, args, func(args []string) (int, error) {
		result, err := attach.Run(ctx, c.Attach, strings.Join(strings.Fields(strings.Join(args, ",")), " "), show)
		_ = c.print(io.Discard, "")
		if errors.Is(err, unix.E2BIG) {
			return p.Statuses.BadCommand, err
		} else if err != nil {
			return p.Statuses.Failed, err
		}
		return statusOf(result, p.Statuses), nil
	})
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

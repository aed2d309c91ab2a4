package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// Run runs a program's command line on host, until it ends or ctx does. It returns the exit status,
// and an error if there is one that has not been shown.
func (c *Console) Run(ctx context.Context, host tool.Host, p tool.Program, args []string) (status int, err error) {
	host.Foreground, host.Sessions.Observer = true, c
	c.noSummary = !p.TakesOptionString
	if p.ExactOutput { // the program that it stands in for would die of SIGPIPE
		var stop context.CancelCauseFunc
		ctx, stop = context.WithCancelCause(ctx)
		defer stop(nil)
		c.readerLeft = func() { stop(errors.New("nobody reads the output")) }
	}
	steps := [][]string{args}
	if c.Sweep {
		if steps, err = sweepSteps(args); err != nil {
			return p.Statuses.BadCommand, err
		}
	}
	for i, args := range steps {
		if i > 0 && ctx.Err() != nil {
			return p.Statuses.Stopped, nil
		}
		if status := c.runOne(ctx, host.ParseArgs(p, args), p.Statuses); status != 0 {
			return status, nil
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

	switch code := errno.Of(s.Err()); {
	case s.Err() == nil:
		return 0
	case s.Progress().State == session.Stopped:
		return statuses.Stopped
	case code == unix.EINVAL || code == unix.E2BIG:
		return statuses.BadCommand
	}
	return statuses.Failed
}

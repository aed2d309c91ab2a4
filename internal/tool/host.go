// Package tool has the table of test programs, and turns their commands into sessions.
package tool

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stack"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/procfs"
)

var (
	errTooLong      = errno.Errorf(unix.E2BIG, "a command must be shorter than %d bytes", procfs.MaxCommand)
	errCut          = errno.Errorf(unix.E2BIG, "the command may have been cut in two: a write of %d bytes or more must end with a newline", procfs.MaxCommand)
	errNoBackground = errno.New(unix.EINVAL, "background needs a daemon to leave the session with: use the shell's & here")
)

// A Host is where sessions run.
type Host struct {
	Sessions *session.Table
	Guard    *guard.Guard
	Devices  *devices.Set
	// Adapters is needed only by the programs that say so.
	Adapters *devices.Adapters
	// Foreground says that the process ends with the command, so that it cannot do background.
	Foreground bool
}

// A Command is what a user has asked of a program. A bad one can be started too, and fails.
type Command struct {
	harness.Options
	// Err says what is wrong with it, if anything.
	Err error

	sessions *session.Table
	spec     session.Spec
}

// Parse reads a line of a program's file.
func (h Host) Parse(p Program, line string, user session.User) Command {
	args := []string{line}
	if !p.TakesOptionString {
		args = strings.Fields(line)
	}
	return h.parse(p, line, args, user)
}

// ParseArgs reads a command line that a shell has split.
func (h Host) ParseArgs(p Program, args []string) Command {
	if p.TakesOptionString {
		return h.Parse(p, strings.Join(args, ","), session.Self())
	}
	return h.parse(p, strings.Join(args, " "), args, session.Self())
}

func (h Host) parse(p Program, line string, args []string, user session.User) Command {
	job, options, err := p.parse(h, user, args)
	switch {
	case len(line) >= procfs.MaxCommand:
		err = errTooLong
	case options.Background && h.Foreground:
		err = cmp.Or(err, errNoBackground)
	}
	if err != nil {
		job, options.Background = session.Refusal{Why: err}, false
	}
	return Command{Options: options, Err: err, sessions: h.Sessions, spec: session.Spec{
		Tool: p.Name, Command: line, Name: options.Name, User: user, Job: job, QuietPass: h.Foreground && p.ExactOutput,
	}}
}

// Start makes a session of the command. It may be called once.
func (c Command) Start() *session.Session { return c.sessions.Start(c.spec) }

// StartTapped is Start with a tap.
func (c Command) StartTapped(tap session.Tap) *session.Session {
	c.spec.Tap = tap
	return c.Start()
}

// Write is a write to a program's file.
func (h Host) Write(ctx context.Context, p Program, line string) error {
	var background bool
	s, _ := stack.Borrow(func() (*session.Session, error) { // the writer's goroutine lasts as long as the session
		c := h.Parse(p, line, session.User(procfs.Writer(ctx)))
		background = c.Background
		return c.Start(), nil
	})
	return WaitForWriter(ctx, s, background)
}

// WaitForWriter is [session.Session.Wait] with the context of a write.
func WaitForWriter(ctx context.Context, s *session.Session, background bool) error {
	// procfs would take its own cause for a success.
	stop, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancel(nil)
	defer context.AfterFunc(ctx, func() {
		if errors.Is(context.Cause(ctx), procfs.ErrSignaled) {
			cancel(session.ErrWriterSignaled)
		} else {
			cancel(context.Cause(ctx))
		}
	})()
	return s.Wait(stop, background)
}

// RefuseCut makes a failed session of a line that was written to a program's file, and may be half of one.
func (h Host) RefuseCut(ctx context.Context, p Program, start string) {
	c := h.Parse(p, start, session.User(procfs.Writer(ctx)))
	c.spec.Job = session.Refusal{Why: errCut}
	<-c.Start().Done()
}

// Stats is the content of a program's file: a line for each live session.
func (h Host) Stats(p Program) (text []byte) {
	for i, s := range h.Sessions.Live(p.Name) {
		text = p.appendStats(text, i+1, s)
	}
	return text
}

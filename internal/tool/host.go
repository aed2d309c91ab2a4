// Package tool has the table of test programs, and turns their commands into sessions.
package tool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/mattn/go-shellwords"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stack"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/tool/ping"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/procfs"
)

var (
	errTooLong      = errno.Errorf(unix.E2BIG, "a command must be shorter than %d bytes", procfs.MaxCommand)
	errCut          = errno.Errorf(unix.E2BIG, "the command may have been cut in two: a write of %d bytes or more must end with a newline", procfs.MaxCommand)
	errNoBackground = errno.New(unix.EINVAL, "background needs a daemon: use the shell's & here")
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
	// OwnFiles has the files that a daemon reads or logs to, by the names of their flags. No session may overwrite them.
	OwnFiles map[string]string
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
	switch {
	case p.TakesOptionString:
		return h.parse(p, line, []string{line}, user)
	case p.IsCheck:
		args, err := splitQuoted(line)
		return h.parse(p, line, args, user).refusing(err)
	}
	return h.parse(p, line, strings.Fields(line), user)
}

// splitQuoted splits a line as a shell does, but expands nothing.
func splitQuoted(line string) ([]string, error) {
	parser := shellwords.NewParser()
	args, err := parser.Parse(line)
	if err != nil || parser.Position >= 0 {
		return strings.Fields(line), errno.New(unix.EINVAL, "the line has a quote that is not closed, or one of ; & | < > outside quotes")
	}
	return args, nil
}

// ParseArgs reads a command line that a shell has split.
func (h Host) ParseArgs(p Program, args []string, user session.User) Command {
	if p.TakesOptionString {
		return h.Parse(p, strings.Join(args, ","), user)
	}
	return h.parse(p, strings.Join(args, " "), args, user)
}

func (h Host) parse(p Program, line string, args []string, user session.User) Command {
	job, options, err := p.parse(h, user, args)
	switch {
	case len(line) >= procfs.MaxCommand:
		err = errTooLong
	case options.Background && h.Foreground:
		err = cmp.Or(err, errNoBackground)
	}
	return Command{Options: options, sessions: h.Sessions, spec: session.Spec{
		Tool: p.Name, Command: line, Name: options.Name, User: user, Job: job, QuietPass: h.Foreground && p.ExactOutput,
	}}.refusing(err)
}

// refusing returns the command as one that fails with err, unless err is nil.
func (c Command) refusing(err error) Command {
	if err != nil {
		c.Err, c.spec.Job, c.Background = err, session.Refusal{Why: err}, false
	}
	return c
}

// Prober returns the prober of a user.
func (h Host) Prober(user session.User) *probe.Prober {
	return probe.New(h.Devices, h.Guard, user.IsGuest())
}

// StartServer starts a standing krping server, as a session of the daemon's own user.
func (h Host) StartServer(at netip.AddrPort) *session.Session {
	test, err := krping.New(krping.Config{
		Role: krping.Server, Persist: true, Addr: at.Addr().String(), Port: at.Port(), Timeout: harness.NewOptions(harness.Assignment).Timeout,
	})
	return Command{sessions: h.Sessions, spec: session.Spec{
		Tool: KrpingName, Command: fmt.Sprintf("server,persist,addr=%v,port=%d", at.Addr(), at.Port()), User: session.Self(),
		Job: ping.Job{Env: ping.Env{Devices: h.Devices, Guard: h.Guard}, Test: test},
	}}.refusing(err).Start()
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
	return waitForWriter(ctx, s, background)
}

// waitForWriter is [session.Session.Wait] with the context of a write.
func waitForWriter(ctx context.Context, s *session.Session, background bool) error {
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
	<-c.refusing(errCut).Start().Done()
}

// Stats is the content of a program's file: a line for each live session.
func (h Host) Stats(p Program) (text []byte) {
	for i, s := range h.Sessions.Live(p.Name) {
		text = p.appendStats(text, i+1, s)
	}
	return text
}

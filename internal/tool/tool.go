// Package tool turns the commands of each test tool into sessions.
package tool

import (
	"cmp"
	"context"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/procfs"
)

var (
	errTooLong      = errno.Errorf(unix.E2BIG, "a command must be shorter than %d bytes", procfs.MaxCommand)
	errNoBackground = errno.New(unix.EINVAL, "background needs a daemon to leave the session with: use the shell's & here")
)

// A Tool is the file of one test tool.
type Tool interface {
	// Start makes a session of a command, even a bad one, and says whether it asks for background.
	Start(command string, user session.User) (s *session.Session, background bool)
	// Check says what is wrong with a command, if anything, without making a session of it.
	Check(command string) (isServer bool, err error)
	// Stats has a line for each live session.
	Stats() []byte
}

// All returns the tools by the names of their files.
func All(host Host, adapters *devices.Adapters) map[string]Tool {
	all := map[string]Tool{KrpingName: Krping{Host: host, Devices: adapters.Set}}
	for _, program := range Programs() {
		all[program.Name] = DAPL{Host: host, Program: program, Adapters: adapters}
	}
	return all
}

func checkLength(command string) error {
	if len(command) >= procfs.MaxCommand {
		return errTooLong
	}
	return nil
}

// Run is a write to the tool's file.
func Run(ctx context.Context, tool Tool, command string) error {
	s, background := tool.Start(command, session.User(procfs.Writer(ctx)))
	return s.Wait(ctx, background)
}

// A Host is where sessions run.
type Host struct {
	Sessions *session.Table
	Guard    *guard.Guard
	// Foreground says that the process ends with the command, so that it cannot do background.
	Foreground bool
}

// start runs a parsed command, or refuses it. bad is the parser's error.
func (h Host) start(spec session.Spec, background bool, bad error) (*session.Session, bool) {
	bad = cmp.Or(checkLength(spec.Command), bad)
	if bad == nil && background && h.Foreground {
		bad = errNoBackground
	}
	if bad != nil {
		spec.Job, background = session.Refusal{Why: bad}, false
	}
	return h.Sessions.Start(spec), background
}

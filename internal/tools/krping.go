// Package tools turns the commands of each test tool into sessions.
package tools

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/errno"
	"github.com/krpingd/krpingd/internal/latency"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/procfs"
)

const krpingTool = "krping"

var (
	errTooLong      = errno.Errorf(unix.E2BIG, "a command must be shorter than %d bytes", procfs.MaxCommand)
	errNoBackground = errno.New(unix.EINVAL, "background needs a daemon to leave the session with: use the shell's & here")
)

// Krping runs krping commands.
type Krping struct {
	Sessions *session.Table
	Devices  *devices.Set
	// Foreground says that the process ends with the command, so that it cannot do background.
	Foreground bool
}

// Start makes a session of an option string, even a bad one, and says whether it asks for background.
func (k Krping) Start(command string) (s *session.Session, background bool) {
	spec := session.Spec{Tool: krpingTool, Command: command, Name: krping.NameIn(command)}
	switch test, err := krping.Parse(command); {
	case len(command) >= procfs.MaxCommand:
		spec.Job = session.Refusal{Why: errTooLong}
	case err != nil:
		spec.Job = session.Refusal{Why: err}
	case test.Status().Background && k.Foreground:
		spec.Job = session.Refusal{Why: errNoBackground}
	default:
		spec.Job, background = krpingJob{Krping: k, test: test}, test.Status().Background
	}
	return k.Sessions.Start(spec), background
}

// Run is a write to the module's /proc/krping.
func (k Krping) Run(ctx context.Context, command string) error {
	s, background := k.Start(command)
	return s.Attend(ctx, background)
}

// Stats is the content of the module's /proc/krping.
func (k Krping) Stats() []byte {
	var text []byte
	for i, s := range k.Sessions.Live(krpingTool) {
		if p := s.Progress(); p.Device == "" || !p.Peer.IsValid() {
			text = fmt.Appendf(text, "%d listen\n", i+1)
		} else {
			text = fmt.Appendf(text, "%d-%s %v\n", i+1, p.Device, p.Counters)
		}
	}
	return text
}

// InUse is how many krping sessions are live.
func (k Krping) InUse() int { return len(k.Sessions.Live(krpingTool)) }

type krpingJob struct {
	Krping
	test *krping.Test
}

func (j krpingJob) Run(ctx context.Context, s *session.Session) error {
	return j.test.Run(ctx, krping.Env{
		Device: j.Devices.Choose, Log: s.Log, Trace: s.Trace, Tracing: s.Tracing, Ready: s.Ready,
		RunClient: func(ctx context.Context, client *krping.Test) error {
			_, err := s.RunChild(ctx, krpingJob{Krping: j.Krping, test: client})
			return err
		},
	})
}

func (j krpingJob) Progress() session.Progress {
	status := j.test.Status()
	p := session.Progress{
		State: session.Connecting, Test: string(status.Kind), Role: string(status.Role),
		Device: status.Device, Local: status.Local, Peer: status.Peer,
		Size: status.Size, MemMode: string(status.MemMode), Validate: status.Validate,
		Iterations: status.Iterations, Counters: session.Counters(status.Counters),
	}
	p.SetRate(status.PayloadBytes, status.Elapsed)
	switch {
	case status.Connected:
		p.State = session.Running
	case status.Local.IsValid() && !status.Peer.IsValid():
		p.State = session.Listening
	}
	if status.Standing {
		p.Clients = new(session.Clients(status.Clients))
	}
	return p
}

func (j krpingJob) Latency() *session.Latency {
	l, _ := j.test.Latency()
	return session.NewLatency(latency.Summary(l))
}

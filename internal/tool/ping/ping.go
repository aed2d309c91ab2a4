// Package ping runs the tests of package krping as sessions.
package ping

import (
	"context"
	"net/netip"
	"strings"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/gpu"
)

// Env is what a test needs from the program that runs it.
type Env struct {
	Devices *devices.Set
	Guard   *guard.Guard
}

// SoftwareNaming returns the words with which the user of a test would name a software device.
func (e Env) SoftwareNaming() string { return e.Devices.Naming("dev=iwarp0", "iwarp0") }

// Parse makes a job of an option string, which is the one argument.
func Parse(env Env, args []string) (session.Job, harness.Options, error) {
	test, err := krping.Parse(args[0])
	if err != nil {
		return nil, harness.Options{Name: krping.NameIn(args[0])}, err
	}
	status := test.Status()
	options := harness.Options{Name: status.Name, Background: status.Background, IsServer: status.Role == krping.Server}
	return Job{Env: env, Test: test}, options, nil
}

// A Job is a test as a [session.Job].
type Job struct {
	Env
	Test *krping.Test
	// Present, if set, runs the test in the place of [krping.Test.Run], to give it another output. It
	// also runs the tests of a standing server's clients.
	Present func(ctx context.Context, s *session.Session, test *krping.Test, env krping.Env) error
}

// Run implements [session.Job].
func (j Job) Run(ctx context.Context, s *session.Session) error {
	env := krping.Env{
		Device: func(name string, addr netip.Addr) (verbs.Device, error) { return j.device(s, name, addr) },
		GPU:    func(name, device string) (verbs.GPU, error) { return j.Guard.WrapGPU(gpu.Choose(name, device)) },
		Log:    s.Log, Warn: s.Warn, Trace: s.Trace, Tracing: s.Tracing, Ready: s.Ready, Timed: s.Timed,
		Admit: func(request verbs.Request) verbs.Request { return guard.HandOver(request, s) },
		RunClient: func(ctx context.Context, client *krping.Test) error {
			return s.RunChild(ctx, Job{Env: j.Env, Test: client, Present: j.Present})
		},
	}
	if j.Present != nil {
		return j.Present(ctx, s, j.Test, env)
	}
	return j.Test.Run(ctx, env)
}

func (j Job) device(s *session.Session, name string, addr netip.Addr) (verbs.Device, error) {
	device, err := j.Devices.Choose(name, addr)
	if err != nil {
		return nil, devices.SuggestSoftware(err, j.SoftwareNaming())
	}
	return j.Guard.Wrap(device, s), nil
}

// Progress implements [session.Job].
func (j Job) Progress() session.Progress {
	status := j.Test.Status()
	p := session.Progress{
		State: session.Connecting, Test: string(status.Kind), Role: string(status.Role),
		Device: status.Device, Local: status.Local, Peer: status.Peer, Place: status.Place,
		Size: status.Size, Op: status.Op, QPs: status.QPs, MemMode: string(status.MemMode), Validate: status.Validate, Failures: status.Failures,
	}
	p.SetFigures(stats.Figures{
		Counters: status.Counters, Iterations: status.Iterations, Payload: status.PayloadBytes,
		Elapsed: status.Elapsed, Transport: status.Transport, HasUncounted: status.HasWarmedUp,
	})
	switch {
	case status.Connected:
		p.State = session.Running
	case status.Local.IsValid() && !status.Peer.IsValid():
		p.State = session.Listening
	}
	if status.Standing {
		p.Clients = &status.Clients
	}
	return p
}

// Latency implements [session.Job].
func (j Job) Latency() *session.Latency {
	l, _ := j.Test.Latency()
	return session.NewLatency(l)
}

// Usage describes the options.
func Usage() string {
	const indent, width = "        ", 100
	var text strings.Builder
	text.WriteString("Options, with commas between them:")
	for _, option := range krping.Options() {
		text.WriteString("\n  " + option.Usage)
		column := width
		for word := range strings.FieldsSeq(option.Help) {
			if column+1+len(word) > width {
				text.WriteString("\n" + indent[1:])
				column = len(indent) - 1
			}
			text.WriteString(" " + word)
			column += 1 + len(word)
		}
	}
	return text.String()
}

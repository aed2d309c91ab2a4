package tool

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// KrpingName is the name of the tool, and of its file.
const KrpingName = "krping"

// Krping runs krping commands.
type Krping struct {
	Host
	Devices *devices.Set
}

// Start implements [Tool].
func (k Krping) Start(command string, user session.User) (*session.Session, bool) {
	test, err := krping.Parse(command)
	spec := session.Spec{Tool: KrpingName, Command: command, Name: krping.NameIn(command), User: user, Job: krpingJob{Krping: k, test: test}}
	return k.start(spec, err == nil && test.Status().Background, err)
}

// Check implements [Tool].
func (Krping) Check(command string) (isServer bool, err error) {
	test, err := krping.Parse(command)
	return err == nil && test.Status().Role == krping.Server, cmp.Or(checkLength(command), err)
}

// Stats is the content of the module's /proc/krping.
func (k Krping) Stats() []byte {
	var text []byte
	for i, s := range k.Sessions.Live(KrpingName) {
		if p := s.Progress(); p.Device == "" || !p.Peer.IsValid() {
			text = fmt.Appendf(text, "%d listen\n", i+1)
		} else {
			text = fmt.Appendf(text, "%d-%s %v\n", i+1, p.Device, p.Counters)
		}
	}
	return text
}

type krpingJob struct {
	Krping
	test *krping.Test
}

func (j krpingJob) Run(ctx context.Context, s *session.Session) error {
	return j.test.Run(ctx, krping.Env{
		Device: func(name string, addr netip.Addr) (verbs.Device, error) { return j.device(s, name, addr) },
		Log:    s.Log, Trace: s.Trace, Tracing: s.Tracing, Ready: s.Ready, Timed: s.Timed,
		Admit: func(request verbs.Request) verbs.Request { return guard.HandOver(request, s) },
		RunClient: func(ctx context.Context, client *krping.Test) error {
			_, err := s.RunChild(ctx, krpingJob{Krping: j.Krping, test: client})
			return err
		},
	})
}

func (j krpingJob) device(s *session.Session, name string, addr netip.Addr) (verbs.Device, error) {
	device, err := j.Devices.Choose(name, addr)
	if err != nil {
		return nil, err
	}
	return j.Guard.Wrap(device, s), nil
}

func (j krpingJob) Progress() session.Progress {
	status := j.test.Status()
	p := session.Progress{
		State: session.Connecting, Test: string(status.Kind), Role: string(status.Role),
		Device: status.Device, Local: status.Local, Peer: status.Peer,
		Size: status.Size, MemMode: string(status.MemMode), Validate: status.Validate,
		Iterations: status.Iterations, Counters: session.Counters(status.Counters), Failures: status.Failures, Transport: status.Transport,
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
	return session.NewLatency(stats.Latency(l))
}

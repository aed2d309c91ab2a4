// Package tools turns the commands of each test tool into sessions.
package tools

import (
	"context"
	"fmt"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/krping"
)

const krpingTool = "krping"

// Krping runs krping commands.
type Krping struct {
	Sessions *session.Table
	Devices  *devices.Set
}

// Run runs one option string to its end.
func (k Krping) Run(ctx context.Context, command string) error {
	test, err := krping.Parse(command)
	if err != nil {
		return k.Refuse(err)
	}
	return k.Sessions.Run(ctx, krpingTool, krpingJob{test: test, devices: k.Devices})
}

// Refuse records a command that cannot run.
func (k Krping) Refuse(why error) error { return k.Sessions.Refuse(krpingTool, why) }

// Stats is the content of the module's /proc/krping.
func (k Krping) Stats() []byte {
	var text []byte
	for i, s := range k.Sessions.Live(krpingTool) {
		if p := s.Job.Progress(); p.Device == "" || !p.Peer.IsValid() {
			text = fmt.Appendf(text, "%d listen\n", i+1)
		} else {
			text = fmt.Appendf(text, "%d-%s %v\n", i+1, p.Device, p.Counters)
		}
	}
	return text
}

type krpingJob struct {
	test    *krping.Test
	devices *devices.Set
}

func (j krpingJob) Run(ctx context.Context, s *session.Session) error {
	return j.test.Run(ctx, krping.Env{Device: j.devices.Choose, Log: s.Log, Trace: s.Trace, Tracing: s.Tracing})
}

func (j krpingJob) Progress() session.Progress {
	status := j.test.Status()
	return session.Progress{
		Role: string(status.Role), Device: status.Device, Connected: status.Connected, Peer: status.Peer,
		Iterations: status.Iterations, Counters: session.Counters(status.Counters),
	}
}

package daemon

// This file has what other commands can ask of the daemon.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// maxAgents is how many connections may use the methods of an agent at once. Each agent can open hundreds of sockets.
const maxAgents = 16

// holdsRoCEPort reports whether no other process can use roce0 between hosts.
func (d *Daemon) holdsRoCEPort(_ context.Context, caller build.ID) (bool, error) {
	holds := slices.ContainsFunc(d.config.Sessions.Live(""), func(s *session.Session) bool {
		p := s.Progress()
		addr := cmp.Or(p.Local, p.Peer).Addr()
		return p.Device == devices.SoftwareRoCE && addr.IsValid() && !addr.IsLoopback()
	})
	if holds && !build.Own().CanServe(caller) {
		return true, fmt.Errorf("the daemon that holds it is build %s, and cannot do the work of build %s: upgrade it and restart it",
			build.Own(), caller)
	}
	return holds, nil
}

func (d *Daemon) status(context.Context, rpc.None) (attach.Status, error) {
	return d.config.Status(), nil
}

// methodsFor is the [attach.Handler] of the daemon.
func (d *Daemon) methodsFor(user session.User) (_ rpc.Caller, done func()) {
	host, own := d.config.Host(), make(rpc.Mux)
	attach.ReadStatus.Handle(own, d.status)
	attach.HoldsRoCEPort.Handle(own, d.holdsRoCEPort)
	sessions := attach.ServeSessions(own, func(c attach.Command, tap session.Tap) (*session.Session, bool, error) {
		program, isKnown := tool.Named(c.Program)
		if !isKnown {
			return nil, false, errno.Errorf(unix.ENOENT, "the daemon has no program %.40q", c.Program)
		}
		command := host.ParseArgs(program, c.Args, user)
		return command.StartTapped(tap), command.Background, nil
	})

	// The daemon's own --device must not replace a NIC in the check of a user who has named no device.
	a := agent.New(host.Prober(user).WithDevice(""))
	agents, hasPlace := a.Methods(), false
	takePlace := sync.OnceFunc(func() { hasPlace = d.agents.TryAcquire(1) })
	route := func(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error) {
		if agents[method] == nil {
			return own.Call(ctx, method, request, limit)
		}
		takePlace()
		if !hasPlace {
			return nil, errno.Errorf(unix.EAGAIN, "the daemon has its limit of %d runs of the doctor and of fabric", maxAgents)
		}
		return agents.Call(ctx, method, request, limit)
	}
	return rpc.CallerFunc(route), func() {
		sessions.Close()
		a.Close()
		if hasPlace {
			d.agents.Release(1)
		}
	}
}

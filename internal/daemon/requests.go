package daemon

// What other commands ask of the daemon by its socket.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/session"
)

// holdsRoCEPort reports whether no other process can use roce0 between hosts.
func (d *Daemon) holdsRoCEPort() bool {
	return slices.ContainsFunc(d.config.Sessions.Live(""), func(s *session.Session) bool {
		p := s.Progress()
		addr := cmp.Or(p.Local, p.Peer).Addr()
		return p.Device == devices.SoftwareRoCE && addr.IsValid() && !addr.IsLoopback()
	})
}

func (d *Daemon) answer(ctx context.Context, r attach.Request, user session.User, conn *attach.Conn, accept func()) error {
	if r.Op == attach.OpStatus {
		accept()
		return json.NewEncoder(conn).Encode(attach.Reply[attach.Status]{Answer: d.config.Status()})
	}
	if !d.holdsRoCEPort() {
		return attach.ErrNoDaemon
	}
	set := d.config.Adapters.Set.WithDefault(r.Device)
	if r.Op == attach.OpAgent {
		accept()
		return agent.Run(ctx, agent.Host{Name: r.Host, Devices: set, IsGuest: user.IsGuest()}, conn, conn)
	}
	// The command says nothing more, so a read ends when it does.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	begin := func() {
		accept()
		go func() { // which ends with the connection
			_, _ = io.Copy(io.Discard, conn)
			cancel()
		}()
	}
	switch r.Op {
	case attach.OpLink:
		begin()
		report, err := doctor.Link(ctx, set, r.Target)
		return json.NewEncoder(conn).Encode(attach.Reply[doctor.Report]{Answer: report, Error: fmt.Sprint(err)})
	case attach.OpListen:
		if user.IsGuest() && r.Target.Port < 1024 {
			return errors.New("only its own user may have it listen on a privileged port")
		}
		listener, err := doctor.Listen(ctx, set, r.Target.Addr, r.Target.Port)
		if err != nil {
			return err
		}
		begin()
		listener.ServeTo(ctx, conn)
		return nil
	case attach.OpStatus, attach.OpAgent:
	}
	return errors.New("it does not know that request: restart it")
}

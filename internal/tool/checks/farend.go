package checks

// This file starts the far end of a doctor's link through a remote shell, as fabric starts its agents.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/internal/rpc"
)

func errGuest(command string) error {
	return errno.Errorf(unix.EACCES, "only the daemon's own user may have it run %[1]s, which logs in to other hosts as that user: "+
		"run krpingd %[1]s yourself", command)
}

// takeUser takes HOST or, for ssh, USER@HOST, and returns HOST.
func (d *Doctor) takeUser(arg string) string {
	user, name, hasUser := strings.Cut(arg, "@")
	if !hasUser || !d.usesSSH {
		return arg
	}
	d.user = cmp.Or(d.user, user+"@")
	return name
}

func (d *Doctor) login() string { return d.user + cmp.Or(d.via, d.addr) }

func (d *Doctor) acceptShell(hasOwnShell bool) (err error) {
	if !d.usesSSH {
		return nil
	}
	if hosts, err := hostlist.Parse(d.login()); err != nil || len(hosts) != 1 || hosts[0] != d.login() {
		return fmt.Errorf("%q is not the name of one host", d.login())
	}
	d.shell = launch.SSH()
	if hasOwnShell {
		d.shell, err = parseRemoteShell(d.rsh)
	}
	return err
}

func (d *Doctor) launchAndExamine(ctx context.Context, near rpc.Caller, target doctor.Target) (*doctor.Report, error) {
	l, err := launch.Shell(ctx, []string{d.login()}, d.shell)
	if err != nil {
		return nil, err
	}
	defer l.Close()
	var far launch.Arrival
	select {
	case far = <-l.Arrivals:
	case <-ctx.Done():
	}
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case far.Lost != nil:
		return doctor.WithoutFarEnd(far.Lost), nil
	}
	report, err := doctor.Link(l.Context(), near, far.Agent, target)
	if lost, isLost := errors.AsType[*rpc.LostError](err); isLost && lost == far.Agent.Failure() && ctx.Err() == nil {
		return doctor.WithoutFarEnd(lost), nil
	}
	return report, err
}

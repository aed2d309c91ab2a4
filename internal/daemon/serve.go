// Package daemon runs the mounted tree, from its start to its clean end.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/daemon/metrics"
	"github.com/krpingd/krpingd/internal/daemon/tree"
	"github.com/krpingd/krpingd/procfs"
)

// Options are the flags of the same names. Only Mount must be set.
type Options struct {
	Mount, Group, User, Start, MetricsAddr string
	// StartLines is what [ReadStartFile] made of Start.
	StartLines []string
	// Handover is set if User is, and holds what came of the others.
	Handover *Handover
}

// A Daemon is a mounted tree and its sessions.
type Daemon struct {
	config  tree.Config
	options Options
	server  *procfs.Server
	scrapes *metrics.Server
}

// Start returns once the tree is mounted, and the servers of the start file listen. The caller must
// then call Serve or Close.
func Start(ctx context.Context, config tree.Config, options Options) (*Daemon, error) {
	d := &Daemon{config: config, options: options}
	if err := d.start(ctx); err != nil {
		_ = d.Close() // the first error is the one to tell
		return nil, err
	}
	return d, nil
}

func (d *Daemon) start(ctx context.Context) error {
	commands, err := checkStartLines(d.options.Start, d.options.StartLines, d.config.Host())
	if err != nil {
		return err
	}
	if d.options.MetricsAddr != "" {
		listener, err := d.listenForScrapes()
		if err != nil {
			return err
		}
		d.scrapes = d.config.Metrics.Serve(listener)
		d.log("metrics are at http://%v/metrics", listener.Addr())
	}
	if d.server, err = d.mount(); err != nil {
		return err
	}
	d.log("serving %s as process %d", d.server.Dir(), os.Getpid())
	return startAll(ctx, commands)
}

func (d *Daemon) listenForScrapes() (net.Listener, error) {
	if h := d.options.Handover; h != nil {
		socket := h.Scrapes.File(d.options.MetricsAddr)
		defer func() { _ = socket.Close() }()
		return net.FileListener(socket)
	}
	return metrics.Listen(d.options.MetricsAddr)
}

func (d *Daemon) mount() (*procfs.Server, error) {
	if h := d.options.Handover; h != nil {
		server, err := h.Tree.Serve(tree.New(d.config), mountOptions(&h.Group))
		if errors.Is(err, unix.EACCES) {
			err = fmt.Errorf("user %s cannot reach %s: let it search every folder above that", d.options.User, d.options.Mount)
		}
		return server, err
	}
	group, err := lookUpGroup(d.options.Group)
	if err != nil {
		return nil, err
	}
	server, err := procfs.Mount(d.options.Mount, tree.New(d.config), mountOptions(group))
	return server, suggestRun(err)
}

func mountOptions(group *int) procfs.Options { return procfs.Options{Name: "krpingd", Group: group} }

func suggestRun(err error) error {
	if errors.Is(err, procfs.ErrCannotMount) {
		return fmt.Errorf("%w. 'krpingd run' needs no mount", err)
	}
	return err
}

func (d *Daemon) log(format string, args ...any) {
	d.config.Log.Add(zerolog.InfoLevel, 0, "krpingd: "+fmt.Sprintf(format, args...))
}

// notify does nothing unless systemd is listening.
func (d *Daemon) notify(state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		d.log("cannot tell systemd %s: %v", state, err)
	}
}

// Serve closes the daemon once ctx ends or the tree is unmounted.
func (d *Daemon) Serve(ctx context.Context) error {
	d.notify(systemd.SdNotifyReady)
	why := "the tree was unmounted"
	select {
	case <-d.server.Done():
	case <-ctx.Done():
		why = context.Cause(ctx).Error()
	}
	d.notify(systemd.SdNotifyStopping)
	err := d.Close()
	d.log("ended: %s", why)
	return err
}

// Close ends every session with ESHUTDOWN, and unmounts the tree.
func (d *Daemon) Close() (err error) {
	d.config.Sessions.Close()
	if d.scrapes != nil {
		err = d.scrapes.Close()
	}
	if d.server == nil {
		return err
	}
	unmountErr := d.server.Close()
	if unmountErr != nil && d.options.Handover != nil {
		d.log("with --user, unmounting and removing %s is left to root", d.server.Dir())
		return err
	}
	return cmp.Or(unmountErr, err)
}

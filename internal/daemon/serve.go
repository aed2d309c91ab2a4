// Package daemon runs the mounted tree, from its start to its clean end.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/rs/zerolog"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/daemon/mesh"
	"github.com/krpingd/krpingd/internal/daemon/metrics"
	"github.com/krpingd/krpingd/internal/daemon/tree"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/procfs"
)

// Options are the flags of the same names. With no Mount there is no tree.
type Options struct {
	Mount, Group, User, Start, MetricsAddr string
	// Mesh has no Source if there is none.
	Mesh mesh.Options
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
	// commands serves other commands. socketName is empty if it has no socket.
	commands   *attach.Server
	socketName string
	agents     *semaphore.Weighted
	start      *startFile
	mesh       atomic.Pointer[mesh.Mesh]
}

// Mesh implements [tree.Daemon].
func (d *Daemon) Mesh() *attach.Mesh {
	if m := d.mesh.Load(); m != nil {
		return m.Status()
	}
	return nil
}

// SocketName implements [tree.Daemon].
func (d *Daemon) SocketName() string { return d.socketName }

// ServeCommand implements [tree.Daemon].
func (d *Daemon) ServeCommand(user session.User, stream io.ReadWriteCloser) {
	d.commands.Serve(user, stream)
}

// StartFile implements [tree.Daemon].
func (d *Daemon) StartFile() []byte { return d.start.listing() }

// Reload implements [tree.Daemon].
func (d *Daemon) Reload(ctx context.Context) error {
	err := d.start.reload(ctx)
	if err == nil {
		d.log("reloaded %s", d.start.path)
	}
	return err
}

// Start returns once the tree is mounted, and the servers of the start file listen. The caller must
// then call Serve or Close.
func Start(ctx context.Context, config tree.Config, options Options) (*Daemon, error) {
	d := &Daemon{config: config, options: options, start: &startFile{config: config}, agents: semaphore.NewWeighted(maxAgents)}
	d.config.Daemon = d
	if options.Start != "" {
		d.start.path, _ = filepath.Abs(options.Start) // with none, it cannot be reloaded
	}
	if err := d.begin(ctx); err != nil {
		_ = d.Close() // the first error is the one to tell
		return nil, err
	}
	return d, nil
}

func (d *Daemon) begin(ctx context.Context) error {
	commands, err := checkStartLines(d.options.Start, d.options.StartLines, d.config.Host())
	if err != nil {
		return err
	}
	group, err := d.group()
	if err != nil {
		return err
	}
	if d.options.MetricsAddr != "" {
		scrapes, err := d.listenForScrapes()
		if err != nil {
			return err
		}
		d.scrapes = d.config.Metrics.Serve(scrapes)
		d.log("metrics are at http://%v/metrics", scrapes.Addr())
	}
	if d.options.Mesh.Source != "" { // first, so that no reader of the tree finds its series missing
		m, err := mesh.Start(ctx, d.options.Mesh, d.config.Host(), d.config.Log)
		if err != nil {
			return err
		}
		d.mesh.Store(m)
		d.config.Metrics.Add(m.Collector())
	}
	d.commands = attach.NewServer(group, d.methodsFor)
	if d.socketName, err = d.commands.Listen(); err != nil { // All else works without the socket.
		d.log("the doctor and fabric cannot work through this daemon: %v", err)
	}
	if d.options.Mount == "" {
		d.log("serving with no mount as process %d", os.Getpid())
	} else if d.server, err = d.mount(group); err != nil {
		return err
	} else {
		d.log("serving %s as process %d", d.server.Dir(), os.Getpid())
	}
	return d.start.load(ctx, commands, true)
}

// group returns nil if there is none.
func (d *Daemon) group() (*int, error) {
	if h := d.options.Handover; h != nil {
		return &h.Group, nil
	}
	return lookUpGroup(d.options.Group)
}

func (d *Daemon) listenForScrapes() (net.Listener, error) {
	if h := d.options.Handover; h != nil {
		socket := h.Scrapes.File(d.options.MetricsAddr)
		defer func() { _ = socket.Close() }()
		return net.FileListener(socket)
	}
	return metrics.Listen(d.options.MetricsAddr)
}

func (d *Daemon) mount(group *int) (*procfs.Server, error) {
	if h := d.options.Handover; h != nil {
		server, err := h.Tree.Serve(tree.New(d.config), mountOptions(group))
		if errors.Is(err, unix.EACCES) {
			err = fmt.Errorf("user %s cannot reach %s: let it search every folder above that", d.options.User, d.options.Mount)
		}
		return server, err
	}
	server, err := procfs.Mount(d.options.Mount, tree.New(d.config), mountOptions(group))
	return server, suggestRun(err)
}

func mountOptions(group *int) procfs.Options { return procfs.Options{Name: "krpingd", Group: group} }

func suggestRun(err error) error {
	if errors.Is(err, procfs.ErrCannotMount) {
		return fmt.Errorf("%w. 'krpingd run' needs no mount, nor does a daemon with --no-mount", err)
	}
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w. Give --mount a folder of your own, or use 'krpingd run', which needs none", err)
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
	var unmounted <-chan struct{}
	if d.server != nil {
		unmounted = d.server.Done()
	}
	select {
	case <-unmounted:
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
	var ending sync.WaitGroup // each may wait for a peer
	if m := d.mesh.Load(); m != nil {
		ending.Go(m.Close)
	}
	d.config.Sessions.Close()
	if d.commands != nil { // This comes after the sessions, so that their commands get the verdicts.
		d.commands.Close()
	}
	ending.Wait()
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

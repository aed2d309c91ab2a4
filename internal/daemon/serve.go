// Package daemon runs the mounted tree, from its start to its clean end.
package daemon

import (
	"context"
	"fmt"
	"os"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tree"
	"github.com/krpingd/krpingd/procfs"
)

// Config is what a daemon serves, and where.
type Config struct {
	Mount string
	// Group, if set, is the ID of the group whose members may use the tree too.
	Group *int
	tree.Config
}

// A Daemon is a mounted tree and its sessions.
type Daemon struct {
	log      *kmsg.Log
	sessions *session.Table
	server   *procfs.Server
}

// Start returns once the tree is mounted. The caller must then call Serve or Close.
func Start(config Config) (*Daemon, error) {
	server, err := procfs.Mount(config.Mount, tree.New(config.Config), procfs.Options{Name: "krpingd", Group: config.Group})
	if err != nil {
		return nil, err
	}
	config.Log.Add(zerolog.InfoLevel, 0, fmt.Sprintf("krpingd: serving %s as process %d", server.Dir(), os.Getpid()))
	return &Daemon{log: config.Log, sessions: config.Sessions, server: server}, nil
}

// Serve closes the daemon once ctx ends or the tree is unmounted.
func (d *Daemon) Serve(ctx context.Context) error {
	why := "the tree was unmounted"
	select {
	case <-d.server.Done():
	case <-ctx.Done():
		why = context.Cause(ctx).Error()
	}
	err := d.Close()
	d.log.Add(zerolog.InfoLevel, 0, "krpingd: ended: "+why)
	return err
}

// Close ends every session with ESHUTDOWN, and unmounts the tree.
func (d *Daemon) Close() error {
	d.sessions.Close()
	return d.server.Close()
}

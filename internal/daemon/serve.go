// Package daemon runs the mounted tree, from its start to its clean end.
package daemon

import (
	"context"
	"fmt"
	"os"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tree"
	"github.com/krpingd/krpingd/procfs"
)

// Config is what a daemon serves, and where.
type Config struct {
	Mount   string
	Log     *kmsg.Log
	Devices *devices.Set
}

// Serve mounts the tree, calls ready, and serves until ctx ends or the tree is unmounted.
func Serve(ctx context.Context, config Config, ready func()) error {
	sessions := session.NewTable(config.Log)
	server, err := procfs.Mount(config.Mount, tree.New(config.Log, sessions, config.Devices), procfs.Options{Name: "krpingd"})
	if err != nil {
		return err
	}
	config.Log.Add(zerolog.InfoLevel, 0, fmt.Sprintf("krpingd: serving %s as process %d", server.Dir(), os.Getpid()))
	ready()

	why := "the tree was unmounted"
	select {
	case <-server.Done():
	case <-ctx.Done():
		why = context.Cause(ctx).Error()
	}
	err = server.Close()
	config.Log.Add(zerolog.InfoLevel, 0, "krpingd: ended: "+why)
	return err
}

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/daemon"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/sandbox"
	"github.com/krpingd/krpingd/internal/sandbox/modtools"
)

func newExec(shared *sharedFlags) *cobra.Command {
	var attach string
	command := &cobra.Command{
		Use:   "exec [flags] -- COMMAND [ARG...]",
		Short: "Run a script that expects the real /proc/krping",
		Long: "Runs COMMAND in a private mount namespace in which /proc/krping exists, and exits with its\n" +
			"status. There modprobe, insmod, rmmod, lsmod and dmesg act on the daemon and not on the kernel,\n" +
			"and the whole tree is at " + sandbox.TreeInside + ".",
		Example: `  krpingd exec -- ./old-krping-test.sh
  ssh host krpingd exec --attach /mnt/proc -- dmesg -c`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			tree := shared.privateTree
			if command.Flags().Changed("attach") {
				if command.Flags().Changed("device") {
					return errors.New("--device cannot change a daemon that is running: give it to that daemon, or use dev=")
				}
				if command.Flags().Changed("dat-conf") {
					return errors.New("--dat-conf cannot change a daemon that is running: give it to that daemon, or write to its dat/registry")
				}
				tree = func(string) (string, io.Closer, error) { return attachTo(attach, shared.debug) }
			}
			status, err := sandbox.Run(sandbox.Config{Command: args, Tree: tree})
			return exitError{status: status, cause: err}
		},
	}
	command.Flags().SetInterspersed(false)
	command.Flags().StringVar(&attach, "attach", "", "use the daemon that is mounted at `DIR`, not a private one")
	return command
}

// privateTree's log ends with the command, so failures also go to standard error, as the kernel's
// would go to the console.
func (f *sharedFlags) privateTree(dir string) (string, io.Closer, error) {
	stderr := kmsg.NewQueue(os.Stderr)
	log := f.newLog(func(level zerolog.Level, _ uint64, line string) (err error) {
		if level >= zerolog.ErrorLevel {
			_, err = fmt.Fprintln(stderr, line)
		}
		return err
	})
	log.UseQueue(stderr)
	var d *daemon.Daemon
	config, err := f.treeConfig(log)
	if err == nil {
		d, err = daemon.Start(context.Background(), config, daemon.Options{Mount: dir})
	}
	return dir, closerFunc(func() error { return errors.Join(d.Close(), log.Close(stderr)) }), err
}

func attachTo(dir string, debug bool) (string, io.Closer, error) {
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = modtools.CheckTree(dir)
	}
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir) // inside another exec it may be under /proc, which is about to change
	}
	if err == nil && debug {
		err = os.WriteFile(filepath.Join(dir, "debug"), []byte("1\n"), 0)
	}
	return dir, closerFunc(func() error { return nil }), err
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

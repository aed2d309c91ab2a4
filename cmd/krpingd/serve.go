package main

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/daemon"
	"github.com/krpingd/krpingd/internal/kmsg"
)

type serveFlags struct {
	*sharedFlags
	mount, logFile string
	logFormat      formatFlag
	detach         bool
}

func newServe(shared *sharedFlags) *cobra.Command {
	f := &serveFlags{sharedFlags: shared, logFormat: formatFlag(kmsg.Text)}
	command := &cobra.Command{
		Use:   "serve",
		Short: "Mount the tree and serve it (the default)",
		Long: "Mounts a tree with the krping module's control file, and serves it until SIGINT, SIGTERM or an\n" +
			"unmount. A write to krping runs a test, and fails if the test does.",
		Example: `  krpingd --mount /mnt/proc --detach
  echo "server,addr=127.0.0.1,port=9999" > /mnt/proc/krping &
  echo "client,addr=127.0.0.1,port=9999,count=100,validate" > /mnt/proc/krping
  tail /mnt/proc/kmsg`,
		Args: cobra.NoArgs,
		RunE: action(func(*cobra.Command, []string) error { return f.serve() }),
	}
	flags := command.Flags()
	flags.StringVar(&f.mount, "mount", "/mnt/proc", "mount the tree on `DIR`, which must be empty or absent")
	flags.BoolVar(&f.detach, "detach", false, "serve in the background, and return once the tree is mounted")
	flags.StringVar(&f.logFile, "log-file", "", "append the log to `FILE` instead of standard error")
	flags.Var(&f.logFormat, "log-format", "the format of that log")
	return command
}

func (f *serveFlags) serve() error {
	var out io.Writer = os.Stderr
	ready := func() {}
	if f.detach && daemon.IsDetached() {
		out, ready = io.Discard, daemon.ReportReady
	} else if f.detach {
		pid, err := daemon.Detach()
		if err == nil {
			fmt.Printf("krpingd: serving %s as process %d\n", f.mount, pid)
		}
		return err
	}

	set, err := f.devices()
	if err != nil {
		return err
	}
	if f.logFile != "" {
		file, err := os.OpenFile(f.logFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
		if err != nil {
			return fmt.Errorf("cannot open the log file: %w", err)
		}
		defer func() { _ = file.Close() }()
		out = file
	}
	log := kmsg.New(out, kmsg.Format(f.logFormat))
	log.Debug.Store(f.debug)

	ctx, stop := untilSignal()
	defer stop()
	return daemon.Serve(ctx, daemon.Config{Mount: f.mount, Log: log, Devices: set}, ready)
}

package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/daemon"
	"github.com/krpingd/krpingd/internal/daemon/mesh"
	"github.com/krpingd/krpingd/internal/daemon/metrics"
	"github.com/krpingd/krpingd/internal/daemon/tree"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/checks"
)

const defaultMount = "/mnt/proc"

type serveFlags struct {
	*sharedFlags
	daemon.Options
	logFile         string
	logFormat       formatFlag
	detach, noMount bool
}

func newServe(shared *sharedFlags) *cobra.Command {
	f := &serveFlags{sharedFlags: shared, logFormat: formatFlag(kmsg.Text)}
	command := &cobra.Command{
		Use:   "serve",
		Short: "Mount the tree and serve it (the default)",
		Long: "Mounts a folder of files, the tree, and serves it until a signal or an unmount. The file krping works like\n" +
			"/proc/krping of the krping kernel module: a write runs a test, and fails if the test fails.\n" +
			"'krpingd run --help' lists the options of a test. The packages put the manual in /usr/share/doc/krpingd,\n" +
			"and the settings of krpingd.service in /etc/krpingd.",
		Example: `  krpingd --mount /mnt/proc --detach
  echo "server,addr=127.0.0.1,port=9999" > /mnt/proc/krping &
  echo "client,addr=127.0.0.1,port=9999,count=100,validate" > /mnt/proc/krping
  tail /mnt/proc/kmsg`,
		Args:    cobra.NoArgs,
		PreRunE: func(command *cobra.Command, _ []string) error { return f.check(command.Flags()) },
		RunE:    action(func(*cobra.Command, []string) error { return f.serve() }),
	}
	flags := command.Flags()
	flags.StringVar(&f.Mount, "mount", defaultMount, "mount the tree on `DIR`, which must be empty or absent")
	flags.BoolVar(&f.noMount, "no-mount", false, "mount no tree, and so need no FUSE: for --mesh or --start in a container")
	f.Mesh.Interval = time.Second
	flags.StringVar(&f.Mesh.Source, "mesh", "", "probe the hosts of `SOURCE` all the time: a hosts file, or dns:NAME")
	flags.Uint16Var(&f.Mesh.Port, "mesh-port", mesh.DefaultPort, "the `PORT` of the mesh's servers")
	flags.Var((*secondsFlag)(&f.Mesh.Interval), "mesh-interval", "the pause between the probes of one peer")
	flags.Var((*secondsFlag)(&f.Mesh.BandwidthEvery), "mesh-bandwidth", "measure the bandwidth about this often, to each peer in turn (default never)")
	flags.Var((*checks.NetworksFlag)(&f.Mesh.Networks), "network", "the mesh uses only the addresses in `CIDR`; it may be repeated")
	checks.DeclareClasses(flags, &f.Mesh.Classes)
	flags.StringVar(&f.Group, "group", "", "let the members of `GROUP` run tests too")
	flags.StringVar(&f.User, "user", "", "become `USER` once the tree is mounted, and let that user's group in")
	flags.StringVar(&f.Start, "start", "", "start a session for each command in `FILE`")
	flags.StringVar(&f.MetricsAddr, "metrics-addr", "", "serve Prometheus metrics over HTTP at `HOST:PORT`")
	flags.BoolVar(&f.detach, "detach", false, "serve in the background, and return once the daemon is ready")
	flags.StringVar(&f.logFile, "log-file", "", "append the log to `FILE` instead of standard error")
	flags.Var(&f.logFormat, "log-format", "the format of that log")
	return command
}

func (f *serveFlags) check(flags *pflag.FlagSet) error {
	for _, name := range []string{"mesh", "mesh-port", "mesh-interval", "mesh-bandwidth", "network", "tos", "sl"} {
		if flags.Changed(name) && f.Mesh.Source == "" {
			return fmt.Errorf("--%s needs the SOURCE of --mesh", name)
		}
	}
	switch {
	case f.Mesh.Port == 0:
		return errors.New("--mesh-port cannot be 0, since the peers must know it")
	case f.noMount && flags.Changed("mount"):
		return errors.New("--no-mount does not go with --mount")
	case f.noMount && f.Mesh.Source+f.Start == "":
		return errors.New("with --no-mount the daemon needs --mesh or --start, or it has nothing to do")
	case f.noMount:
		f.Mount = ""
	case f.Mount == "":
		return errors.New("--mount is empty")
	}
	return f.checkLogFile()
}

// checkLogFile keeps the log out of the files that the daemon reads.
func (f *serveFlags) checkLogFile() error {
	log, _ := os.Stat(f.logFile) // a file that is missing cannot be an input, and openLogFile reports a bad path
	for flag, input := range f.inputs() {
		if osutil.IsPlainFileAt(input, log) {
			return fmt.Errorf("--log-file would write to %s, which is the file of --%s: give the log another file", f.logFile, flag)
		}
	}
	return nil
}

// inputs returns the files that the daemon reads, by the names of their flags.
func (f *serveFlags) inputs() map[string]string {
	return map[string]string{"start": f.Start, "mesh": strings.TrimPrefix(f.Mesh.Source, "@"), "dat-conf": f.datConf}
}

func (f *serveFlags) serve() error {
	if f.detach && !daemon.IsDetached() {
		pid, err := daemon.Detach()
		if err == nil {
			fmt.Printf("krpingd: serving %s as process %d\n", cmp.Or(f.Mount, "with no mount"), pid)
		}
		return err
	}
	var err error
	if f.Handover, err = daemon.TakeOver(); err != nil {
		return err
	} else if f.Handover != nil {
		f.conf = f.Handover.Conf
	}
	logFile, err := f.openLogFile()
	if err != nil {
		return err
	}
	if f.User != "" && f.Handover == nil {
		config, err := f.treeConfig(f.newLog(nil)) // the next program logs the same again
		if err != nil {
			return err
		}
		return daemon.HandOver(config, f.Options, f.conf, logFile)
	}
	log, closeLog := f.logTo(logFile)
	defer closeLog()

	// Files are read before signals are caught, since nothing else ends the wait for a FIFO.
	config, err := f.treeConfig(log)
	if err == nil {
		f.StartLines, err = f.startLines()
	}
	if err != nil {
		return f.cannotStart(err)
	}
	config.OwnFiles = f.inputs()
	config.OwnFiles["log-file"] = f.logFile
	ctx, stop := untilSignal()
	defer stop()
	d, err := daemon.Start(ctx, config, f.Options)
	if err != nil {
		return f.cannotStart(err)
	}
	if f.detach {
		daemon.ReportReady()
	}
	return d.Serve(ctx)
}

func (f *serveFlags) cannotStart(err error) error {
	if f.Handover != nil {
		return f.LeftMounted(err)
	}
	return err
}

// openLogFile returns a file that stays open until the process ends, or nil if there is no --log-file.
func (f *serveFlags) openLogFile() (*os.File, error) {
	if f.logFile == "" {
		return nil, nil
	}
	if f.Handover != nil {
		return f.Handover.Log.File(f.logFile), nil
	}
	_, missing := os.Lstat(f.logFile)
	file, err := kmsg.OpenFile(f.logFile)
	if err != nil {
		return nil, fmt.Errorf("cannot open the log file: %w", err)
	}
	if f.User != "" && missing != nil {
		daemon.GiveTo(f.User, file)
	}
	return file, nil
}

func (f *serveFlags) logTo(file *os.File) (log *kmsg.Log, closeLog func()) {
	if file == nil && f.detach {
		return f.newLog(nil), func() {}
	}
	path := ""
	if file != nil {
		path, _ = filepath.Abs(f.logFile) // without one, it is not followed
	}
	out := kmsg.NewFile(cmp.Or(file, os.Stderr), path)
	queue := kmsg.NewQueue(out)
	log = f.newLog(kmsg.Stream(queue, kmsg.Format(f.logFormat)))
	log.UseQueue(queue)
	out.Warn = func(err error) {
		log.Ring.Add(zerolog.WarnLevel, escape.Line("krpingd: the log file was rotated, and lines still go to the old one: "+err.Error()))
	}
	return log, func() { _ = log.Close(queue) }
}

func (f *serveFlags) startLines() ([]string, error) {
	if f.Handover != nil {
		return f.Handover.StartLines, nil
	}
	return daemon.ReadStartFile(f.Start)
}

func (f *sharedFlags) treeConfig(log *kmsg.Log) (tree.Config, error) {
	adapters, err := f.adapters(log)
	if err != nil {
		return tree.Config{}, err
	}
	config := tree.Config{
		Log: log, Adapters: adapters, Sessions: session.NewTable(log, f.limits.ofSessions()), Guard: f.limits.newGuard(),
		Metrics: metrics.New(metrics.Config{Version: version, Devices: adapters.Set.Software, MaxNames: int(f.limits.metricNames)}),
	}
	config.Sessions.Observer = config.Metrics
	return config, nil
}

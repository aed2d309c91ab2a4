// Krpingd tests RDMA links through the files of Linux's krping module, from user space.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/sandbox"
	"github.com/krpingd/krpingd/internal/sandbox/modtools"
	"github.com/krpingd/krpingd/internal/tool"
)

const (
	statusFailed = 1
	statusUsage  = 2
)

// An exitError ends the program with a status of its own. One with no cause prints nothing.
type exitError struct {
	status int
	cause  error
	// command is set if its command line was wrong.
	command *cobra.Command
}

func (e exitError) Error() string { return fmt.Sprintf("exit status %d: %v", e.status, e.cause) }

func main() {
	if name := filepath.Base(os.Args[0]); slices.Contains(sandbox.StandIns(), name) {
		os.Exit(modtools.Run(name, os.Args[1:], sandbox.TreeInside, os.Stdout, os.Stderr))
	}
	root := newRoot()
	if program, ok := tool.Linked(filepath.Base(os.Args[0])); ok {
		root.SetArgs(program.LinkArgs(filepath.Base(os.Args[0]), os.Args[1:]))
	}
	os.Exit(execute(root))
}

func execute(root *cobra.Command) int {
	command, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	exit, ok := errors.AsType[exitError](err)
	if !ok { // so cobra refused the command line
		exit = exitError{status: statusUsage, cause: err, command: command}
	}
	if exit.command != nil {
		fmt.Fprintf(os.Stderr, "krpingd: %v\nTry '%s --help'.\n", exit.cause, exit.command.CommandPath())
	} else if exit.cause != nil {
		fmt.Fprintln(os.Stderr, "krpingd:", escape.Line(exit.cause.Error()))
	}
	return exit.status
}

// action marks the errors of a command's own work, to tell them from those of its command line.
func action(work func(command *cobra.Command, args []string) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		err := work(command, args)
		if _, marked := errors.AsType[exitError](err); err != nil && !marked {
			return exitError{status: statusFailed, cause: err}
		}
		return err
	}
}

func newRoot() *cobra.Command {
	var shared sharedFlags
	root := newServe(&shared)
	root.Use, root.Short = "krpingd", "Test RDMA links through the files of the krping module, from user space"
	root.SilenceErrors, root.SilenceUsage, root.Args = true, true, nil
	root.Version = describeBuild()
	root.SetVersionTemplate("krpingd {{.Version}}\n")
	root.Flags().Bool("version", false, "show the version, and the providers that are built in") // or cobra would add a -v
	shared.declare(root.PersistentFlags())
	_ = root.RegisterFlagCompletionFunc("device", shared.completeDevices) // the flag is there
	root.AddCommand(newServe(&shared), newExec(&shared), newFabricAgent(&shared))
	root.AddCommand(showingOnly(newDoctor(&shared), "device"), showingOnly(newFabric(&shared), "device"))
	root.AddCommand(showingOnly(newDevices(&shared), "dat-conf"), showingOnly(newStatus()))
	for _, program := range tool.Programs() {
		if !program.IsCheck {
			root.AddCommand(newProgram(&shared, program))
		}
	}
	root.InitDefaultHelpCmd()
	if help, _, err := root.Find([]string{"help"}); err == nil {
		help.Args = func(_ *cobra.Command, words []string) error { // or cobra would complain, and exit with 0
			if _, rest, err := root.Find(words); err != nil || len(rest) > 0 {
				return fmt.Errorf("there is no command %q", strings.Join(words, " "))
			}
			return nil
		}
	}
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		// Cobra checks the arguments only of a command that can run.
		completion.RunE = func(command *cobra.Command, _ []string) error { return command.Help() }
	}
	return root
}

// showingOnly keeps the daemon's flags out of a command's help, except for those that are named. The command still accepts them all.
func showingOnly(command *cobra.Command, names ...string) *cobra.Command {
	command.SetHelpFunc(func(command *cobra.Command, args []string) {
		command.InheritedFlags().VisitAll(func(flag *pflag.Flag) { flag.Hidden = !slices.Contains(names, flag.Name) })
		command.Root().HelpFunc()(command, args)
	})
	return command
}

// stuckAfterSignal is longer than any orderly end takes.
const stuckAfterSignal = 3 * time.Second

// untilSignal returns a context that ends when the process is asked to.
func untilSignal() (context.Context, context.CancelFunc) {
	// A log reader that has gone away must not kill the daemon and leave a stale mount.
	// A command that streams its output stops by osutil.WatchReader instead.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	signals := []os.Signal{unix.SIGINT, unix.SIGTERM}
	if !signal.Ignored(unix.SIGHUP) { // as it is under nohup
		signals = append(signals, unix.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	// If the orderly end is stuck, say on a full pipe, a later signal kills. One that comes at
	// once does not, since timeout sends two.
	context.AfterFunc(ctx, func() { time.AfterFunc(stuckAfterSignal, stop) })
	return ctx, stop
}

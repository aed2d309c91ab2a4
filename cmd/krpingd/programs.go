package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/cli"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// newProgram returns the command that runs a program with no mount.
func newProgram(shared *sharedFlags, p tool.Program) *cobra.Command {
	out := new(cli.Console)
	command := &cobra.Command{
		Short: p.Summary,
		Long: fmt.Sprintf("Runs one end of a test. It exits with 0 if the test passed, %d if it failed, %d for a bad command\n"+
			"and %d if it was stopped early.\n\n%s", p.Statuses.Failed, p.Statuses.BadCommand, p.Statuses.Stopped, p.Usage()),
		RunE: func(_ *cobra.Command, args []string) error { return shared.runProgram(out, p, args) },
	}
	command.Flags().BoolVar(&out.JSON, "json", false, "print the result as one line of JSON")
	if p.TakesOptionString {
		takeOptionString(command, p, out)
	} else {
		takeOwnFlags(command, p)
	}
	return command
}

func takeOptionString(command *cobra.Command, p tool.Program, out *cli.Console) {
	command.PreRunE = func(command *cobra.Command, _ []string) (err error) {
		command.Flags().Visit(func(flag *pflag.Flag) {
			if flag.Name == "attach" && out.Attach == "" {
				err = errors.New("--attach is empty")
			} else if out.Attach != "" && strings.HasPrefix(flag.Name, "max-") {
				err = fmt.Errorf("--%s does not go with --attach: the daemon has its own", flag.Name)
			}
		})
		return err
	}
	command.Use, command.Args, command.ValidArgsFunction = p.Command+" [flags] OPTIONS", cobra.MinimumNArgs(1), completeOptions
	command.Example = `  krpingd run server,addr=0.0.0.0,port=9999
  krpingd run client,addr=192.0.2.1,port=9999,count=1000,size=4k,validate
  krpingd run --sweep client,addr=192.0.2.1,port=9999,rlat`
	command.Flags().StringVar(&out.Attach, "attach", "", "run the session in the daemon that is mounted on `DIR`")
	command.Flags().BoolVar(&out.Sweep, "sweep", false, "run a client at each power of two up to size= (8M), against a persist server, and print a table")
}

// takeOwnFlags leaves the arguments to the program, whose grammar is not cobra's.
func takeOwnFlags(command *cobra.Command, p tool.Program) {
	command.Use, command.DisableFlagParsing = p.Command+" [ARG...]", true
	command.Long += cmdline.Help(new(harness.Options).Flags())
	command.Flags().Bool("help", false, "show this help") // or cobra would claim dtest's -h
	run := command.RunE
	command.RunE = func(command *cobra.Command, args []string) error {
		if slices.Contains(args, "--help") || len(args) == 1 && slices.Contains(p.HelpFlags, args[0]) {
			return command.Help()
		}
		if len(args) == 1 && p.Pages[args[0]] != "" {
			_, err := io.WriteString(command.OutOrStdout(), p.Pages[args[0]])
			return err
		}
		args, err := cmdline.TakeLongFlags(longFlags(command.Flags()), args)
		if err != nil {
			return exitError{status: p.Statuses.BadCommand, cause: err, command: command}
		}
		return run(command, args)
	}
}

func longFlags(set *pflag.FlagSet) (flags []cmdline.Flag) {
	set.VisitAll(func(flag *pflag.Flag) {
		value, _ := pflag.UnquoteUsage(flag)
		flags = append(flags, cmdline.Flag{Name: "--" + flag.Name, Value: value, Set: func(text string) error {
			return flag.Value.Set(cmp.Or(flag.NoOptDefVal, text))
		}})
	})
	return flags
}

// runAttached makes options of the flags that can be, since the daemon has its own.
func (f *sharedFlags) runAttached(out *cli.Console, p tool.Program, args []string) error {
	if f.debug {
		args = append([]string{"debug"}, args...)
	}
	if f.device != "" {
		args = append([]string{"dev=" + f.device}, args...)
	}
	ctx, stop := untilSignal()
	defer stop()
	status, err := out.RunAttached(ctx, p, args)
	return exitError{status: status, cause: err}
}

func (f *sharedFlags) runProgram(out *cli.Console, p tool.Program, args []string) (err error) {
	if out.Attach != "" {
		return f.runAttached(out, p, args)
	}
	log := f.newLog(out.Log)
	host := tool.Host{Sessions: session.NewTable(log, f.limits.ofSessions()), Guard: f.limits.newGuard()}
	if !p.UsesAdapters {
		host.Devices, err = f.devices()
	} else if host.Adapters, err = f.adapters(log); err == nil {
		host.Devices = host.Adapters.Set
	}
	if err != nil {
		return exitError{status: p.Statuses.Failed, cause: err}
	}
	if _, isLink := tool.Linked(filepath.Base(os.Args[0])); isLink && p.LinksNeedNIC {
		host.Devices = host.Devices.NICsOnly()
	}
	ctx, stop := untilSignal()
	defer stop()
	if p.ExactOutput { // one signal ends the program that it stands in for, even on a full pipe
		context.AfterFunc(ctx, func() { time.AfterFunc(stuckAfterSignal, func() { os.Exit(p.Statuses.Stopped) }) })
	}
	status, err := out.Run(ctx, host, p, args)
	return exitError{status: status, cause: err}
}

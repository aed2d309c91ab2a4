package main

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/cli"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
	"github.com/krpingd/krpingd/internal/tool/dapl"
)

// toolNamed returns the command that a link with this name stands for, or "".
func toolNamed(link string) string {
	return map[string]string{"kdapltest": "kdapltest", "dapltest": "kdapltest", "dtest": "dtest"}[link]
}

// newDAPL leaves the arguments to the tool, whose grammar is not cobra's.
func newDAPL(shared *sharedFlags, program tool.Program) *cobra.Command {
	out := &cli.Console{NoSummary: true}
	command := &cobra.Command{
		Use:   program.Name + " [ARG...]",
		Short: program.Summary,
		Long: "Runs one end of a test. It exits with 0 if the test passed, 1 if it failed, 2 for a bad command\n" +
			"and 130 if it was stopped early.\n\n" + program.Usage() + cmdline.Help(new(dapl.Options).Flags()),
		DisableFlagParsing: true,
		RunE: func(command *cobra.Command, args []string) error {
			if slices.Contains(args, "--help") || slices.Equal(args, []string{"-U"}) || slices.Equal(args, []string{"-h"}) {
				return command.Help()
			}
			args, err := cmdline.TakeLongFlags(longFlags(command.Flags()), args)
			if err != nil {
				return err
			}
			return action(func(*cobra.Command, []string) error { return runDAPL(shared, out, program, args) })(command, args)
		},
	}
	command.Flags().BoolVar(&out.JSON, "json", false, "print the result as one line of JSON")
	command.Flags().Bool("help", false, "show this help") // or cobra would claim dtest's -h
	return command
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

func runDAPL(shared *sharedFlags, out *cli.Console, program tool.Program, args []string) error {
	log := shared.newLog(out.Log)
	adapters, err := shared.adapters(log)
	if err != nil {
		return err
	}
	return shared.runAlone(log, out, 1, func(host tool.Host, _ int) *session.Session {
		s, _ := tool.DAPL{Host: host, Program: program, Adapters: adapters}.StartWith(args, strings.Join(args, " "), session.Self())
		return s
	})
}

package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/cli"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
	"github.com/krpingd/krpingd/krping"
)

func newRun(shared *sharedFlags) *cobra.Command {
	var out cli.Console
	command := &cobra.Command{
		Use:   "run [flags] OPTIONS",
		Short: "Run one krping session, with no mount",
		Long: "Runs one end of a test from the option string that the krping file takes. It exits with 0 if the\n" +
			"test passed, 1 if it failed, 2 for a bad command and 130 if it was stopped early.\n\n" + optionsHelp(),
		Example: `  krpingd run server,addr=0.0.0.0,port=9999
  krpingd run client,addr=192.0.2.1,port=9999,count=1000,size=4k,validate
  krpingd run --sweep client,addr=192.0.2.1,port=9999,rlat`,
		Args: cobra.MinimumNArgs(1), ValidArgsFunction: completeOptions,
		RunE: action(func(_ *cobra.Command, args []string) error { return run(shared, &out, strings.Join(args, ",")) }),
	}
	command.Flags().BoolVar(&out.JSON, "json", false, "print the result as one line of JSON")
	command.Flags().BoolVar(&out.Sweep, "sweep", false, "run a client at each power of two up to size= (8M), against a persist server, and print a table")
	return command
}

func run(shared *sharedFlags, out *cli.Console, options string) error {
	set, err := shared.devices()
	if err != nil {
		return err
	}
	steps := []string{options}
	if out.Sweep {
		if steps, err = sweepSteps(options); err != nil {
			return err
		}
	}
	return shared.runAlone(shared.newLog(out.Log), out, len(steps), func(host tool.Host, step int) *session.Session {
		s, _ := tool.Krping{Host: host, Devices: set}.Start(steps[step], session.Self())
		return s
	})
}

// runAlone shows sessions in turn, up to the first that does not pass, whose verdict is the exit status.
func (f *sharedFlags) runAlone(log *kmsg.Log, out *cli.Console, steps int, start func(host tool.Host, step int) *session.Session) error {
	ctx, stop := untilSignal()
	defer stop()

	sessions := session.NewTable(log, f.limits.ofSessions())
	sessions.Observer = out
	for step := range steps {
		s := start(tool.Host{Sessions: sessions, Guard: f.limits.newGuard(), Foreground: true}, step)
		detach := context.AfterFunc(ctx, func() { s.Stop(context.Cause(ctx)) })
		out.ShowProgress(s)
		detach()

		switch code := errno.Of(s.Err()); {
		case s.Result().State == session.Stopped, s.Err() == nil && ctx.Err() != nil && step < steps-1:
			return exitError{status: statusStopped}
		case code == unix.EINVAL || code == unix.E2BIG:
			return exitError{status: statusUsage}
		case s.Err() != nil:
			return exitError{status: statusFailed}
		case out.Err() != nil:
			return fmt.Errorf("cannot print the result: %w", out.Err())
		}
	}
	return nil
}

func optionsHelp() string {
	const indent, width = "        ", 100
	var text strings.Builder
	text.WriteString("Options, with commas between them:")
	for _, option := range krping.Options() {
		text.WriteString("\n  " + option.Usage)
		column := width
		for word := range strings.FieldsSeq(option.Help) {
			if column+1+len(word) > width {
				text.WriteString("\n" + indent[1:])
				column = len(indent) - 1
			}
			text.WriteString(" " + word)
			column += 1 + len(word)
		}
	}
	return text.String()
}

func newDevices(shared *sharedFlags) *cobra.Command {
	return &cobra.Command{
		Use:   "devices",
		Short: "List the devices and the DAT adapters that tests can use",
		Args:  cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) error {
			adapters, err := shared.adapters(shared.newLog(new(cli.Console).Log))
			if err == nil {
				_, err = command.OutOrStdout().Write(append(adapters.Set.Listing(), adapters.Listing()...))
			}
			return err
		}),
	}
}

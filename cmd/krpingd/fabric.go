package main

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/fabric"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/tool/checks"
)

func newFabric(shared *sharedFlags) *cobra.Command {
	var f checks.Fabric
	command := &cobra.Command{
		Use:   "fabric [flags]",
		Short: "Test every pair of a cluster, and name the hosts, links or switches at fault",
		Long: `Tests loss, data, latency and bandwidth between every two ports of a cluster, in both directions.
It names the host, the link or the switch that is at fault. With --load or --duration, all hosts then send at once.
It starts krpingd on each host by Slurm or ssh, and sends a temporary copy to any host that lacks this build.

` + verdictStatuses,
		Example: `  krpingd fabric --hosts 'node[01-64]' --html fabric.html
  salloc -N 64 --exclusive krpingd fabric --quick --tos 106 --min-gbps 90%
  krpingd fabric --hosts @hosts.txt --network 192.0.2.0/24 --baseline last.json --json new.json
  krpingd fabric --hosts @hosts.txt --duration 8h --json burn-in.json --html burn-in.html
  krpingd fabric --retest burn-in.json --json repaired.json`,
		Args: func(command *cobra.Command, _ []string) error { return f.Accept(command.Flags(), os.Args[1:]) },
		RunE: action(func(*cobra.Command, []string) error {
			ctx, stop := untilSignal()
			defer stop()
			return runFabric(ctx, &f, shared.device)
		}),
	}
	f.Declare(command.Flags())
	launchers := cobra.FixedCompletions([]string{"slurm", "ssh"}, cobra.ShellCompDirectiveNoFileComp)
	_ = command.RegisterFlagCompletionFunc("launcher", launchers) // The flag is there.
	patterns := cobra.FixedCompletions([]string{"bisection", "incast", "alltoall"}, cobra.ShellCompDirectiveNoFileComp)
	_ = command.RegisterFlagCompletionFunc("load", patterns)
	return command
}

func runFabric(ctx context.Context, f *checks.Fabric, device string) error {
	outputs, err := f.Open()
	if err != nil {
		return exitError{status: statusUsage, cause: err}
	}
	defer outputs.Close()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	meter := &fabric.Meter{To: osutil.WatchReader(os.Stderr, stop), Columns: report.ColumnsOf(os.Stderr)}
	if f.IsQuiet {
		meter.To = io.Discard
	}
	result, err := f.Test(ctx, device, meter.Show)
	meter.Clear()
	switch {
	case errors.Is(err, checks.ErrDeadline):
		return exitError{status: statusIncomplete, cause: err}
	case err != nil && ctx.Err() != nil:
		return exitError{status: statusIncomplete, cause: errors.New("stopped before the test was over")}
	case err != nil:
		return exitError{status: statusUsage, cause: err}
	}
	if err := errors.Join(outputs.Write(result, f.Baseline()), outputs.WriteSummary(result, f.IsQuiet)); err != nil {
		return err
	}
	return verdictError(result.Findings, f.IsStrict)
}

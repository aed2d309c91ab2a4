package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/mattn/go-shellwords"
	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/hostlist"
)

type fabricFlags struct {
	hosts, launcher, rsh, baseline string
	port                           uint16
	reports                        report.Paths
	// options and shell are what check makes of them.
	options fabric.Options
	shell   []string
}

func newFabric(shared *sharedFlags) *cobra.Command {
	var f fabricFlags
	command := &cobra.Command{
		Use:   "fabric [flags]",
		Short: "Test every pair of a cluster, and name the hosts at fault",
		Long: `It starts itself on each host, by Slurm or ssh, and tests data, latency and bandwidth between every two ports, both ways.
What fails or is slow is tested again alone, traced to a host, a port or a link, and examined as by "krpingd doctor".
It exits with 1 if it finds an error, with 2 for a bad command, and otherwise with 0.`,
		Example: `  krpingd fabric --hosts 'node[01-64]' --html fabric.html
  salloc -N 64 krpingd fabric --quick --min-gbps 350
  krpingd fabric --hosts @hosts.txt --network 192.0.2.0/24 --baseline last.json --json new.json`,
		Args: func(command *cobra.Command, args []string) error {
			if len(args) > 0 {
				return fmt.Errorf("fabric takes no argument such as %q: give the hosts with --hosts", args[0])
			}
			return f.check(command)
		},
		RunE: action(func(*cobra.Command, []string) error {
			ctx, stop := untilSignal()
			defer stop()
			return f.run(ctx, shared.device)
		}),
	}
	flags := command.Flags()
	flags.StringVar(&f.hosts, "hosts", "", "the `LIST` of hosts, as in node[01-64],gpu7, or @FILE (default those of the Slurm allocation)")
	flags.StringVar(&f.launcher, "launcher", "", "what starts the agents, `slurm|ssh` (default slurm in an allocation, and else ssh)")
	flags.StringVar(&f.rsh, "rsh", "", "use `COMMAND` in the place of ssh; it is run as COMMAND HOST WORDS...")
	flags.Var((*networksFlag)(&f.options.Networks), "network", "test only the addresses in `CIDR`; give it once for each rail")
	flags.BoolVar(&f.options.IsQuick, "quick", false, "test each endpoint with a few partners, and suspects with more")
	flags.IntVar(&f.options.Parallel, "parallel", 0, "test at most `N` pairs at once (default all that share no endpoint)")
	flags.Uint16Var(&f.port, "port", 0, "the servers listen on `PORT`, and the doctor on the next too (default any that is free)")
	flags.Float64Var(&f.options.Bounds.MinGbps, "min-gbps", 0, "each way must reach `X` Gb/s")
	flags.Float64Var(&f.options.Bounds.MaxLatencyUS, "max-latency-us", 0, "each median round trip must be within `X` microseconds")
	flags.StringVar(&f.baseline, "baseline", "", "find what has got worse since `FILE`, an earlier --json")
	flags.StringVar(&f.reports.JSON, "json", "", "write the report as JSON to `FILE` (- is standard output)")
	flags.StringVar(&f.reports.HTML, "html", "", "write the report as one web page to `FILE`")
	flags.StringVar(&f.reports.JUnit, "junit", "", "write the report as JUnit XML to `FILE`")
	_ = command.RegisterFlagCompletionFunc("launcher", cobra.FixedCompletions([]string{"slurm", "ssh"}, cobra.ShellCompDirectiveNoFileComp)) // the flag is there
	return command
}

func (f *fabricFlags) check(command *cobra.Command) error {
	for _, name := range []string{"hosts", "launcher", "rsh", "baseline", "json", "html", "junit"} {
		if flag := command.Flags().Lookup(name); flag.Changed && flag.Value.String() == "" {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	for name, bound := range map[string]float64{"min-gbps": f.options.Bounds.MinGbps, "max-latency-us": f.options.Bounds.MaxLatencyUS, "parallel": float64(f.options.Parallel)} {
		if command.Flags().Changed(name) && (!(bound > 0) || math.IsInf(bound, 0)) {
			return fmt.Errorf("--%s must be a number above 0", name)
		}
	}
	if f.port == math.MaxUint16 {
		return errors.New("the doctor takes the next port, so --port must be below 65535")
	}
	return f.checkLauncher()
}

func (f *fabricFlags) checkLauncher() (err error) {
	allocation := cmp.Or(os.Getenv("SLURM_JOB_NODELIST"), os.Getenv("SLURM_NODELIST"))
	if f.launcher == "" && (f.rsh != "" || allocation == "") {
		f.launcher = "ssh"
	}
	f.launcher = cmp.Or(f.launcher, "slurm")
	if f.launcher == "ssh" {
		f.shell = launch.SSH()
	}
	switch {
	case f.launcher != "slurm" && f.launcher != "ssh":
		return fmt.Errorf("--launcher is slurm or ssh, and not %q; --rsh takes any other", f.launcher)
	case f.launcher == "slurm" && f.rsh != "":
		return errors.New("--rsh is in the place of ssh, so it does not go with --launcher slurm")
	case f.hosts+allocation == "":
		return errors.New("give the hosts with --hosts, or run this in a Slurm allocation")
	case f.rsh != "":
		parser := shellwords.NewParser()
		f.shell, err = parser.Parse(f.rsh)
		if err != nil || len(f.shell) == 0 || parser.Position >= 0 {
			return fmt.Errorf("--rsh %q is not one command and its words: put anything more into a script", f.rsh)
		}
	}
	if f.options.Hosts, err = hostlist.Parse(cmp.Or(f.hosts, allocation)); err != nil {
		return fmt.Errorf("the hosts: %w", err)
	}
	if len(f.options.Hosts) < 2 {
		return errors.New(`a fabric needs two hosts or more; "krpingd doctor" checks one`)
	}
	return nil
}

func (f *fabricFlags) inputs() report.Inputs {
	inputs := report.Inputs{Baseline: f.baseline}
	if path, isFile := strings.CutPrefix(f.hosts, "@"); isFile {
		inputs.Hosts = path
	}
	if f.shell != nil {
		program, _ := exec.LookPath(f.shell[0]) // The launcher reports a program that is missing.
		inputs.RemoteShell = append([]string{program}, f.shell[1:]...)
	}
	return inputs
}

func (f *fabricFlags) run(ctx context.Context, device string) (err error) {
	if f.baseline != "" {
		if f.options.Baseline, err = report.ReadBaseline(f.baseline); err != nil {
			return exitError{status: statusUsage, cause: fmt.Errorf("the baseline: %w", err)}
		}
	}
	outputs, err := report.Open(f.reports, f.inputs())
	if err != nil {
		return exitError{status: statusUsage, cause: err}
	}
	defer outputs.Close()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	result, err := f.test(ctx, device, osutil.WatchReader(os.Stderr, stop))
	switch {
	case err != nil && ctx.Err() != nil:
		return errors.New("stopped before the test was over")
	case err != nil:
		return exitError{status: statusUsage, cause: err}
	}
	err = outputs.Write(result, f.options.Baseline)
	if err == nil && result.Verdict == doctor.Failed {
		return exitError{status: statusFailed}
	}
	return err
}

func (f *fabricFlags) test(ctx context.Context, device string, progress io.Writer) (*report.Report, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	meter := &fabric.Meter{To: progress, Columns: report.ColumnsOf(os.Stderr)}
	defer meter.Clear()
	f.options.Started, f.options.Progress = time.Now(), meter.Show
	f.options.Device = device
	return fabric.Launch(ctx, fabric.Launcher{Program: program, Shell: f.shell, Port: f.port}, f.options)
}

func newFabricAgent(shared *sharedFlags) *cobra.Command {
	return &cobra.Command{
		Use:    launch.AgentCommand + " NAME",
		Short:  "What fabric runs on each host",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: action(func(_ *cobra.Command, args []string) error {
			ctx, stop := untilSignal()
			defer stop()
			if conn := throughDaemon(attach.Request{Op: attach.OpAgent, Device: shared.device, Host: args[0]}); conn != nil {
				return attach.Pipe(ctx, conn, os.Stdin, os.Stdout)
			}
			return agent.Run(ctx, agent.Host{Name: args[0], Devices: devices.NewSet(shared.device, 0)}, os.Stdin, os.Stdout)
		}),
	}
}

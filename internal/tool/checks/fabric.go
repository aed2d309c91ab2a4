package checks

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/fabric"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/topology"
)

// A Fabric is a command line of fabric.
type Fabric struct {
	IsStrict bool

	hosts, launcher, rsh, baseline string
	port                           uint16
	topologies                     []string
	reports                        report.Paths
	// Accept makes options and shell of the flags.
	options fabric.Options
	shell   []string
}

// Declare adds the flags of fabric to a set.
func (f *Fabric) Declare(flags *pflag.FlagSet) {
	flags.StringVar(&f.hosts, "hosts", "", "the `LIST` of hosts, as in node[01-64],gpu7, or @FILE (default those of the Slurm allocation)")
	flags.StringVar(&f.launcher, "launcher", "", "what starts the agents, `slurm|ssh` (default slurm in an allocation, and else ssh)")
	flags.StringVar(&f.rsh, "rsh", "", rshUsage)
	flags.Var((*NetworksFlag)(&f.options.Networks), "network", "test only the addresses in `CIDR`; give it once for each rail")
	DeclareClasses(flags, &f.options.Classes)
	flags.BoolVar(&f.IsStrict, "strict", false, strictUsage)
	flags.BoolVar(&f.options.IsQuick, "quick", false, "test each endpoint with a few partners, and suspects with more")
	flags.IntVar(&f.options.Parallel, "parallel", 0, "test at most `N` pairs at once (default all that share no endpoint)")
	flags.Uint16Var(&f.port, "port", 0, "the servers listen on `PORT`, and the doctor on the next too (default any that is free)")
	flags.Var((*minGbpsFlag)(&f.options.Bounds), "min-gbps", "each direction must reach `X` Gb/s or, as in 90%, that share of its ports' rate")
	flags.Float64Var(&f.options.Bounds.MaxLatencyUS, "max-latency-us", 0, "each median round trip must be within `X` microseconds")
	flags.StringArrayVar(&f.topologies, "topology", nil, "read switches from `FILE`: Slurm's topology, or the output of ibnetdiscover or dump_fts")
	flags.StringVar(&f.baseline, "baseline", "", "find what has got worse since `FILE`, an earlier --json")
	flags.StringVar(&f.reports.JSON, "json", "", "write the report as JSON to `FILE` (- is standard output)")
	flags.StringVar(&f.reports.HTML, "html", "", "write the report as one web page to `FILE`")
	flags.StringVar(&f.reports.JUnit, "junit", "", "write the report as JUnit XML to `FILE`")
}

// Accept takes the arguments that follow the flags, checks the whole command line, and reads the hosts.
func (f *Fabric) Accept(flags *pflag.FlagSet, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("fabric takes no argument such as %q: give the hosts with --hosts", args[0])
	}
	for _, name := range []string{"hosts", "launcher", "rsh", "baseline", "json", "html", "junit"} {
		if flag := flags.Lookup(name); flag.Changed && flag.Value.String() == "" {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	for name, bound := range map[string]float64{
		"max-latency-us": f.options.Bounds.MaxLatencyUS, "parallel": float64(f.options.Parallel),
	} {
		if flags.Changed(name) && (!(bound > 0) || math.IsInf(bound, 0)) {
			return fmt.Errorf("--%s must be a number above 0", name)
		}
	}
	if f.port == math.MaxUint16 {
		return errors.New("the doctor takes the next port, so --port must be below 65535")
	}
	return f.checkLauncher()
}

func (f *Fabric) checkLauncher() (err error) {
	allocation := cmp.Or(os.Getenv("SLURM_JOB_NODELIST"), os.Getenv("SLURM_NODELIST"))
	script := os.Getenv("SLURM_SCRIPT_CONTEXT")
	if f.launcher == "" && (f.rsh != "" || allocation == "" || script != "") {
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
	case f.launcher == "slurm" && script != "":
		return fmt.Errorf("srun cannot start a step from a Slurm Prolog or Epilog (SLURM_SCRIPT_CONTEXT is %q): use --launcher ssh", script)
	case f.hosts+allocation == "":
		return errors.New("give the hosts with --hosts, or run this in a Slurm allocation")
	case f.rsh != "":
		if f.shell, err = parseRemoteShell(f.rsh); err != nil {
			return err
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

func (f *Fabric) inputs() report.Inputs {
	inputs := report.Inputs{Baseline: f.baseline, Topologies: f.topologies}
	if path, isFile := strings.CutPrefix(f.hosts, "@"); isFile {
		inputs.Hosts = path
	}
	if f.shell != nil {
		program, _ := exec.LookPath(f.shell[0]) // The launcher reports a program that is missing.
		inputs.RemoteShell = append([]string{program}, f.shell[1:]...)
	}
	return inputs
}

// Open reads the baseline and the topology, and checks that the reports can be written. The caller must close the result.
func (f *Fabric) Open() (_ report.Outputs, err error) {
	if f.baseline != "" {
		if f.options.Baseline, err = report.ReadBaseline(f.baseline); err != nil {
			return nil, fmt.Errorf("the baseline: %w", err)
		}
	}
	f.options.Topology, err = topology.ReadFiles(f.topologies)
	if err := cmp.Or(err, f.options.Topology.CheckHosts(f.options.Hosts)); err != nil {
		return nil, fmt.Errorf("the topology: %w", err)
	}
	return report.Open(f.reports, f.inputs())
}

// Test tests the cluster. device is the device that the user has named, if any. progress is as in [fabric.Options].
func (f *Fabric) Test(ctx context.Context, device string, progress func(step string, done, total int)) (*report.Report, error) {
	f.options.Device, f.options.Started, f.options.Progress = device, time.Now(), progress
	f.options.InUse = host.ClassesOfJobs()
	return fabric.Launch(ctx, fabric.Launcher{Shell: f.shell, Port: f.port}, f.options)
}

// Baseline returns the report with which the test was compared, or nil.
func (f *Fabric) Baseline() *report.Report { return f.options.Baseline }

// maxPairsInResult keeps the result of a large cluster from filling the daemon's history. It is all pairs of 64 endpoints.
const maxPairsInResult = 64 * 63

// ParseFabric makes a job of a write to the file fabric.
func ParseFabric(env Env, words []string) (session.Job, harness.Options, error) {
	f, device := new(Fabric), env.Prober.Devices.Default
	flags, options, err := parseLine(words, &device, f.Declare)
	if env.IsGuest { // This comes before any file is opened.
		return nil, options, errGuest("fabric")
	}
	if err == nil {
		err = f.checkPaths(env)
	}
	if err == nil {
		err = f.Accept(flags, flags.Args())
	}
	j := &job{progress: session.Progress{State: session.Running, Test: "fabric"}}
	j.run = func(ctx context.Context, s *session.Session) error { return f.runSession(ctx, s, j, device) }
	return j, options, badCommand(err)
}

// checkPaths keeps a daemon from files that are not where the writer thinks, or that could make the daemon wait.
func (f *Fabric) checkPaths(env Env) error {
	for _, path := range append([]string{f.inputs().Hosts, f.baseline, f.reports.JSON, f.reports.HTML, f.reports.JUnit}, f.topologies...) {
		if path == "" {
			continue
		}
		if path == "-" {
			return errors.New("a session has no standard output: give a file, or read the report in the session's result")
		}
		if !filepath.IsAbs(path) {
			return fmt.Errorf("%s must be an absolute path here, since the daemon has a folder of its own", path)
		}
		if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() || strings.HasPrefix(path, "/dev/std") {
			return fmt.Errorf("%s is not a plain file", path)
		}
	}
	for _, path := range []string{f.reports.JSON, f.reports.HTML, f.reports.JUnit} {
		if path == "" {
			continue
		}
		if err := env.CheckOutput(path); err != nil {
			return err
		}
	}
	return nil
}

func (f *Fabric) runSession(ctx context.Context, s *session.Session, j *job, device string) error {
	outputs, err := f.Open()
	if err != nil {
		return badCommand(err)
	}
	defer outputs.Close()
	s.Ready()
	result, err := f.Test(ctx, device, func(string, int, int) {})
	if err != nil {
		return cmp.Or(context.Cause(ctx), badCommand(err))
	}
	written := outputs.Write(result, f.Baseline())
	var summary strings.Builder
	_ = result.WriteText(&summary, report.Terminal{Columns: report.LogColumns}) // A Builder cannot fail.
	if len(result.Pairs) > maxPairsInResult {
		result.Pairs = nil
	}
	text, err := json.Marshal(result)
	if err != nil {
		return err
	}
	verdict := j.conclude(s, summary.String(), text, result.Findings, f.IsStrict)
	return errors.Join(cmp.Or(context.Cause(ctx), verdict), written)
}

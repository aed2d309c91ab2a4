package checks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/fabric"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/topology"
)

// A Fabric is a command line of fabric.
type Fabric struct {
	IsStrict, IsQuiet bool

	hosts, excluded, launcher, rsh, baseline, retest string
	deadline                                         time.Duration
	port                                             uint16
	topologies                                       []string
	reports                                          report.Paths
	// Accept makes options and shell of the flags.
	options fabric.Options
	shell   []string
}

// Declare adds the flags of fabric to a set.
func (f *Fabric) Declare(flags *pflag.FlagSet) {
	flags.StringVar(&f.hosts, "hosts", "", "the `LIST` of hosts, as in node[01-64],gpu7, or @FILE (default those of the Slurm allocation)")
	flags.StringVar(&f.excluded, "exclude", "", "leave out the hosts of `LIST`, which is written as for --hosts")
	flags.StringVar(&f.launcher, "launcher", "", "what starts the agents, `slurm|ssh` (default slurm in an allocation, and else ssh)")
	flags.StringVar(&f.rsh, "rsh", "", rshUsage)
	flags.Var((*NetworksFlag)(&f.options.Networks), "network", "test only the addresses in `CIDR`; give it once for each rail")
	DeclareClasses(flags, &f.options.Classes)
	flags.BoolVar(&f.IsStrict, "strict", false, strictUsage)
	flags.BoolVar(&f.options.IsQuick, "quick", false, "test each endpoint with a few partners, and suspects with more")
	flags.Var((*loadsFlag)(&f.options.Loads), "load", "then load all hosts at once with `PATTERN`: bisection, incast or alltoall; it may be repeated")
	flags.Var((*timeFlag)(&f.options.Duration), "duration", "run the loads for `TIME` in all, such as 30s, 8h or 2d; without --load, run all three in turn")
	flags.BoolVar(&f.options.LoadsGPUs, "gpu", false, "the loads use the memory of each NIC's nearest GPU")
	flags.BoolVar(&f.options.SkipsGPUs, "no-gpu", false, noGPUUsage)
	flags.Var((*timeFlag)(&f.deadline), "deadline", "end within `TIME`, with the findings so far")
	flags.BoolVar(&f.IsQuiet, "quiet", false, "print nothing for a pass, and otherwise only the findings")
	flags.IntVar(&f.options.Parallel, "parallel", 0, "test at most `N` pairs at once (default all that share no endpoint)")
	flags.Uint16Var(&f.port, "port", 0, "the agents use `PORT` and the next port, as a firewall may require (default any free ports)")
	flags.Var((*minGbpsFlag)(&f.options.Bounds), "min-gbps", "each direction must reach `X` Gb/s or, as in 90%, that share of its ports' rate")
	flags.Float64Var(&f.options.Bounds.MaxLatencyUS, "max-latency-us", 0, "each median round trip must be within `X` microseconds")
	flags.StringArrayVar(&f.topologies, "topology", nil, "read switches from `FILE`: Slurm's topology, or the output of ibnetdiscover or dump_fts")
	flags.StringVar(&f.baseline, "baseline", "", "find what has got worse since `FILE`, an earlier --json")
	flags.StringVar(&f.retest, "retest", "", "test only what failed or was not tested in `FILE`, an earlier --json, with the settings of that run")
	flags.StringVar(&f.reports.JSON, "json", "", "write the report as JSON to `FILE` (- is standard output)")
	flags.StringVar(&f.reports.HTML, "html", "", "write the report as one web page to `FILE`")
	flags.StringVar(&f.reports.JUnit, "junit", "", "write the report as JUnit XML to `FILE`")
	flags.StringVar(&f.reports.BadHosts, "bad-hosts", "", "write the names of the hosts at fault to `FILE`")
	flags.StringVar(&f.reports.GoodHosts, "good-hosts", "", "write the names of the hosts that passed to `FILE`")
	for _, name := range []string{"hosts", "exclude"} {
		cmdline.AllowOnce(flags, name, "Give all the hosts in one list, with commas between them")
	}
	for _, name := range []string{"min-gbps", "max-latency-us", "baseline", "retest"} {
		cmdline.AllowOnce(flags, name, "Run fabric once for each")
	}
}

// Accept checks the whole command line, and reads the hosts. words is the command line after the program's name.
func (f *Fabric) Accept(flags *pflag.FlagSet, words []string) error {
	f.options.Args = withoutShellArgs(words)
	if args := flags.Args(); len(args) > 0 {
		return fmt.Errorf("fabric takes no argument such as %q: give the hosts with --hosts", args[0])
	}
	for _, name := range []string{"hosts", "launcher", "rsh", "baseline", "retest", "json", "html", "junit", "bad-hosts", "good-hosts"} {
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
	if f.options.Duration > 0 && f.options.Loads == nil && f.retest == "" {
		f.options.Loads = report.Patterns()
	}
	allocation := cmp.Or(os.Getenv("SLURM_JOB_NODELIST"), os.Getenv("SLURM_NODELIST"))
	if err := f.checkLauncher(allocation); err != nil {
		return err
	}
	if err := f.chooseHosts(flags, allocation); err != nil {
		return err
	}
	switch {
	case f.options.LoadsGPUs && f.options.SkipsGPUs:
		return errors.New("give either --gpu or --no-gpu")
	case f.options.LoadsGPUs && f.options.Loads == nil:
		return errors.New("--gpu is for the loads, so it needs --load or --duration")
	}
	return nil
}

// withoutShellArgs leaves out the arguments of the remote shell, because they may hold a password, and a report is passed on.
func withoutShellArgs(words []string) (line []string) {
	for i, word := range words {
		if program, _, hasMore := strings.Cut(word, " "); hasMore && (strings.HasPrefix(word, "--rsh=") || i > 0 && words[i-1] == "--rsh") {
			word = program + " ..."
		}
		line = append(line, word)
	}
	return line
}

func (f *Fabric) checkLauncher(allocation string) (err error) {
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
	case f.rsh != "":
		f.shell, err = parseRemoteShell(f.rsh)
	}
	return err
}

func (f *Fabric) inputs() report.Inputs {
	inputs := report.Inputs{Baseline: f.baseline, Retested: f.retest, Topologies: f.topologies}
	for _, list := range []string{f.hosts, f.excluded} {
		if path, isFile := strings.CutPrefix(list, "@"); isFile {
			inputs.HostLists = append(inputs.HostLists, path)
		}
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
	f.options.Device, f.options.Started, f.options.Progress = cmp.Or(f.options.Device, device), time.Now(), progress
	f.options.InUse = host.ClassesOfJobs()
	if f.deadline > 0 {
		// The rest of the time is for the agents to end, and for the reports.
		const mostKept = 5 * time.Second
		cause := errno.Tag(fmt.Errorf("%w of %v has come", ErrDeadline, f.deadline), context.DeadlineExceeded)
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, f.deadline-min(f.deadline/10, mostKept), cause)
		defer cancel()
	}
	result, err := fabric.Launch(ctx, fabric.Launcher{Shell: f.shell, Port: f.port}, f.options)
	if err != nil && errors.Is(context.Cause(ctx), ErrDeadline) {
		err = context.Cause(ctx)
	}
	return result, err
}

// ErrDeadline is the error of a test that had started no agent by its --deadline.
var ErrDeadline = errors.New("the deadline")

// Baseline returns the report with which the test was compared, or nil.
func (f *Fabric) Baseline() *report.Report { return f.options.Baseline }

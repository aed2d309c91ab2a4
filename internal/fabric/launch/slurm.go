package launch

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/internal/rpc"
)

// slurmTask runs the agent, and says which host's has ended and why, as srun does not.
const slurmTask = `exec 3>&1
program=$0
[ -x "$program" ] || program=krpingd
said=$("$program" ` + AgentCommand + ` "$SLURMD_NODENAME" 2>&1 >&3)
status=$?
printf '` + rpc.Marker + `%s exit %d %.300s\n' "$SLURMD_NODENAME" "$status" "$said" | head -n 1`

// A BrokenError says that a Slurm step has lost a node. srun gives its input to all tasks or to none, so it will soon give
// the others no more, and they need a new step.
type BrokenError struct{ Lost []*rpc.LostError }

func (*BrokenError) Error() string { return "the Slurm step has lost a node" }

// Slurm runs one step with a task on each host, and returns once each has answered or is given up. Slurm aborts a step
// that it could not start on every node, so in that case there is a second, on the rest. lost has those that are not to be tried.
// If srun starts no agent, every host arrives as lost. An error means that the program srun cannot be run.
func Slurm(ctx context.Context, hosts []string, lost []*rpc.LostError, program string) (*Launch, error) {
	l := newLaunch(ctx, hosts)
	for _, why := range slices.Concat(lost, unavailable(ctx, hosts)) {
		if i := slices.Index(hosts, why.Server); i >= 0 {
			l.arrivals <- Arrival{Host: why.Server, Lost: why}
			hosts = slices.Concat(hosts[:i], hosts[i+1:])
		}
	}
	for len(hosts) > 0 {
		p, err := l.trySlurm(hosts, program)
		if lacksDescriptors(err) {
			for _, host := range hosts {
				l.arrivals <- notStarted(host, "srun", err)
			}
			break
		}
		if err != nil {
			l.Close()
			return nil, fmt.Errorf("cannot run Slurm's srun: %w", err)
		}
		p.termLimit = 2 * startLimit // srun waits for a dead node, and if it is killed its job stays allocated
		if !slices.ContainsFunc(hosts, func(host string) bool { return !p.agents[host].IsHeard() }) {
			for host, a := range p.agents {
				l.announce(host, a)
			}
			l.workers.Go(func() { l.keepStep(p) })
			break
		}
		p.stop(0)
		var answered []string
		for _, host := range hosts {
			if a := p.agents[host]; a.Version() == "" {
				l.announce(host, a)
			} else {
				answered = append(answered, host)
			}
		}
		hosts = answered
	}
	return l, nil
}

func (l *Launch) keepStep(p *process) {
	select {
	case <-l.life.Done():
		p.stop(endLimit)
	case <-p.stream.Silent():
		broken := new(BrokenError)
		for _, a := range p.agents {
			if why := a.Failure(); why != nil {
				broken.Lost = append(broken.Lost, why)
			}
		}
		l.end(broken)
		p.stop(0)
	}
}

// unavailable lists the nodes for which a new job would wait in vain.
func unavailable(ctx context.Context, hosts []string) (lost []*rpc.LostError) {
	if isInJob() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	text, _ := exec.CommandContext(ctx, locate("sinfo"), "--noheader", "--Node", "--states=down,drain,fail", "--format=%N %T: %E",
		"--nodes="+hostlist.Compress(hosts)).Output() // srun says what is wrong
	for line := range strings.Lines(string(text)) {
		host, state, _ := strings.Cut(strings.TrimSpace(line), " ")
		lost = append(lost, &rpc.LostError{Server: host, Reason: "Slurm has it as " + state})
	}
	return lost
}

func isInJob() bool { return os.Getenv("SLURM_JOB_ID")+os.Getenv("SLURM_JOBID") != "" }

// srun reads options from variables that start with SLURM_ or SRUN_. These lists have the start of the rest of each name.
var (
	// stepVariables would change the number of tasks, limit their CPUs, bind them, or redirect their input and output.
	stepVariables = []string{
		"NTASKS", "NPROCS", "DISTRIBUTION", "DIST_PLANESIZE", "HOSTFILE", "ARBITRARY_NODELIST", "OVERCOMMIT", "SRUN_MULTI",
		"CPUS_PER_", "TRES_PER_TASK", "TRES_BIND", "CPU_BIND", "HINT", "THREADS", "NCORES_PER_SOCKET", "NSOCKETS_PER_NODE",
		"EXACT", "EXCLUSIVE", "OVERLAP", "GPUS_PER_TASK", "GPUS_PER_SOCKET", "GPU_BIND", "MEM_BIND",
		"STDINMODE", "STDOUTMODE", "STDERRMODE", "INPUT", "OUTPUT", "ERROR", "LABELIO", "UNBUFFEREDIO",
	}
	// jobVariables describe a job. A step must not inherit them, because it could ask for more than its nodes were given.
	jobVariables = []string{"MEM_PER_", "GPUS", "GRES"}
	// siteVariables say where and how a new job may run.
	siteVariables = []string{"ACCOUNT", "PARTITION", "QOS", "RESERVATION", "TIMELIMIT", "CONSTRAINT", "CLUSTERS", "WCKEY", "IMMEDIATE"}
)

// slurmEnvironment returns this program's environment without the options that were meant for the user's own steps.
// For a new job it passes srun's job options on to salloc, which reads them under other names.
func slurmEnvironment() []string {
	var env, forSalloc []string
	for _, entry := range os.Environ() {
		family, rest, _ := strings.Cut(entry, "_")
		isAmong := func(starts []string) bool {
			return slices.ContainsFunc(starts, func(start string) bool { return strings.HasPrefix(rest, start) })
		}
		isForSrun := family == "SLURM" || family == "SRUN"
		if (isForSrun || family == "SALLOC") && isAmong(stepVariables) {
			continue
		}
		if isForSrun && !isInJob() && (isAmong(jobVariables) || isAmong(siteVariables)) {
			forSalloc = append(forSalloc, "SALLOC_"+rest)
		}
		if !isForSrun || !isAmong(jobVariables) {
			env = append(env, entry)
		}
	}
	// The last value of a variable counts, so the user's own SALLOC_ variables win.
	// The option --overlap would fail on a Slurm that is older than that option.
	return slices.Concat(forSalloc, env, []string{"SLURM_OVERLAP=1"})
}

// trySlurm asks for no number of CPUs, so the step gets all that the job has on each node.
// A new job is made by salloc, because "srun --exclusive" would allocate whole nodes but give each task only one CPU.
func (l *Launch) trySlurm(hosts []string, program string) (*process, error) {
	count := strconv.Itoa(len(hosts))
	job := []string{"--job-name=krpingd", "--nodelist=" + hostlist.Compress(hosts), "--nodes=" + count, "--no-kill"}
	step := slices.Concat(job, []string{
		"--ntasks=" + count, "--ntasks-per-node=1", "--input=all", "--mpi=none", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0",
		"/bin/sh", "-c", slurmTask, program,
	})
	launcher := []string{"srun"}
	if !isInJob() {
		srun, err := exec.LookPath(locate("srun"))
		if err != nil {
			return nil, err
		}
		launcher = slices.Concat([]string{"salloc", "--exclusive"}, job, []string{srun})
	}
	return l.try(hosts, slices.Concat(launcher, step), slurmEnvironment(), 3*startLimit)
}

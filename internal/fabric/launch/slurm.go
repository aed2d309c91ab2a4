package launch

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A BrokenError says that a Slurm step has lost a node. srun gives its input to all tasks or to none, so it will soon give
// the others no more, and they need a new step.
type BrokenError struct{ Lost []*rpc.LostError }

func (*BrokenError) Error() string { return "the Slurm step has lost a node" }

// srun copies its input to every task of a step, so the cost of an order grows with the size of the step. A cluster is
// therefore divided into small steps. Their number is limited, because each srun takes several ports of SrunPortRange.
const hostsPerStep, maxSteps = 8, 64

// Slurm starts a task on each host, and returns once each has answered or is given up. lost has the hosts that are not
// to be tried. If Slurm starts no agent, every host arrives as lost. An error means that Slurm's programs cannot be run.
func Slurm(ctx context.Context, hosts []string, lost []*rpc.LostError) (*Launch, error) {
	if _, err := exec.LookPath(locate("srun")); err != nil {
		return nil, fmt.Errorf("cannot run Slurm's srun: %w", err)
	}
	l, err := newLaunch(ctx, hosts)
	if err != nil {
		return nil, err
	}
	for _, why := range slices.Concat(lost, unavailable(ctx, hosts)) {
		if i := slices.Index(hosts, why.Server); i >= 0 {
			l.arrivals <- Arrival{Host: why.Server, Lost: why}
			hosts = slices.Concat(hosts[:i], hosts[i+1:])
		}
	}
	if len(hosts) == 0 {
		return l, nil
	}
	env, stepsEnded := os.Environ(), new(sync.WaitGroup)
	stepsEnded.Add(1)
	defer stepsEnded.Done()
	if !isInJob() {
		env = l.allocate(hosts, stepsEnded)
		if env == nil {
			return l, nil
		}
	}
	var starting sync.WaitGroup
	for group := range slices.Chunk(hosts, max(hostsPerStep, (len(hosts)+maxSteps-1)/maxSteps)) {
		starting.Go(func() {
			if p := l.startStep(group, stepEnvironment(env)); p != nil {
				stepsEnded.Add(1)
				l.workers.Go(func() {
					defer stepsEnded.Done()
					l.keepStep(p)
				})
			}
		})
	}
	starting.Wait()
	return l, nil
}

// jobHolder is what salloc runs. It prints the job's variables and a hello, and keeps the job until its input ends.
const jobHolder = `env | grep ^SLURM_; echo "$0"; cat >/dev/null`

// allocate makes a job that has the whole of each host, and returns the environment of that job. The job ends after its steps.
// If there is no job, the result is nil, and every host has arrived as lost.
// "srun --exclusive" would also allocate whole nodes, but would give each task only one CPU.
func (l *Launch) allocate(hosts []string, stepsEnded *sync.WaitGroup) []string {
	const name = "job"
	words := slices.Concat([]string{"salloc", "--exclusive"}, nodeOptions(hosts), []string{"/bin/sh", "-c", jobHolder, rpc.Hello(name)})
	p, err := startProcess(&l.workers, []string{name}, words, jobEnvironment())
	if err != nil {
		l.loseAll(hosts, "salloc", err)
		return nil
	}
	p.termLimit = slurmTermLimit
	p.awaitAgents(l.life, slurmStartLimit)
	if why := p.agents[name].Failure(); why != nil {
		p.stop(0)
		for _, host := range hosts {
			l.arrivals <- Arrival{Host: host, Lost: &rpc.LostError{Server: host, Reason: why.Reason}}
		}
		return nil
	}
	l.workers.Go(func() {
		<-l.life.Done()
		stepsEnded.Wait()
		p.stop(l.endWait())
	})
	return append(os.Environ(), p.said.linesWith("SLURM_")...)
}

// slurmTermLimit is long, because srun waits for a dead node, and a job stays allocated if its salloc is killed.
const slurmTermLimit = 2 * startLimit

// slurmStartLimit leaves time for a Prolog, and for Slurm to give up a dead node.
const slurmStartLimit = 3 * startLimit

func (l *Launch) loseAll(hosts []string, launcher string, err error) {
	for _, host := range hosts {
		l.arrivals <- notStarted(host, launcher, err)
	}
}

func nodeOptions(hosts []string) []string {
	return []string{"--job-name=krpingd", "--nodelist=" + hostlist.Compress(hosts), "--nodes=" + strconv.Itoa(len(hosts)), "--no-kill"}
}

// startStep returns the step that is running, or nil. Slurm aborts a step that it could not start on every node,
// so in that case there is a second step, on the rest. It asks for no number of CPUs, and so gets all that the job has.
func (l *Launch) startStep(hosts, env []string) *process {
	for len(hosts) > 0 {
		words := slices.Concat([]string{"srun"}, nodeOptions(hosts), []string{
			"--ntasks=" + strconv.Itoa(len(hosts)), "--ntasks-per-node=1", "--input=all", "--mpi=none", "--cpu-bind=none",
			"--kill-on-bad-exit=0", "--wait=0", "/bin/sh", "-c", l.program.script(`"$SLURMD_NODENAME"`),
		})
		p, err := startProcess(&l.workers, hosts, words, env)
		if err != nil {
			l.loseAll(hosts, "srun", err)
			return nil
		}
		p.termLimit = slurmTermLimit
		l.supply(p, slurmStartLimit)
		if !slices.ContainsFunc(hosts, func(host string) bool { return !p.hasAnswered(host) }) {
			for host, a := range p.agents {
				l.announce(host, a)
			}
			return p
		}
		p.stop(0)
		var answered []string
		for _, host := range hosts {
			if p.hasReported(host) {
				answered = append(answered, host)
			} else {
				l.announce(host, p.agents[host])
			}
		}
		hosts = answered
	}
	return nil
}

func (l *Launch) keepStep(p *process) {
	select {
	case <-l.life.Done():
		p.stop(l.endWait())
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
	inet.NoteChild()
	text, _ := exec.CommandContext(ctx, locate("sinfo"), "--noheader", "--Node", "--states=down,drain,fail", "--format=%N %T: %E",
		"--nodes="+hostlist.Compress(hosts)).Output() // srun says what is wrong
	for line := range strings.Lines(string(text)) {
		host, state, _ := strings.Cut(strings.TrimSpace(line), " ")
		lost = append(lost, &rpc.LostError{Server: host, Reason: "Slurm has it as " + state})
	}
	return lost
}

func isInJob() bool { return os.Getenv("SLURM_JOB_ID")+os.Getenv("SLURM_JOBID") != "" }

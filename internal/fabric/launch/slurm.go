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
		if answered == nil {
			l.Close()
			return nil, fmt.Errorf("Slurm started no agent: %s", p.agents[hosts[0]].Failure().Reason)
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

// unavailable lists the nodes for which srun would wait in vain, when it has to allocate them itself.
func unavailable(ctx context.Context, hosts []string) (lost []*rpc.LostError) {
	if os.Getenv("SLURM_JOB_ID") != "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	text, _ := exec.CommandContext(ctx, "sinfo", "--noheader", "--Node", "--states=down,drain,fail", "--format=%N %T: %E", "--nodes="+hostlist.Compress(hosts)).Output() // srun says what is wrong
	for line := range strings.Lines(string(text)) {
		host, state, _ := strings.Cut(strings.TrimSpace(line), " ")
		lost = append(lost, &rpc.LostError{Server: host, Reason: "Slurm has it as " + state})
	}
	return lost
}

func (l *Launch) trySlurm(hosts []string, program string) (*process, error) {
	count := strconv.Itoa(len(hosts))
	words := []string{"srun", "--job-name=krpingd", "--nodelist=" + hostlist.Compress(hosts), "--nodes=" + count, "--ntasks=" + count, "--ntasks-per-node=1",
		"--input=all", "--mpi=none", "--cpu-bind=none", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "/bin/sh", "-c", slurmTask, program}
	// As options, these would fail on a Slurm that is older than they are.
	return l.try(hosts, words, []string{"SLURM_OVERLAP=1", "SLURM_WHOLE=1"}, 3*startLimit)
}

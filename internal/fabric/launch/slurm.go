package launch

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/krpingd/krpingd/internal/hostlist"
)

// slurmTask runs the agent, and says which host's has ended and why, as srun does not.
const slurmTask = `exec 3>&1
program=$0
[ -x "$program" ] || program=krpingd
said=$("$program" ` + AgentCommand + ` "$SLURMD_NODENAME" 2>&1 >&3)
status=$?
printf '` + marker + `%s exit %d %.300s\n' "$SLURMD_NODENAME" "$status" "$said" | head -n 1`

// Slurm runs one step with a task on each host, and returns once each has answered or is given up. Slurm aborts a step
// that it could not start on every node, so in that case there is a second, on the rest.
func Slurm(ctx context.Context, hosts []string, program string) (*Launch, error) {
	l := newLaunch(ctx, hosts)
	for len(hosts) > 0 {
		p, err := l.trySlurm(hosts, program)
		if err != nil {
			l.Close()
			return nil, fmt.Errorf("cannot run Slurm's srun: %w", err)
		}
		answered := slices.DeleteFunc(slices.Clone(hosts), func(host string) bool { return p.agents[host].Version() == "" })
		isWhole := !slices.ContainsFunc(hosts, func(host string) bool { return !p.agents[host].hasRun() })
		if !isWhole {
			p.stop(0)
		}
		if !isWhole && len(answered) == 0 {
			l.Close()
			return nil, fmt.Errorf("Slurm started no agent: %s", p.agents[hosts[0]].failure().Reason)
		}
		for _, host := range hosts {
			if a := p.agents[host]; isWhole || a.Version() == "" {
				l.announce(a)
			}
		}
		if isWhole {
			l.workers.Go(func() {
				<-l.life.Done()
				p.stop(endLimit)
			})
			break
		}
		hosts = answered
	}
	return l, nil
}

func (l *Launch) trySlurm(hosts []string, program string) (*process, error) {
	count := strconv.Itoa(len(hosts))
	words := []string{"srun", "--job-name=krpingd", "--nodelist=" + hostlist.Compress(hosts), "--nodes=" + count, "--ntasks=" + count, "--ntasks-per-node=1",
		"--input=all", "--mpi=none", "--cpu-bind=none", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "sh", "-c", slurmTask, program}
	// As options, these would fail on a Slurm that is older than they are.
	return l.try(hosts, words, []string{"SLURM_OVERLAP=1", "SLURM_WHOLE=1"}, 3*startLimit)
}

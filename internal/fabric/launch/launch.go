// Package launch starts one agent on each host, through ssh or Slurm, and calls it over the standard streams of the launcher.
package launch

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/rpc"
)

// AgentCommand is the subcommand that runs an agent. The wanted build and the name of the host follow it.
// Without a name, it only says by its status whether it is that build.
const AgentCommand = "fabric-agent"

const (
	// startLimit is how long a host may take to say hello.
	startLimit = 20 * time.Second
	// endLimit is how long agents get to end by themselves.
	endLimit = 2 * time.Second
)

// An Arrival is one host's agent, or else why it has none.
type Arrival struct {
	Host  string
	Agent *rpc.Client
	Lost  *rpc.LostError
}

// A Launch is the agents of one run.
type Launch struct {
	// Arrivals gives each host once, until the Launch is closed.
	Arrivals <-chan Arrival

	program  *program
	arrivals chan Arrival
	life     context.Context
	end      context.CancelCauseFunc
	workers  sync.WaitGroup
}

func newLaunch(ctx context.Context, hosts []string) (*Launch, error) {
	program, err := findProgram()
	if err != nil {
		return nil, err
	}
	l := &Launch{program: program, arrivals: make(chan Arrival, len(hosts))}
	l.Arrivals = l.arrivals
	l.life, l.end = context.WithCancelCause(ctx)
	l.workers.Go(l.watchClock)
	return l, nil
}

// Context ends with the launch. Its cause is a *BrokenError if the agents should be started anew.
func (l *Launch) Context() context.Context { return l.life }

var errSuspended = fmt.Errorf("this program was suspended, and its agents end after %v of that", rpc.ClientSilenceLimit)

// watchClock keeps the hosts from being blamed if their agents end because this program was suspended.
func (l *Launch) watchClock() {
	const step = 2 * time.Second
	for last := time.Now(); timeout.Sleep(l.life, step) == nil; last = time.Now() {
		if time.Since(last) > rpc.ClientSilenceLimit-2*step {
			l.end(errSuspended)
		}
	}
}

// endWait is endLimit, or less if the launch has a deadline.
func (l *Launch) endWait() time.Duration {
	const afterDeadline = 150 * time.Millisecond
	if deadline, isSet := l.life.Deadline(); isSet {
		return min(endLimit, max(time.Until(deadline), 0)+afterDeadline)
	}
	return endLimit
}

// Close returns when every launcher has ended.
func (l *Launch) Close() {
	l.end(nil)
	l.workers.Wait()
}

func (l *Launch) announce(host string, a *rpc.Client) {
	if why := a.Failure(); why != nil {
		l.arrivals <- Arrival{Host: host, Lost: why}
	} else {
		l.arrivals <- Arrival{Host: host, Agent: a}
	}
}

// takePlace waits for a place in a queue. It returns false if the launch ends first.
func (l *Launch) takePlace(queue chan<- struct{}) bool {
	select {
	case queue <- struct{}{}:
		return true
	case <-l.life.Done():
		return false
	}
}

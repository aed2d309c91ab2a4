package launch

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"slices"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/rpc"
)

const (
	// maxStarting limits the first logins that are under way. A login no longer counts after slowStart.
	maxStarting, slowStart = 64, 2 * time.Second
	// maxRetrying limits the repeated logins that are under way. By default sshd starts to drop connections at 10 such logins.
	maxRetrying = 8
	// A login that took longer than quickFailure to fail was not dropped by a busy server.
	quickFailure = 5 * time.Second
	// The longest pause before the first retry is firstPause. It doubles with each further retry.
	firstPause = 100 * time.Millisecond
	// A connection that the server closed gets droppedRetries. A failure that ssh did not explain gets otherRetries.
	droppedRetries, otherRetries = 5, 2
	// statusOfSSH says that ssh itself has failed, and not the command.
	statusOfSSH = 255
)

// SSH is the remote shell that is used if the user names none.
func SSH() []string {
	return []string{"ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10"}
}

// Shell runs "rsh HOST /bin/sh" for each host, and gives that shell its script as input. No word needs quoting, so rsh may
// give the words to any login shell, as ssh does, or run them as they are, as kubectl does.
func Shell(ctx context.Context, hosts, rsh []string) (*Launch, error) {
	if _, err := exec.LookPath(locate(rsh[0])); err != nil {
		return nil, fmt.Errorf("cannot run the remote shell: %w", err)
	}
	l, err := newLaunch(ctx, hosts)
	if err != nil {
		return nil, err
	}
	s := &shells{Launch: l, rsh: rsh, retrying: make(chan struct{}, maxRetrying), allTried: make(chan struct{})}
	l.workers.Go(func() {
		defer close(s.allTried)
		starting := make(chan struct{}, maxStarting)
		for _, host := range hosts {
			if !s.takePlace(starting) {
				return
			}
			l.workers.Go(func() { s.keep(host, starting) })
		}
		for range maxStarting { // Every place is free once the first logins are over.
			s.takePlace(starting)
		}
	})
	return l, nil
}

// shells are the remote shells of one launch.
type shells struct {
	*Launch
	rsh      []string
	retrying chan struct{}
	// allTried is closed when no first login is under way any more.
	allTried chan struct{}
}

// keep starts the agent of a host, and ends it with the launch. The caller must have taken a place in the queue.
func (s *shells) keep(host string, queue chan struct{}) {
	for retry := 0; ; retry++ {
		leaveQueue := sync.OnceFunc(func() { <-queue })
		slow := time.AfterFunc(slowStart, leaveQueue)
		p, why, retries := s.logIn(host)
		slow.Stop()
		leaveQueue()
		if why == nil {
			a := p.agents[host]
			s.announce(host, a)
			select {
			case <-s.life.Done():
			case <-a.Lost():
			}
			p.stop(s.endWait())
			return
		}
		if retry >= retries || !s.awaitRetry(retry) {
			s.arrivals <- Arrival{Host: host, Lost: why}
			return
		}
		queue = s.retrying
	}
}

// awaitRetry takes a place among the retries. They wait for all first logins, which would otherwise keep a jump host too busy.
func (s *shells) awaitRetry(retry int) bool {
	<-s.allTried
	half := firstPause << retry / 2
	return timeout.Sleep(s.life, half+rand.N(half)) == nil && s.takePlace(s.retrying)
}

// logIn returns the process of a running agent. Otherwise it says why there is none, and how many retries that failure deserves.
// A host that has no shell, such as a container, may still have krpingd at the coordinator's path or on its PATH.
func (s *shells) logIn(host string) (_ *process, why *rpc.LostError, retries int) {
	agentAt := func(path string) []string { return []string{path, AgentCommand, string(build.Own()), host} }
	for attempt, command := range [][]string{{"/bin/sh"}, agentAt(escape.Word(s.program.path)), agentAt("krpingd")} {
		began := time.Now()
		p, err := startProcess(&s.workers, []string{host}, slices.Concat(s.rsh, []string{host}, command), nil)
		if err != nil {
			return nil, notStarted(host, s.rsh[0], err).Lost, 0
		}
		if attempt == 0 {
			_, _ = p.stdin.WriteString(s.program.script(escape.Word(host))) // It fits the pipe. The reader sees the end of the launcher.
			s.supply(p, startLimit)
		} else {
			p.awaitAgents(s.life, startLimit)
		}
		failure := p.agents[host].Failure()
		if failure == nil {
			return p, nil, 0
		}
		hasEnded := isClosed(p.ended)
		p.stop(0)
		status := p.command.ProcessState.ExitCode()
		if why == nil || status != statusNotFound {
			why = failure
		}
		if status == statusOfSSH && hasEnded && !p.hasAnswered(host) && time.Since(began) < quickFailure {
			return nil, why, retriesAfter(&p.said)
		}
		if s.life.Err() != nil || p.hasAnswered(host) || status == statusOfSSH || !hasEnded {
			break
		}
	}
	return nil, why, 0
}

// retriesAfter judges a failed login by what ssh has said. A lasting cause is looked for first,
// because ssh also reports a closed connection if the jump host could not reach the host.
func retriesAfter(said *tail) int {
	switch {
	case said.mentions("Permission denied", "Too many authentication failures", "Host key verification failed", "Could not resolve",
		"No route to host", "Network is unreachable", "Connection refused", "timed out", "open failed"):
		return 0
	case said.mentions("exchange_identification", "Connection closed", "Connection reset", "MaxStartups"):
		return droppedRetries
	}
	return otherRetries
}

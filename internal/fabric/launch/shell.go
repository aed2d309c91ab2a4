package launch

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/rpc"
)

// maxStarting is for remote shells that have yet to get through. After slowStart one no longer counts.
const maxStarting, slowStart = 64, 2 * time.Second

// SSH is the remote shell that is used if the user names none.
func SSH() []string {
	return []string{"ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10"}
}

// Shell runs "rsh HOST WORDS" for each host. No word needs quoting unless program's path does, so rsh may give
// them to a shell, as ssh does, or run them as they are, as kubectl does.
func Shell(ctx context.Context, hosts, rsh []string, program string) (*Launch, error) {
	if _, err := exec.LookPath(rsh[0]); err != nil {
		return nil, fmt.Errorf("cannot run the remote shell: %w", err)
	}
	l := newLaunch(ctx, hosts)
	l.workers.Go(func() {
		starting := make(chan struct{}, maxStarting)
		for _, host := range hosts {
			select {
			case starting <- struct{}{}:
			case <-l.life.Done():
				return
			}
			l.workers.Go(func() { l.keepShell(host, rsh, program, sync.OnceFunc(func() { <-starting })) })
		}
	})
	return l, nil
}

func (l *Launch) keepShell(host string, rsh []string, program string, makeWay func()) {
	defer time.AfterFunc(slowStart, makeWay).Stop()
	defer makeWay()
	var why *rpc.LostError
	for _, path := range []string{escape.Word(program), "krpingd"} {
		p, err := l.try([]string{host}, slices.Concat(rsh, []string{host, path, AgentCommand, host}), nil, startLimit)
		if err != nil {
			why = &rpc.LostError{Server: host, Reason: err.Error()}
			break
		}
		a := p.agents[host]
		failure := a.Failure()
		if failure == nil {
			l.announce(host, a)
			makeWay()
			select {
			case <-l.life.Done():
			case <-a.Lost():
			}
			p.stop(endLimit)
			return
		}
		hasEnded := p.hasEnded()
		p.stop(0)
		// ssh's 255 is its own failure. Another launcher's may mean that it found no such program.
		status := p.command.ProcessState.ExitCode()
		if why == nil || status != 127 {
			why = failure
		}
		if l.life.Err() != nil || !failure.NeedsProgram && (status == 255 || !hasEnded) {
			break
		}
	}
	l.arrivals <- Arrival{Host: host, Lost: why}
}

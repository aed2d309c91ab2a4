package launch

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/escape"
)

// A LostError says that a host has no agent, or no longer has one.
type LostError struct {
	Host, Reason string
	// NeedsProgram says that the host was reached, and has no krpingd that will do.
	NeedsProgram bool
}

func (e *LostError) Error() string { return e.Host + ": " + e.Reason }

// An Agent is the way to call one. It is for any number of goroutines.
type Agent struct {
	host    string
	process *process
	// settled is closed once it has said hello, or is lost. lost is closed when why is set.
	settled, lost chan struct{}
	settle        func()

	mu      sync.Mutex
	version string
	// isHeard says that a line has come from the host, if only the one that says why it has no agent.
	isHeard, hasEnded bool
	silence           time.Duration
	why               *LostError
	lastCall          int
	calls             map[string]*call
}

type call struct {
	answer []byte
	err    error
	done   chan struct{}
	// waited is counted by age.
	waited, limit time.Duration
}

func newAgent(host string, p *process) *Agent {
	a := &Agent{host: host, process: p, settled: make(chan struct{}), lost: make(chan struct{}), calls: make(map[string]*call)}
	a.settle = sync.OnceFunc(func() { close(a.settled) })
	return a
}

// Version is that of the agent's krpingd, or empty if it has not said hello.
func (a *Agent) Version() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.version
}

func (a *Agent) hasRun() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.isHeard
}

func (a *Agent) failure() *LostError {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.why
}

func (a *Agent) lose(why LostError) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.why == nil {
		why.Host, why.Reason = a.host, escape.Line(why.Reason)
		a.why = &why
		close(a.lost)
	}
	a.settle()
}

// Call returns the answer to a request, which has no newline. An agent that takes longer than limit is lost.
// The error is a *LostError, that of ctx, or the handler's.
func (a *Agent) Call(ctx context.Context, request []byte, limit time.Duration) ([]byte, error) {
	c := &call{done: make(chan struct{}), limit: limit}
	a.mu.Lock()
	a.lastCall++
	id := strconv.Itoa(a.lastCall)
	a.calls[id] = c
	a.mu.Unlock()
	defer a.forget(id)

	for queue := a.process.input; ; queue = nil {
		select {
		case queue <- line{a.host, kindCall, id, request}.bytes():
		case <-c.done:
			return c.answer, c.err
		case <-a.lost:
			return nil, a.failure()
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// age gives up an agent that is overdue, and reports whether it has fallen silent. Its waits are counted in steps
// and not by the clock, so that they stand still while this process is suspended.
func (a *Agent) age(step time.Duration) (isSilent bool) {
	a.mu.Lock()
	var overdue time.Duration
	if a.version != "" && !a.hasEnded {
		a.silence += step
	}
	for _, c := range a.calls {
		c.waited += step
		if c.waited > c.limit {
			overdue = c.limit
		}
	}
	isSilent = a.silence > agentSilenceLimit
	a.mu.Unlock()
	if isSilent {
		a.lose(LostError{Reason: fmt.Sprintf("it fell silent during the run, and was given up after %v", agentSilenceLimit)})
	} else if overdue > 0 {
		a.lose(LostError{Reason: fmt.Sprintf("it stopped answering, and was given up after %v", overdue)})
	}
	return isSilent
}

func (a *Agent) forget(id string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.calls, id)
}

func (a *Agent) receive(l line) {
	a.mu.Lock()
	a.isHeard, a.hasEnded, a.silence = true, l.kind == kindExit, 0
	a.mu.Unlock()
	switch l.kind {
	case kindHello:
		version := fmt.Sprintf("%.40s", escape.Line(string(l.rest)))
		if l.word != protocol || version == "" {
			a.lose(LostError{Reason: "its krpingd " + version + " cannot work with this one", NeedsProgram: true})
			return
		}
		a.mu.Lock()
		a.version = version
		a.mu.Unlock()
		a.settle()
	case kindExit:
		status, _ := strconv.Atoi(l.word)
		a.lose(explainExit("its agent", status, string(l.rest), a.Version() != ""))
	case kindPart, kindDone, kindError:
		a.collect(l)
	case kindAlive, kindCall: // the second is a terminal's echo
	}
}

func (a *Agent) collect(l line) {
	a.mu.Lock()
	defer a.mu.Unlock()
	c := a.calls[l.word]
	if c == nil {
		return
	}
	c.answer = append(c.answer, l.rest...)
	switch {
	case l.kind == kindError:
		c.answer, c.err = nil, errors.New(escape.Line(string(l.rest)))
	case len(c.answer) > maxMessage:
		c.answer, c.err = nil, errors.New("the agent's answer is longer than 1 MiB")
	case l.kind == kindPart:
		return
	}
	delete(a.calls, l.word)
	close(c.done)
}

package launch

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/rpc"
)

// A process is one run of ssh or srun, and the agents behind it.
type process struct {
	command *exec.Cmd
	stdin   io.WriteCloser
	stdout  io.ReadCloser
	agents  map[string]*rpc.Client
	stream  *rpc.Stream
	said    tail
	// ended is closed once the process has.
	ended chan struct{}
	// termLimit is how long it has between SIGTERM and SIGKILL.
	termLimit time.Duration
}

// startProcess leaves the process's goroutine with owner.
func startProcess(owner *sync.WaitGroup, hosts, words, env []string) (p *process, err error) {
	p = &process{
		command: exec.Command(words[0], words[1:]...), stream: rpc.NewStream(hosts...), agents: make(map[string]*rpc.Client),
		ended: make(chan struct{}), termLimit: time.Second,
	}
	for _, host := range hosts {
		p.agents[host] = p.stream.Client(host)
	}
	p.stream.Other = func(line []byte) { _, _ = fmt.Fprintf(&p.said, "%s\n", line) }
	p.stream.ExplainExit = func(status int, said string, hadStarted bool) rpc.LostError {
		return explainExit("its agent", status, said, hadStarted)
	}
	p.command.Env, p.command.Stderr, p.command.WaitDelay = append(os.Environ(), env...), &p.said, time.Second
	// With a session of its own it gets no Ctrl-C, and cannot stop to ask at the terminal.
	p.command.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: unix.SIGTERM}
	if p.stdin, err = p.command.StdinPipe(); err != nil {
		return nil, err
	}
	if p.stdout, err = p.command.StdoutPipe(); err != nil {
		return nil, err
	}
	if err := p.command.Start(); err != nil {
		return nil, err
	}
	owner.Go(p.run)
	return p, nil
}

func (p *process) run() {
	if err := p.stream.Run(p.stdout, p.stdin); err != nil {
		_, _ = fmt.Fprintln(&p.said, err)
	}
	_ = p.stdout.Close()
	_ = p.command.Wait() // the state tells more
	close(p.ended)
	for host, a := range p.agents {
		a.Lose(explainExit(p.command.Args[0], p.command.ProcessState.ExitCode(), p.said.about(host), a.Version() != ""))
	}
}

func (p *process) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

// stop ends the input, on which the agents end. After wait it ends the launcher, with all that it has started here.
func (p *process) stop(wait time.Duration) {
	_ = p.stdin.Close()
	for _, signal := range []unix.Signal{unix.SIGTERM, unix.SIGKILL} {
		select {
		case <-p.ended:
			return
		case <-time.After(wait):
			_ = unix.Kill(-p.command.Process.Pid, signal)
		}
		wait = p.termLimit
	}
	_ = p.stdout.Close() // which something outside the group may hold
	<-p.ended
}

// awaitAgents returns when each has said hello or is lost, or none has for limit.
func (p *process) awaitAgents(ctx context.Context, limit time.Duration) {
	for _, a := range p.agents {
		select {
		case <-a.Settled():
		case <-time.After(limit):
			return
		case <-ctx.Done():
			return
		}
	}
}

func explainExit(who string, status int, said string, hadStarted bool) rpc.LostError {
	how := fmt.Sprintf("%s ended with status %d", who, status)
	if status < 0 {
		how = who + " was killed"
	}
	if said != "" {
		how += ": " + said
	}
	switch {
	case hadStarted:
		return rpc.LostError{Reason: "it was lost during the run, when " + how}
	case status == 126 || status == 127:
		return rpc.LostError{Reason: "it has no krpingd that can be run, at this one's path or on its PATH (" + how + ")", NeedsProgram: true}
	}
	return rpc.LostError{Reason: how}
}

// A tail keeps the last of what a launcher has said.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(text []byte) (int, error) {
	const kept = 16 << 10
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, text...)
	if len(t.text) > 2*kept {
		t.text = bytes.Clone(t.text[len(t.text)-kept:])
	}
	return len(text), nil
}

// about returns srun's line about a host that it could not reach, or else the last line.
func (t *tail) about(host string) (last string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for text := range strings.Lines(string(t.text)) {
		text = fmt.Sprintf("%.300s", strings.TrimSpace(text))
		if strings.Contains(text, "on node "+host+":") {
			return text
		}
		if text != "" {
			last = text
		}
	}
	return last
}

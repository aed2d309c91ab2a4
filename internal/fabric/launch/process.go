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
)

// A process is one run of ssh or srun, and the agents behind it.
type process struct {
	command *exec.Cmd
	stdin   io.WriteCloser
	stdout  io.ReadCloser
	agents  map[string]*Agent
	input   chan []byte
	said    tail
	// ended is closed once the process has.
	ended chan struct{}
	// termLimit is how long it has between SIGTERM and SIGKILL.
	termLimit time.Duration
	// silent is closed when the first agent falls silent.
	silent chan struct{}
}

// startProcess leaves the process's goroutines with owner.
func startProcess(owner *sync.WaitGroup, hosts, words, env []string) (p *process, err error) {
	p = &process{command: exec.Command(words[0], words[1:]...), agents: make(map[string]*Agent), input: make(chan []byte), ended: make(chan struct{}), silent: make(chan struct{}), termLimit: time.Second}
	for _, host := range hosts {
		p.agents[host] = newAgent(host, p)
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
	owner.Go(p.read)
	owner.Go(p.write)
	owner.Go(p.watch)
	return p, nil
}

func (p *process) read() {
	readLines(p.stdout, func(l line) {
		if a := p.agents[l.host]; a != nil {
			a.receive(l)
		}
	}, func(text []byte) { _, _ = p.said.Write(fmt.Appendf(nil, "%s\n", text)) })
	_ = p.stdout.Close()
	_ = p.stdin.Close()
	_ = p.command.Wait() // the state tells more
	close(p.ended)
	for _, a := range p.agents {
		a.lose(explainExit(p.command.Args[0], p.command.ProcessState.ExitCode(), p.said.about(a.host), a.Version() != ""))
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

func (p *process) write() {
	alive := time.NewTicker(aliveEvery)
	defer alive.Stop()
	for {
		var text []byte
		select {
		case text = <-p.input:
		case <-alive.C:
			text = line{host: "*", kind: kindAlive}.bytes()
		case <-p.ended:
			return
		}
		_, _ = p.stdin.Write(text) // read sees the end, and why
	}
}

func (p *process) watch() {
	const step = 500 * time.Millisecond
	tick, tell := time.NewTicker(step), sync.OnceFunc(func() { close(p.silent) })
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
		case <-p.ended:
			return
		}
		isAnySilent := false
		for _, a := range p.agents {
			isAnySilent = a.age(step) || isAnySilent
		}
		if isAnySilent {
			tell()
		}
	}
}

// stop ends the input, on which the agents end. After patience it ends the launcher, with all that it has started here.
func (p *process) stop(patience time.Duration) {
	_ = p.stdin.Close()
	for _, signal := range []unix.Signal{unix.SIGTERM, unix.SIGKILL} {
		select {
		case <-p.ended:
			return
		case <-time.After(patience):
			_ = unix.Kill(-p.command.Process.Pid, signal)
		}
		patience = p.termLimit
	}
	_ = p.stdout.Close() // which something outside the group may hold
	<-p.ended
}

// awaitAgents returns when each has said hello or is lost, or none has for limit.
func (p *process) awaitAgents(ctx context.Context, limit time.Duration) {
	for _, a := range p.agents {
		select {
		case <-a.settled:
		case <-time.After(limit):
			return
		case <-ctx.Done():
			return
		}
	}
}

func explainExit(who string, status int, said string, hadStarted bool) LostError {
	how := fmt.Sprintf("%s ended with status %d", who, status)
	if status < 0 {
		how = who + " was killed"
	}
	if said != "" {
		how += ": " + said
	}
	switch {
	case hadStarted:
		return LostError{Reason: "it was lost during the run, when " + how}
	case strings.Contains(said, "unknown command") || strings.Contains(said, "krpingd --help"):
		return LostError{Reason: "its krpingd is too old to have the command fabric", NeedsProgram: true}
	case status == 126 || status == 127:
		return LostError{Reason: "it has no krpingd that can be run, at this one's path or on its PATH (" + how + ")", NeedsProgram: true}
	}
	return LostError{Reason: how}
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

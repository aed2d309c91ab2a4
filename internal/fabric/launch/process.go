package launch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/rpc"
)

// A process is one run of ssh or srun, and the agents behind it.
type process struct {
	name    string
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

// usualFolders are searched after PATH, because Slurm gives a Prolog or an Epilog no PATH.
var usualFolders = []string{"/usr/local/bin", "/usr/bin", "/bin", "/opt/slurm/bin"}

// locate returns the path of a program that is not on PATH but in a usual folder. It returns any other name unchanged.
func locate(name string) string {
	if _, err := exec.LookPath(name); err == nil || strings.Contains(name, "/") {
		return name
	}
	for _, folder := range usualFolders {
		if path, err := exec.LookPath(filepath.Join(folder, name)); err == nil {
			return path
		}
	}
	return name
}

func lacksDescriptors(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
}

// notStarted explains why a host has no agent, if its launcher could not be started on this machine.
func notStarted(host, launcher string, err error) Arrival {
	reason := fmt.Sprintf("%s could not be started here: %v", launcher, err)
	switch {
	case errors.Is(err, unix.EMFILE):
		reason += "; raise the limit of open files with ulimit -n"
	case errors.Is(err, unix.ENFILE):
		reason += "; check the limits of open files, which are ulimit -n and the sysctl fs.file-max"
	}
	return Arrival{Host: host, Lost: &rpc.LostError{Server: host, Reason: reason}}
}

// startProcess leaves the process's goroutine with owner. If env is nil, the process inherits this program's environment.
func startProcess(owner *sync.WaitGroup, hosts, words, env []string) (p *process, err error) {
	p = &process{
		name: words[0], command: exec.Command(locate(words[0]), words[1:]...), stream: rpc.NewStream(hosts...),
		agents: make(map[string]*rpc.Client), ended: make(chan struct{}), termLimit: time.Second,
	}
	for _, host := range hosts {
		p.agents[host] = p.stream.Client(host)
	}
	p.stream.Other = func(line []byte) { _, _ = fmt.Fprintf(&p.said, "%s\n", line) }
	p.stream.ExplainExit = func(status int, said string, hadStarted bool) rpc.LostError {
		return explainExit("its agent", status, said, hadStarted)
	}
	p.command.Env, p.command.Stderr, p.command.WaitDelay = env, &p.said, time.Second
	// With a session of its own it gets no Ctrl-C, and cannot stop to ask at the terminal.
	p.command.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: unix.SIGTERM}
	if p.stdin, err = p.command.StdinPipe(); err != nil {
		return nil, err
	}
	if p.stdout, err = p.command.StdoutPipe(); err != nil {
		p.command.Err = err // Start then fails, and closes both ends of the first pipe.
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
		a.Lose(explainExit(p.name, p.command.ProcessState.ExitCode(), p.said.about(host), a.Version() != ""))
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

// mentions reports whether the launcher has said any of the phrases.
func (t *tail) mentions(phrases ...string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(phrases, func(phrase string) bool { return bytes.Contains(t.text, []byte(phrase)) })
}

// about returns srun's line about a host that it could not reach, or else the last line.
// It skips the lines with which salloc ends every job.
func (t *tail) about(host string) (last string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for text := range strings.Lines(string(t.text)) {
		text = fmt.Sprintf("%.300s", strings.TrimSpace(text))
		if strings.Contains(text, "on node "+host+":") {
			return text
		}
		if text != "" && !strings.HasPrefix(text, "salloc: Relinquishing") && !strings.HasSuffix(text, "has been revoked.") {
			last = text
		}
	}
	return last
}

// linesWith returns the lines that start with the prefix.
func (t *tail) linesWith(prefix string) []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(strings.Split(string(t.text), "\n"), func(line string) bool { return !strings.HasPrefix(line, prefix) })
}

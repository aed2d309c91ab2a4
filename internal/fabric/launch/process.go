package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A process is one run of ssh or srun, and the agents behind it.
type process struct {
	name    string
	command *exec.Cmd
	stdin   *os.File
	stdout  io.ReadCloser
	agents  map[string]*rpc.Client
	reports map[string]*report
	stream  *rpc.Stream
	// frames is the input of the agents. It is shut until their scripts have read what is meant for them.
	frames *gate
	said   tail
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
		agents: make(map[string]*rpc.Client), reports: make(map[string]*report), ended: make(chan struct{}), termLimit: time.Second,
	}
	for _, host := range hosts {
		p.agents[host], p.reports[host] = p.stream.Client(host), &report{done: make(chan struct{})}
	}
	p.stream.Other = func(line []byte) {
		if !p.takeReport(string(line)) {
			_, _ = fmt.Fprintf(&p.said, "%s\n", line)
		}
	}
	p.stream.ExplainExit = func(status int, said string, hadStarted bool) rpc.LostError {
		if status == statusCannotRun && !hadStarted {
			return rpc.LostError{Reason: "it lacks this build of krpingd, and " + said, NeedsProgram: true}
		}
		return explainExit("its agent", status, said, hadStarted)
	}
	p.command.Env, p.command.Stderr, p.command.WaitDelay = env, &p.said, time.Second
	// With a session of its own it gets no Ctrl-C, and cannot stop to ask at the terminal.
	p.command.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: unix.SIGTERM}
	input, stdin, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = input.Close() }()
	p.command.Stdin, p.stdin, p.frames = input, stdin, newGate(stdin)
	if p.stdout, err = p.command.StdoutPipe(); err == nil {
		inet.NoteChild()
		err = p.command.Start()
	}
	if err != nil {
		_ = stdin.Close()
		return nil, err
	}
	owner.Go(p.run)
	return p, nil
}

func (p *process) run() {
	if err := p.stream.Run(p.stdout, p.frames); err != nil {
		_, _ = fmt.Fprintln(&p.said, err)
	}
	_ = p.stdout.Close()
	_ = p.command.Wait() // the state tells more
	close(p.ended)
	for host, a := range p.agents {
		a.Lose(explainExit("the launcher "+p.name, p.command.ProcessState.ExitCode(), p.said.about(host), a.Version() != ""))
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// A gate holds back all writes until it is opened or closed.
type gate struct {
	io.WriteCloser
	opened chan struct{}
	open   func()
}

func newGate(to io.WriteCloser) *gate {
	opened := make(chan struct{})
	return &gate{WriteCloser: to, opened: opened, open: sync.OnceFunc(func() { close(opened) })}
}

func (g *gate) Write(data []byte) (int, error) {
	<-g.opened
	return g.WriteCloser.Write(data)
}

func (g *gate) Close() error {
	defer g.open()
	return g.WriteCloser.Close()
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

// await returns when each host's event has come or its agent has settled, or when nothing has happened for limit.
func (p *process) await(ctx context.Context, limit time.Duration, event func(host string) <-chan struct{}) {
	for host, a := range p.agents {
		select {
		case <-event(host):
		case <-a.Settled():
		case <-time.After(limit):
			return
		case <-ctx.Done():
			return
		}
	}
}

// awaitAgents lets the frames through, and waits for the hellos. The agents that have said none by then are lost.
func (p *process) awaitAgents(ctx context.Context, limit time.Duration) {
	p.frames.open()
	p.await(ctx, limit, func(string) <-chan struct{} { return nil })
	for host, a := range p.agents {
		if a.Version() == "" {
			p.giveUp(host, limit)
		}
	}
}

func (p *process) giveUp(host string, waited time.Duration) {
	reason := fmt.Sprintf("%s got no answer from it in %v", p.name, waited)
	if said := p.said.about(host); said != "" {
		reason += ": " + said
	}
	p.agents[host].Lose(rpc.LostError{Reason: reason})
}

// A shell gives these statuses for a program that it cannot run or cannot find. start.sh gives the first if it gives up.
const statusCannotRun, statusNotFound = 126, 127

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
	case status == statusCannotRun || status == statusNotFound:
		return rpc.LostError{Reason: "it has no krpingd of this build, and no shell that could take a copy (" + how + ")", NeedsProgram: true}
	}
	return rpc.LostError{Reason: how}
}

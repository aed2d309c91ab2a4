package launch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/testenv"
)

// The test program is the agent too.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == AgentCommand {
		if os.Getenv("IS_OTHER_BUILD") != "" {
			os.Exit(1)
		}
		return
	}
	if len(os.Args) == 4 && os.Args[1] == AgentCommand {
		_ = rpc.Server{Name: os.Args[3], Handler: rpc.CallerFunc(echo), MaxCalls: 64}.Serve(context.Background(), struct {
			io.ReadCloser
			io.Writer
		}{os.Stdin, os.Stdout})
		return
	}
	testenv.Main(m)
}

func echo(ctx context.Context, method string, request []byte, _ time.Duration) ([]byte, error) {
	switch method {
	case "fail":
		return nil, errors.New("two\nlines")
	case "hang":
		<-ctx.Done()
	case "path":
		path, err := os.Executable()
		return []byte(path), err
	case "die":
		os.Exit(3)
	}
	return request, nil
}

// start runs script in the place of ssh.
func start(t *testing.T, script string) (Arrival, *Launch) {
	l, err := Shell(t.Context(), []string{"a"}, []string{"sh", "-c", script})
	testenv.Must(t, err)
	t.Cleanup(l.Close)
	return <-l.Arrivals, l
}

func TestLongAnswersToManyCallsStayApart(t *testing.T) {
	a, _ := start(t, `printf 'Welcome\r\nno newline'; exec "$@"`)
	var callers sync.WaitGroup
	// An answer is cut into parts of 700 bytes.
	for size := 698; size < 730; size++ {
		callers.Go(func() {
			request := bytes.Repeat(fmt.Append(nil, "é ", size%10), size)
			if answer, err := a.Agent.Call(t.Context(), "echo", request, testenv.Patience); err != nil || !bytes.Equal(answer, request) {
				t.Errorf("%d bytes came back as %d, %v", len(request), len(answer), err)
			}
		})
	}
	callers.Wait()
	_, err := a.Agent.Call(t.Context(), "fail", nil, testenv.Patience)
	testenv.Equal(t, "error", fmt.Sprint(err), `two\x0alines`)
}

func TestAnAgentThatDiesOrHangsIsLost(t *testing.T) {
	for request, limit := range map[string]time.Duration{"die": testenv.Patience, "hang": time.Millisecond} {
		a, _ := start(t, `exec "$@"`)
		_, err := a.Agent.Call(t.Context(), request, nil, limit)
		lost, isLost := errors.AsType[*rpc.LostError](err)
		testenv.Equal(t, "lost", isLost, true)
		testenv.Contains(t, lost.Reason, map[string]string{"die": "status 3", "hang": "stopped answering"}[request])
	}
}

func TestAFailedLoginIsRepeatedOnlyIfThatCanHelp(t *testing.T) {
	const closed = "kex_exchange_identification: Connection closed by remote host"
	for _, c := range []struct {
		said          string
		status, tries int
	}{
		{"because", 127, 3},
		{"because", 1, 3},
		{"because", 255, 1 + otherRetries},
		{closed, 255, 1 + droppedRetries},
		{"a: Permission denied (publickey).", 255, 1},
		{"channel 0: open failed: connect failed: No route to host\n" + closed, 255, 1},
	} {
		log := filepath.Join(t.TempDir(), "log")
		a, _ := start(t, fmt.Sprintf(`echo "$1" >>'%s'; echo '%s' >&2; exit %d`, log, c.said, c.status))
		testenv.Contains(t, a.Lost.Reason, c.said[strings.LastIndex(c.said, "\n")+1:])
		text, err := os.ReadFile(log)
		testenv.Must(t, err)
		testenv.Equal(t, "tries after "+c.said, strings.Count(string(text), "\n"), c.tries)
	}
}

func TestADroppedLoginSucceedsLater(t *testing.T) {
	a, _ := start(t, fmt.Sprintf(`mkdir '%s/tried' 2>/dev/null && exit 255; exec "$@"`, t.TempDir()))
	testenv.Equal(t, "lost", a.Lost, nil)
}

// useSrun makes a script the only srun that can be found. An empty script means that there is no srun.
func useSrun(t *testing.T, script string) {
	folder, before := t.TempDir(), usualFolders
	usualFolders = []string{folder}
	t.Cleanup(func() { usualFolders = before })
	t.Setenv("PATH", "")
	t.Setenv("SLURM_JOB_ID", "1")
	if script != "" {
		testenv.Must(t, os.WriteFile(filepath.Join(folder, "srun"), []byte("#!/bin/sh\n"+script), 0o755))
	}
}

func expectAllLost(t *testing.T, l *Launch, reason string) {
	t.Helper()
	defer l.Close()
	for range 2 {
		a := <-l.Arrivals
		testenv.Equal(t, "host", a.Lost.Server, a.Host)
		testenv.Contains(t, a.Lost.Reason, reason)
	}
}

func TestEveryHostIsLostIfSrunStartsNoAgent(t *testing.T) {
	useSrun(t, "echo 'srun: error: no such partition' >&2; exit 1")
	l, err := Slurm(t.Context(), []string{"a", "b"}, nil)
	testenv.Must(t, err)
	expectAllLost(t, l, "no such partition")
}

func TestAMissingSrunIsAnError(t *testing.T) {
	useSrun(t, "")
	_, err := Slurm(t.Context(), []string{"a", "b"}, nil)
	testenv.Contains(t, fmt.Sprint(err), "cannot run Slurm's srun")
}

func TestALackOfDescriptorsNamesTheLimit(t *testing.T) {
	useSrun(t, "exit 1")
	var limit syscall.Rlimit
	testenv.Must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	testenv.Must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
	defer func() { testenv.Must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
	l, err := Slurm(t.Context(), []string{"a", "b"}, nil)
	testenv.Must(t, err)
	expectAllLost(t, l, "ulimit -n")
	l, err = Shell(t.Context(), []string{"a", "b"}, []string{"/bin/sh"})
	testenv.Must(t, err)
	expectAllLost(t, l, "ulimit -n")
}

func TestOnlyANewJobInheritsRequestsForMemory(t *testing.T) {
	for _, name := range []string{"SLURM_MEM_PER_NODE", "SLURM_PARTITION", "SRUN_CPUS_PER_TASK"} {
		t.Setenv(name, "1")
	}
	for name, want := range map[string]bool{"SALLOC_MEM_PER_NODE": true, "SALLOC_PARTITION": true, "SRUN_CPUS_PER_TASK": false} {
		testenv.Equal(t, name+" for salloc", slices.Contains(jobEnvironment(), name+"=1"), want)
	}
	for name, want := range map[string]bool{"SLURM_MEM_PER_NODE": false, "SLURM_OVERLAP": true, "SRUN_CPUS_PER_TASK": false} {
		testenv.Equal(t, name+" for srun", slices.Contains(stepEnvironment(os.Environ()), name+"=1"), want)
	}
}

func TestALargeClusterGetsSeveralSteps(t *testing.T) {
	useSrun(t, `echo "$2" >&2; exit 1`)
	hosts, err := hostlist.Parse("n[01-20]")
	testenv.Must(t, err)
	l, err := Slurm(t.Context(), hosts, nil)
	testenv.Must(t, err)
	defer l.Close()
	steps := make(map[string]int)
	for range hosts {
		_, nodes, _ := strings.Cut((<-l.Arrivals).Lost.Reason, "--nodelist=")
		steps[nodes]++
	}
	testenv.Equal(t, "the steps", fmt.Sprint(steps), "map[n[01-08]:8 n[09-16]:8 n[17-20]:4]")
}

func TestCloseEndsALauncherThatIgnoresItsInputAndItsSignal(t *testing.T) {
	a, l := start(t, `trap '' TERM; echo "@krpingd a hello 2 1"; sleep 600 & wait`)
	l.Close()
	testenv.Contains(t, a.Agent.Failure().Reason, "killed")
}

func TestAHostWithAnotherBuildRunsACopyThatHasNoName(t *testing.T) {
	folder := t.TempDir()
	a, _ := start(t, fmt.Sprintf(`IS_OTHER_BUILD=1 TMPDIR='%s' exec "$@"`, folder))
	testenv.Equal(t, "lost", a.Lost, nil)
	path, err := a.Agent.Call(t.Context(), "path", nil, testenv.Patience)
	testenv.Must(t, err)
	testenv.Contains(t, string(path), folder)
	left, err := os.ReadDir(folder)
	testenv.Must(t, err)
	testenv.Equal(t, "the files that are left", len(left), 0)
}

func TestAHostWithThisBuildGetsNoCopyAndNeedsNoShell(t *testing.T) {
	own, err := os.Executable()
	testenv.Must(t, err)
	for _, script := range []string{`exec "$@"`, `[ "$1" != /bin/sh ] || exit 127; exec "$@"`} {
		a, _ := start(t, script)
		path, err := a.Agent.Call(t.Context(), "path", nil, testenv.Patience)
		testenv.Must(t, err)
		testenv.Equal(t, "the agent's file", string(path), own)
	}
}

func TestACopyThatIsCutShortIsNotRun(t *testing.T) {
	a, _ := start(t, `dd bs=4096 count=100 2>/dev/null | IS_OTHER_BUILD=1 "$@"`)
	testenv.Contains(t, a.Lost.Reason, "arrived changed or cut short")
	testenv.Equal(t, "needing the program", a.Lost.NeedsProgram, true)
}

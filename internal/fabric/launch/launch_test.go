package launch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/testenv"
)

// The test program is the agent too.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == AgentCommand {
		_ = rpc.Server{Name: os.Args[2], Handler: rpc.CallerFunc(echo), MaxCalls: 64}.Serve(context.Background(), struct {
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
	case "die":
		os.Exit(3)
	}
	return request, nil
}

// start runs script in the place of ssh.
func start(t *testing.T, script string) (Arrival, *Launch) {
	program, err := os.Executable()
	testenv.Must(t, err)
	l, err := Shell(t.Context(), []string{"a"}, []string{"sh", "-c", script}, program)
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

func TestOnlyAHostThatWasReachedIsTriedAgain(t *testing.T) {
	for status, tries := range map[int]int{255: 1, 127: 2, 1: 2} {
		log := filepath.Join(t.TempDir(), "log")
		a, _ := start(t, fmt.Sprintf(`echo "$1" >>'%s'; echo because >&2; exit %d`, log, status))
		testenv.Contains(t, a.Lost.Reason, "because")
		text, err := os.ReadFile(log)
		testenv.Must(t, err)
		testenv.Equal(t, "tries", strings.Count(string(text), "\n"), tries)
	}
}

func TestCloseEndsALauncherThatIgnoresItsInputAndItsSignal(t *testing.T) {
	a, l := start(t, `trap '' TERM; echo "@krpingd a hello 2 1"; sleep 600 & wait`)
	l.Close()
	testenv.Contains(t, a.Agent.Failure().Reason, "killed")
}

func TestAnAgentOfAnotherProtocolNeedsAnUpgrade(t *testing.T) {
	a, _ := start(t, `echo "@krpingd a hello 1 0.1.0"; cat >/dev/null`)
	testenv.Contains(t, a.Lost.Reason, "its krpingd 0.1.0 cannot work with this one")
	testenv.Equal(t, "needing the program", a.Lost.NeedsProgram, true)
}

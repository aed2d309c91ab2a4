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
	"testing/synctest"
	"time"

	"github.com/krpingd/krpingd/internal/testenv"
)

// The test program is the agent too.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == AgentCommand {
		_ = Serve(context.Background(), os.Args[2], os.Stdin, os.Stdout, echo)
		return
	}
	testenv.Main(m)
}

func echo(ctx context.Context, request []byte) ([]byte, error) {
	switch string(request) {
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
	for size := maxPart - 2; size < maxPart+30; size++ {
		callers.Go(func() {
			request := bytes.Repeat(fmt.Append(nil, "é ", size%10), size)
			if answer, err := a.Agent.Call(t.Context(), request, testenv.Patience); err != nil || !bytes.Equal(answer, request) {
				t.Errorf("%d bytes came back as %d, %v", len(request), len(answer), err)
			}
		})
	}
	callers.Wait()
	_, err := a.Agent.Call(t.Context(), []byte("fail"), testenv.Patience)
	testenv.Equal(t, "error", fmt.Sprint(err), `two\x0alines`)
}

func TestAnAgentThatDiesOrHangsIsLost(t *testing.T) {
	for request, limit := range map[string]time.Duration{"die": testenv.Patience, "hang": time.Millisecond} {
		a, _ := start(t, `exec "$@"`)
		_, err := a.Agent.Call(t.Context(), []byte(request), limit)
		lost, isLost := errors.AsType[*LostError](err)
		testenv.Equal(t, "lost", isLost, true)
		testenv.Contains(t, lost.Reason, map[string]string{"die": "status 3", "hang": "stopped answering"}[request])
	}
}

func TestAnAgentThatFallsSilentIsLost(t *testing.T) {
	a := newAgent("a", nil)
	a.receive(line{kind: kindHello, word: protocol, rest: []byte("1")})
	testenv.Equal(t, "silent", a.age(agentSilenceLimit), false)
	a.receive(line{kind: kindAlive})
	testenv.Equal(t, "silent", a.age(agentSilenceLimit), false)
	testenv.Equal(t, "silent", a.age(time.Second), true)
	testenv.Contains(t, a.failure().Reason, "fell silent")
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
	a, l := start(t, `trap '' TERM; echo "@krpingd a hello `+protocol+` 1"; sleep 600 & wait`)
	l.Close()
	testenv.Contains(t, a.Agent.failure().Reason, "killed")
}

func TestAnAgentEndsWhenTheCoordinatorFallsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		in, coordinator := io.Pipe()
		go func() {
			for range 20 {
				time.Sleep(aliveEvery)
				_, _ = coordinator.Write(line{host: "*", kind: kindAlive}.bytes())
			}
		}()
		began := time.Now()
		testenv.Fails(t, Serve(t.Context(), "a", in, io.Discard, echo), errSilence)
		testenv.Equal(t, "life", time.Since(began), 20*aliveEvery+silenceLimit)
	})
}

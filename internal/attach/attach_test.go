package attach

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A chattyJob logs its lines, and then waits to be stopped.
type chattyJob struct{ lines int }

func (chattyJob) Progress() session.Progress { return session.Progress{State: session.Running} }
func (chattyJob) Latency() *session.Latency  { return nil }

func (j chattyJob) Run(ctx context.Context, s *session.Session) error {
	for i := range j.lines {
		s.Log(fmt.Sprint(i))
	}
	<-ctx.Done()
	return context.Cause(ctx)
}

func connect(t *testing.T, lines int) (*rpc.Conn, *session.Table) {
	table := session.NewTable(kmsg.New(kmsg.DefaultSize, nil), session.DefaultLimits())
	server := NewServer(nil, func(user session.User) (rpc.Caller, func()) {
		mux := make(rpc.Mux)
		return mux, ServeSessions(mux, func(c Command, tap session.Tap) (*session.Session, bool, error) {
			return table.Start(session.Spec{Tool: c.Program, User: user, Job: chattyJob{lines}, Tap: tap}), false, nil
		}).Close
	})
	name, err := server.Listen()
	testenv.Must(t, err)
	conn, err := dialSocket(t.Context(), name)
	testenv.Must(t, err)
	t.Cleanup(func() {
		conn.Close()
		server.Close()
		table.Close()
	})
	return conn, table
}

func TestEveryLineArrivesInOrderAndAStopHasItsVerdict(t *testing.T) {
	const lines = 3 * maxUnread
	conn, _ := connect(t, lines)
	ctx, stop := context.WithCancelCause(testenv.Context(t))
	defer stop(nil)
	var got []string
	result, err := Run(ctx, conn, Command{Program: "chat"}, 0, func(out Output) {
		for _, e := range out.Events {
			got = append(got, e.Line)
		}
		if len(got) >= lines {
			stop(errors.New("enough"))
		}
	})
	testenv.Must(t, err)
	testenv.Equal(t, "the state", result.State, session.Stopped)
	testenv.Equal(t, "the lines", len(got), lines+1)
	for i, line := range got[:lines] {
		testenv.Equal(t, "a line", line, fmt.Sprint(i))
	}
	testenv.Contains(t, got[lines], "chat: session 1 stopped", "enough")
}

func TestASessionEndsWithItsConnection(t *testing.T) {
	conn, table := connect(t, 2*maxUnread)
	_, err := StartSession.Call(t.Context(), conn, Command{}, time.Minute)
	testenv.Must(t, err)
	_, err = StartSession.Call(t.Context(), conn, Command{}, time.Minute)
	testenv.Contains(t, fmt.Sprint(err), "has a session already")
	conn.Close()
	<-table.ByID(1).Done()
	testenv.Fails(t, table.ByID(1).Err(), errCommandLeft)
}

func TestOnlyRootThisUserAndTheServiceAreTrusted(t *testing.T) {
	const daemon, wwwData, nobody = 1, 33, 65534
	for uid, want := range map[uint32]bool{0: true, daemon: false, wwwData: false, 4242: false, nobody: false} {
		testenv.Equal(t, fmt.Sprint("trust in user ", uid), isTrusted(uid), want || int(uid) == os.Geteuid())
	}
}

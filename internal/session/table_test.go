package session

import (
	"context"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// waiting is a job that returns its result when it is stopped.
type waiting struct{ Refusal }

func (w waiting) Run(ctx context.Context, _ *Session) error {
	<-ctx.Done()
	return w.Why
}

func TestHistoryIsBoundedAndNamesNeverGoBack(t *testing.T) {
	table := NewTable(kmsg.New(kmsg.DefaultSize, nil), DefaultLimits())
	defer table.Close()
	finish := func(name string) { <-table.Start(Spec{Name: name, Job: Refusal{unix.EINVAL}}).Done() }

	live := table.Start(Spec{Name: "a", Job: waiting{}})
	finish("a")
	for range DefaultLimits().History - 1 {
		finish("b")
	}
	testenv.Equal(t, "the newest a", table.ByName(0, "a").ID(), 2)
	finish("b")

	all := table.All()
	testenv.Equal(t, "the number kept", len(all), DefaultLimits().History+1)
	testenv.Equal(t, "the oldest", [2]uint64{all[0].ID(), all[1].ID()}, [2]uint64{live.ID(), 3})
	testenv.Equal(t, "session 2", table.ByID(2), nil)
	testenv.Equal(t, "the newest a", table.ByName(0, "a"), nil)
}

func TestShutdownIsNeitherAPassNorThePeersFault(t *testing.T) {
	table := NewTable(kmsg.New(kmsg.DefaultSize, nil), DefaultLimits())
	sessions := make(map[*Session]State)
	for result, want := range map[error]State{nil: Stopped, unix.ECONNRESET: Stopped, unix.EBADMSG: Failed} {
		sessions[table.Start(Spec{Job: waiting{Refusal{result}}})] = want
	}
	table.Close()
	for s, want := range sessions {
		testenv.Equal(t, "the state", s.Result().State, want)
	}
	testenv.Fails(t, table.Start(Spec{Job: waiting{}}).Wait(t.Context(), true), unix.ESHUTDOWN)
}

type panicking struct{ Refusal }

func (panicking) Run(context.Context, *Session) error { panic("oops") }

func TestPanicFailsOneSession(t *testing.T) {
	table := NewTable(kmsg.New(kmsg.DefaultSize, nil), DefaultLimits())
	defer table.Close()
	bystander := table.Start(Spec{Job: waiting{}})
	testenv.Fails(t, table.Start(Spec{Job: panicking{}}).Wait(t.Context(), false), unix.EIO, "panic: oops, at table_test.go:")
	bystander.Stop(ErrStopRequested)
	testenv.Must(t, bystander.Wait(t.Context(), false))
}

type panickingFigures struct{ Refusal }

func (panickingFigures) Progress() Progress { panic("oops") }

type panickingObserver struct{}

func (panickingObserver) Started(*Session)  { panic("early") }
func (panickingObserver) Finished(*Session) { panic("late") }

func TestPanicAroundAJobLeavesAVerdict(t *testing.T) {
	table := NewTable(kmsg.New(kmsg.DefaultSize, nil), DefaultLimits())
	defer table.Close()
	testenv.Fails(t, table.Start(Spec{Job: panickingFigures{}}).Wait(t.Context(), false), unix.EIO, "panic: oops")

	table.Observer = panickingObserver{}
	s := table.Start(Spec{Job: Refusal{}})
	testenv.Must(t, s.Wait(t.Context(), false))
	testenv.Contains(t, string(s.Ring.Records()), "panic: early", " passed: ", "panic: late")
}

// stuckFile takes no bytes until it is closed.
type stuckFile chan struct{}

func (f stuckFile) Write(line []byte) (int, error) {
	<-f
	return len(line), nil
}

func TestAStuckLogFileKeepsNoVerdictBack(t *testing.T) {
	file := make(stuckFile)
	queue := kmsg.NewQueue(file)
	log := kmsg.New(kmsg.DefaultSize, kmsg.Stream(queue, kmsg.Text))
	log.UseQueue(queue)
	table := NewTable(log, DefaultLimits())
	for range 3 {
		testenv.Must(t, table.Start(Spec{Job: Refusal{}}).Wait(testenv.Context(t), false))
	}
	close(file)
	testenv.Must(t, log.Close(queue))
}

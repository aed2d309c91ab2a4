package metrics

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A job sends one byte in each iteration, and passes when it is told to finish.
type job struct {
	iterations atomic.Uint64
	finish     chan struct{}
	// onNextRead is called by the next Progress.
	onNextRead atomic.Pointer[func()]
}

func (j *job) Run(ctx context.Context, _ *session.Session) error {
	select {
	case <-j.finish:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (j *job) Progress() session.Progress {
	if hook := j.onNextRead.Swap(nil); hook != nil {
		(*hook)()
	}
	n := j.iterations.Load()
	return session.Progress{State: session.Running, Device: "d0", Iterations: n, Counters: stats.Counters{SendBytes: n}}
}

func (*job) Latency() *session.Latency { return nil }

type fixture struct {
	*Metrics
	t     *testing.T
	table *session.Table
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{Metrics: New(Config{Version: "1", MaxNames: 2}), t: t}
	f.table = session.NewTable(kmsg.New(kmsg.DefaultSize, nil), session.DefaultLimits())
	f.table.Observer = f.Metrics
	t.Cleanup(f.table.Close)
	return f
}

func (f *fixture) start(name string) (*job, *session.Session) {
	j := &job{finish: make(chan struct{})}
	return j, f.table.Start(session.Spec{Tool: "t", Name: name, Job: j})
}

// runSession takes a session from its start to its verdict, and fails the test if that hangs.
func (f *fixture) runSession(name string, iterations uint64) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		j, s := f.start(name)
		for range iterations {
			j.iterations.Add(1)
		}
		close(j.finish)
		<-s.Done()
	}()
	select {
	case <-done:
	case <-testenv.Context(f.t).Done():
		f.t.Error("a session was held up")
	}
}

const (
	sentSeries   = `krpingd_bytes_total{device="d0",op="send",tool="t"} `
	passedSeries = `krpingd_sessions_total{device="d0",outcome="passed",tool="t"} `
)

func TestAScrapeThatCannotSendHoldsUpNoSession(t *testing.T) {
	f := newFixture(t)
	f.runSession("first", 1)
	out := make(chan prometheus.Metric)
	go func() {
		defer close(out)
		collector{f.Metrics}.Collect(out)
	}()
	sessions := 1
	for range out { // each new name adds series, and drops those of an older one
		f.runSession(fmt.Sprint("n", sessions), 1)
		sessions++
	}
	testenv.Contains(t, string(f.Text()), fmt.Sprint(sentSeries, sessions, "\n"), fmt.Sprint(passedSeries, sessions, "\n"))
}

func TestAScrapeThatIsStuckInOneSessionHoldsUpNoOther(t *testing.T) {
	f := newFixture(t)
	stuck, _ := f.start("stuck")
	stuck.iterations.Store(5)
	entered, release, scraped := make(chan struct{}), make(chan struct{}), make(chan []byte)
	stuck.onNextRead.Store(new(func() {
		close(entered)
		<-release
	}))
	go func() { scraped <- f.Text() }()
	<-entered
	f.runSession("other", 2)
	close(release)
	testenv.Contains(t, string(<-scraped), sentSeries+"7\n", `krpingd_session_up{name="stuck"} 1`,
		`krpingd_sessions_live{device="d0",state="running",tool="t"} 1`, passedSeries+"1\n")
}

func TestCountersAreExactAndNeverFallWhileScrapesRace(t *testing.T) {
	const sessions, iterations = 300, 1000
	f := newFixture(t)
	var scrapes sync.WaitGroup
	var ended atomic.Bool
	for range 3 {
		scrapes.Go(func() {
			for last := 0.0; !ended.Load(); {
				_, rest, _ := strings.Cut(string(f.Text()), sentSeries)
				text, _, _ := strings.Cut(rest, "\n")
				sent, _ := strconv.ParseFloat(text, 64)
				if sent < last {
					t.Errorf("the counter fell from %v to %v", last, sent)
				}
				last = sent
			}
		})
	}
	for range sessions {
		f.runSession("same", iterations)
	}
	ended.Store(true)
	scrapes.Wait()
	testenv.Contains(t, string(f.Text()), fmt.Sprint(sentSeries, sessions*iterations, "\n"),
		fmt.Sprint(`krpingd_session_iterations_total{name="same"} `, sessions*iterations, "\n"))
}

func TestFiguresReadBeforeAVerdictAreNotCountedAfterIt(t *testing.T) {
	f := newFixture(t)
	j, s := f.start("")
	j.iterations.Store(3)
	early := s.Progress()
	j.iterations.Store(5)
	close(j.finish)
	<-s.Done()
	f.countOne(s, &early)
	testenv.Contains(t, string(f.Text()), sentSeries+"5\n")
	testenv.Equal(t, "the live sessions", len(f.live), 0)
}

func TestAPanicFailsOnlyItsScrape(t *testing.T) {
	f := newFixture(t)
	j, _ := f.start("")
	j.onNextRead.Store(new(func() { panic("in a job") }))
	_, err := f.registry.Gather()
	testenv.Contains(t, fmt.Sprint(err), "in a job")
	f.runSession("", 1)
	testenv.Contains(t, string(f.Text()), passedSeries+"1\n")
}

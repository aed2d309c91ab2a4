package perftest

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestThePeakIsThatOfTheBestPair(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var marks []loop.Mark
		var now loop.Mark
		for range rapid.IntRange(0, 40).Draw(t, "marks") {
			marks = append(marks, now)
			now.At += time.Duration(rapid.IntRange(1, 5000).Draw(t, "time"))
			now.Started += rapid.Uint64Range(0, 9).Draw(t, "posts")
			now.Completed += rapid.Uint64Range(0, now.Started-now.Completed).Draw(t, "completions")
		}
		best := 0.0
		for i, from := range marks {
			for _, to := range marks[i+1:] {
				best = max(best, (float64(to.Completed)-float64(from.Started))/(to.At-from.At).Seconds())
			}
		}
		if got := peakRate(marks); math.Abs(got-best) > best*1e-9 {
			t.Fatalf("the peak is %v, want %v", got, best)
		}
	})
}

func TestLatencyFormulas(t *testing.T) {
	var sorted []time.Duration
	for n := 1; n <= 202; n++ {
		sorted = append(sorted, time.Duration(n)*2*time.Microsecond)
	}
	testenv.Equal(t, "the figures", fmt.Sprintf("%.2f", summarize(sorted, 2)), "{1.00 202.00 100.50 100.50 57.73 199.00 201.00}")
}

func TestAReportIsShownInThisEndsUnit(t *testing.T) {
	inGigabits := wire.Report{Size: 1 << 20, Iterations: 5, Peak: 16.777216, Average: 8.388608, Mpps: 0.001}
	testenv.Equal(t, "the report", fmt.Sprintf("%.3v", new(args).reportOf(rowOf(inGigabits))), "{1048576 005 2e+03 1e+03 0.001}")
}

func TestOnlyTheTimeBetweenTheMarginsCounts(t *testing.T) {
	tally := tally{from: 10, until: 30}
	tally.begin(100)
	for now := time.Duration(103); now < 140; now += 3 {
		tally.add(now, 1, nil)
	}
	testenv.Equal(t, "the span", tally.all, span{messages: 7, elapsed: 21})
}

func FuzzArgs(f *testing.F) {
	for _, seed := range []string{"write_bw -s4K -Rab host", "send_lat --conn=UD --iters 5 -- x", "atomic_bw -D 9 -f1 -l 4 -Q2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		a, err := parse(strings.Fields(line))
		if err == nil && (a.size < 1 || a.signalEvery(a.size) > a.txDepth || (a.iterations == 0) == (a.seconds == 0)) {
			t.Fatalf("%q is %+v", line, a)
		}
	})
}

func TestWhatAPassivePeerSendsIsNoReport(t *testing.T) {
	pointer := math.Float64frombits(0x7f27aa62d9c0)
	for report, want := range map[wire.Report]bool{
		{Size: 65536, Iterations: 100, Average: 1000, Mpps: 0.016}: true,
		{}:                                 false,
		{Size: 1, Iterations: 1 << 46}:     false,
		{Size: 65536, Iterations: 1 << 46}: false,
		{Size: 65536, Iterations: 100}:     true, // from one with no clock
		{Size: 65536, Iterations: 100, Average: pointer, Mpps: pointer}: false,
	} {
		if got := rowOf(report).isMeasuredAt(65536); got != want {
			t.Errorf("%+v is taken for measured: %v", report, got)
		}
	}
}

package stats

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestPercentiles(t *testing.T) {
	var meter Meter
	for i := 10_000; i > 0; i-- {
		meter.Add(Work{Took: time.Duration(i) * time.Microsecond})
	}
	got := meter.Latency()
	testenv.Equal(t, "the extremes", [2]time.Duration{got.Min, got.Max}, [2]time.Duration{time.Microsecond, 10 * time.Millisecond})
	for want, got := range map[time.Duration]time.Duration{5000_000: got.P50, 9900_000: got.P99, 9990_000: got.P999} {
		if (got - want).Abs() > want/100 {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestTheClockCountsOnlyWhileItRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var meter Meter
		for _, step := range []func(){meter.StopClock, meter.StartClock, meter.StartClock, meter.StopClock, meter.StopClock, meter.StartClock} {
			step()
			time.Sleep(time.Second)
		}
		testenv.Equal(t, "the time", meter.Figures().Elapsed, 3*time.Second)
	})
}

func BenchmarkAddTimes(b *testing.B) {
	var m Meter
	times := make([]time.Duration, 4096)
	for i := range times {
		times[i] = time.Duration(100 + i)
	}
	for b.Loop() {
		m.AddTimes(times)
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*len(times)), "ns/sample")
}

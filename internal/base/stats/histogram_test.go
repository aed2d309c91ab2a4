package stats

import (
	"runtime"
	"testing"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestPercentilesAreThoseOfHdrHistogram(t *testing.T) {
	anyTime := rapid.Custom(func(t *rapid.T) int64 {
		return rapid.Int64Range(1, min(1<<rapid.IntRange(0, 42).Draw(t, "bits"), int64(time.Hour))).Draw(t, "nanoseconds")
	})
	rapid.Check(t, func(t *rapid.T) {
		var own histogram
		reference := hdrhistogram.New(1, int64(time.Hour), 2)
		for _, d := range rapid.SliceOfN(anyTime, 1, 2000).Draw(t, "times") {
			own.record(time.Duration(d))
			_ = reference.RecordValue(d) // it is in range
		}
		at := func(percent float64) time.Duration {
			return min(time.Duration(reference.ValueAtPercentile(percent)), own.max)
		}
		if got, want := own.summarize(), (Latency{own.min, at(50), at(99), at(99.9), own.max}); got != want {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestTimesOutOfRangeAreCounted(t *testing.T) {
	var meter Meter
	meter.AddTimes([]time.Duration{0, 0, 100 * time.Hour})
	testenv.Equal(t, "the summary", meter.Latency(), Latency{0, 0, longestTime, longestTime, 100 * time.Hour})
}

func TestAMeterTakesMemoryOnlyForTheTimesThatItHasSeen(t *testing.T) {
	meters := make([]Meter, 1000)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for i := range meters {
		for took := 20 * time.Microsecond; took < 120*time.Microsecond; took += time.Microsecond {
			meters[i].Add(Work{Took: took})
		}
		meters[i].Latency()
	}
	runtime.ReadMemStats(&after)
	if each := (after.TotalAlloc - before.TotalAlloc) / uint64(len(meters)); each > 4<<10 {
		t.Errorf("the times of three powers of two and their summary took %d bytes", each)
	}
}

func BenchmarkLatency(b *testing.B) {
	var m Meter
	for took := time.Microsecond; took < time.Millisecond; took += time.Microsecond {
		m.Add(Work{Took: took})
	}
	for b.Loop() {
		m.Latency()
	}
}

package stats

import (
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestPercentiles(t *testing.T) {
	var recorder Histogram
	for i := 10_000; i > 0; i-- {
		recorder.Record(time.Duration(i) * time.Microsecond)
	}
	got := recorder.Summary()
	testenv.Equal(t, "the extremes", [2]time.Duration{got.Min, got.Max}, [2]time.Duration{time.Microsecond, 10 * time.Millisecond})
	for want, got := range map[time.Duration]time.Duration{5000_000: got.P50, 9900_000: got.P99, 9990_000: got.P999} {
		if (got - want).Abs() > want/100 {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

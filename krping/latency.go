package krping

import (
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// Latency sums up the times of whole iterations, there and back. Min and Max are exact, and the
// percentiles are within 1%.
type Latency struct {
	Min, P50, P99, P999, Max time.Duration
}

// Latency returns the figures so far, and false if nothing has been timed.
func (t *Test) Latency() (Latency, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.latency.summary(), t.latency.Max > 0
}

// A latencyRecorder makes its histogram on first use. Its Test's lock guards it.
type latencyRecorder struct {
	Latency
	histogram *hdrhistogram.Histogram
}

// With these the histogram takes 32 KiB, so a thousand clients can each have one.
const (
	resolution        = 8 * time.Nanosecond
	longestTime       = time.Hour
	significantDigits = 2
)

func (l *latencyRecorder) record(d time.Duration) {
	if l.histogram == nil {
		l.histogram = hdrhistogram.New(int64(resolution), int64(longestTime), significantDigits)
		l.Min = d
	}
	l.Min, l.Max = min(l.Min, d), max(l.Max, d)
	_ = l.histogram.RecordValue(int64(min(d, longestTime))) // which is in range
}

func (l *latencyRecorder) summary() Latency {
	if l.histogram != nil {
		at := func(percent float64) time.Duration {
			return min(max(time.Duration(l.histogram.ValueAtPercentile(percent)), l.Min), l.Max)
		}
		l.P50, l.P99, l.P999 = at(50), at(99), at(99.9)
	}
	return l.Latency
}

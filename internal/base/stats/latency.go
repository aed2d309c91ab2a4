package stats

import (
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// A Latency has the exact Min and Max, and percentiles within 1%.
type Latency struct {
	Min, P50, P99, P999, Max time.Duration
}

// A Histogram makes its histogram on first use. Its owner guards it.
type Histogram struct {
	summary   Latency
	histogram *hdrhistogram.Histogram
}

// With these the histogram takes 32 KiB, so a thousand clients can each have one.
const (
	resolution        = 8 * time.Nanosecond
	longestTime       = time.Hour
	significantDigits = 2
)

// Record adds one time.
func (l *Histogram) Record(d time.Duration) {
	if l.histogram == nil {
		l.histogram = hdrhistogram.New(int64(resolution), int64(longestTime), significantDigits)
		l.summary.Min = d
	}
	l.summary.Min, l.summary.Max = min(l.summary.Min, d), max(l.summary.Max, d)
	_ = l.histogram.RecordValue(int64(min(d, longestTime))) // which is in range
}

// Summary returns the figures so far, which are zero if nothing has been timed.
func (l *Histogram) Summary() Latency {
	if l.histogram != nil {
		at := func(percent float64) time.Duration {
			return min(max(time.Duration(l.histogram.ValueAtPercentile(percent)), l.summary.Min), l.summary.Max)
		}
		l.summary.P50, l.summary.P99, l.summary.P999 = at(50), at(99), at(99.9)
	}
	return l.summary
}

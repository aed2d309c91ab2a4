package stats

import (
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// A Latency has the exact Min and Max, and percentiles within 1%.
type Latency struct {
	Min, P50, P99, P999, Max time.Duration
}

// Microseconds is the unit in which every tool shows a latency.
func Microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// With these a histogram takes 36 KiB, so a thousand clients can each have one.
const (
	resolution        = time.Nanosecond
	longestTime       = time.Hour
	significantDigits = 2
)

// A histogram makes its buckets on first use.
type histogram struct {
	min, max time.Duration
	buckets  *hdrhistogram.Histogram
}

func (h *histogram) record(d time.Duration) {
	if h.buckets == nil {
		h.buckets = hdrhistogram.New(int64(resolution), int64(longestTime), significantDigits)
		h.min = d
	}
	h.min, h.max = min(h.min, d), max(h.max, d)
	_ = h.buckets.RecordValue(int64(min(d, longestTime))) // which is in range
}

type histogramCopy struct {
	min, max time.Duration
	buckets  *hdrhistogram.Snapshot
}

func (h *histogram) copy() histogramCopy {
	if h.buckets == nil {
		return histogramCopy{}
	}
	return histogramCopy{min: h.min, max: h.max, buckets: h.buckets.Export()}
}

func (c histogramCopy) summarize() Latency {
	if c.buckets == nil {
		return Latency{}
	}
	buckets := hdrhistogram.Import(c.buckets)
	at := func(percent float64) time.Duration {
		return min(max(time.Duration(buckets.ValueAtPercentile(percent)), c.min), c.max)
	}
	return Latency{Min: c.min, P50: at(50), P99: at(99), P999: at(99.9), Max: c.max}
}

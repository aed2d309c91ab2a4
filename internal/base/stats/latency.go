package stats

import "time"

// A Latency has the exact Min and Max, and percentiles within 1%.
type Latency struct {
	Min, P50, P99, P999, Max time.Duration
}

// Microseconds is the unit in which every tool shows a latency.
func Microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

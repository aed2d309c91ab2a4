package krping

import "time"

// Latency sums up the times of whole iterations, there and back. Min and Max are exact, and the
// percentiles are within 1%.
type Latency struct {
	Min, P50, P99, P999, Max time.Duration
}

// Latency returns the figures so far, and false if nothing has been timed.
func (t *Test) Latency() (Latency, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	summary := t.latency.Summary()
	return Latency(summary), summary.Max > 0
}

package stats

// LatencyBuckets are the upper bounds, in seconds, of the histograms for Prometheus. They are finest where NICs are. Queries
// name them, so none is ever taken away.
func LatencyBuckets() []float64 {
	return []float64{
		1e-6, 1.5e-6, 2e-6, 2.5e-6, 3e-6, 4e-6, 5e-6, 7e-6, 1e-5, 1.5e-5, 2e-5, 3e-5, 5e-5,
		1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5,
	}
}

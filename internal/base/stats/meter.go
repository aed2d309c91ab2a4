package stats

import (
	"sync"
	"time"

	"github.com/krpingd/krpingd/verbs"
)

// Work is some work that has completed.
type Work struct {
	Counters   Counters
	Iterations uint64
	// Payload is the bytes that are now known to have arrived, both ways.
	Payload uint64
	// Took, unless 0, is the time of one whole iteration.
	Took time.Duration
	// Elapsed moves the clock on, for a test that keeps its own time.
	Elapsed time.Duration
}

// Figures is all that a test has done so far, apart from its latencies, which cost more to sum up.
type Figures struct {
	Counters            Counters
	Iterations, Payload uint64
	// Elapsed is how long the clock has run.
	Elapsed time.Duration
	// Transport is nil unless the device counts its packets.
	Transport *verbs.PacketCounters
	// HasUncounted says that messages have arrived which are in no figure, as in a warm-up.
	HasUncounted bool
}

// A Meter keeps the figures of one end of a test. Any goroutine may add to it or read it. Its zero
// value is ready for use.
type Meter struct {
	Packets Packets
	// Timed, if set before the test starts, is told the time of each iteration. It must be quick.
	Timed func(took time.Duration)

	mu           sync.Mutex
	figures      Figures
	runningSince time.Time
	runningParts int
	latencies    histogram
}

// Add counts work.
func (m *Meter) Add(w Work) {
	m.mu.Lock()
	m.figures.Counters.Add(w.Counters, 1)
	m.figures.Iterations += w.Iterations
	m.figures.Payload += w.Payload
	m.figures.Elapsed += w.Elapsed
	if w.Took > 0 {
		m.latencies.record(w.Took)
	}
	m.mu.Unlock()
	if w.Took > 0 && m.Timed != nil {
		m.Timed(w.Took)
	}
}

// AddTimes records the times of iterations that Add has counted.
func (m *Meter) AddTimes(times []time.Duration) {
	m.mu.Lock()
	for _, took := range times {
		m.latencies.record(took)
	}
	m.mu.Unlock()
	for i := 0; i < len(times) && m.Timed != nil; i++ {
		m.Timed(times[i])
	}
}

// ForgetTimes starts the latencies anew.
func (m *Meter) ForgetTimes() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latencies = histogram{}
}

// AddCompletion counts one work request of so many bytes.
func (m *Meter) AddCompletion(op verbs.Opcode, length int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.figures.Counters.count(op, uint64(length))
}

// AddTest counts all that another test has done, apart from its time.
func (m *Meter) AddTest(other Figures) {
	m.Packets.Add(other.Transport)
	m.Add(Work{Counters: other.Counters, Iterations: other.Iterations, Payload: other.Payload})
}

// StartClock starts the clock, from where it was stopped. It does nothing to one that runs.
func (m *Meter) StartClock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.runningSince.IsZero() {
		m.runningSince = time.Now()
	}
}

// StopClock stops the clock, if it runs.
func (m *Meter) StopClock() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stopClock()
}

func (m *Meter) stopClock() { m.figures.Elapsed, m.runningSince = m.elapsed(), time.Time{} }

func (m *Meter) elapsed() time.Duration {
	if m.runningSince.IsZero() {
		return m.figures.Elapsed
	}
	return m.figures.Elapsed + time.Since(m.runningSince)
}

// Figures returns the figures so far.
func (m *Meter) Figures() Figures {
	transport := m.Packets.Total()
	m.mu.Lock()
	defer m.mu.Unlock()
	figures := m.figures
	figures.Elapsed, figures.Transport = m.elapsed(), transport
	return figures
}

// Latency sums up the times so far, and is zero if there are none. The test needs the lock for each completion, so
// the lock is held only for one pass over the buckets in use, which takes about a microsecond.
func (m *Meter) Latency() Latency {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.latencies.summarize()
}

// NoteUncounted records that messages have arrived which are in no figure.
func (m *Meter) NoteUncounted() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.figures.HasUncounted = true
}

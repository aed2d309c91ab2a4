package dapl

import (
	"cmp"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
)

// A Meter holds the figures of a session, for any goroutine to change or read.
type Meter struct {
	Packets stats.Packets

	mu       sync.Mutex
	progress session.Progress
	payload  uint64
	latency  stats.Histogram

	elapsed      time.Duration
	runningSince time.Time
}

// Update changes the figures.
func (m *Meter) Update(change func(*session.Progress)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.progress)
}

// StartClock begins, or goes on with, the time that a result counts.
func (m *Meter) StartClock() {
	m.Update(func(*session.Progress) { m.runningSince = cmp.Or(m.runningSince, time.Now()) })
}

// StopClock may be called again, and then does nothing.
func (m *Meter) StopClock() {
	m.Update(func(*session.Progress) {
		if !m.runningSince.IsZero() {
			m.elapsed, m.runningSince = m.elapsed+time.Since(m.runningSince), time.Time{}
		}
	})
}

// A Tally is some work that has completed.
type Tally struct {
	Counters   session.Counters
	Iterations uint64
	// Payload is the bytes that are now known to have arrived, both ways.
	Payload uint64
	// Took, unless 0, is the time of one whole iteration.
	Took time.Duration
}

func (m *Meter) count(t Tally) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.Counters.Add(t.Counters, 1)
	m.progress.Iterations += t.Iterations
	m.payload += t.Payload
	if t.Took > 0 {
		m.latency.Record(t.Took)
	}
}

// Total returns all that has been counted.
func (m *Meter) Total() Tally {
	m.mu.Lock()
	defer m.mu.Unlock()
	return Tally{Counters: m.progress.Counters, Iterations: m.progress.Iterations, Payload: m.payload}
}

// Progress implements [session.Job].
func (m *Meter) Progress() session.Progress {
	m.mu.Lock()
	defer m.mu.Unlock()
	p, elapsed := m.progress, m.elapsed
	if !m.runningSince.IsZero() {
		elapsed += time.Since(m.runningSince)
	}
	p.SetRate(m.payload, elapsed)
	p.Transport = m.Packets.Total()
	p.State = cmp.Or(p.State, session.Connecting)
	if p.Clients != nil {
		p.Clients = new(*p.Clients)
	}
	return p
}

// Latency implements [session.Job].
func (m *Meter) Latency() *session.Latency {
	m.mu.Lock()
	defer m.mu.Unlock()
	return session.NewLatency(m.latency.Summary())
}

package stats

import (
	"time"

	"github.com/krpingd/krpingd/verbs"
)

// A Part is the share of a meter that one connection has, and is for one goroutine. The meter's clock
// runs while that of any part does.
type Part struct {
	// Held keeps all work out of the figures, as in a warm-up.
	Held bool

	whole      *Meter
	iterations uint64
	running    bool
}

// NewPart returns a part that has done nothing.
func (m *Meter) NewPart() *Part { return &Part{whole: m} }

// Iterations counts those of this part alone.
func (p *Part) Iterations() uint64 { return p.iterations }

// Add is as in [Meter].
func (p *Part) Add(w Work) {
	if !p.Held {
		p.iterations += w.Iterations
		p.whole.Add(w)
	} else if w.Payload > 0 {
		p.whole.NoteUncounted()
	}
}

// NoteUncounted is as in [Meter].
func (p *Part) NoteUncounted() { p.whole.NoteUncounted() }

// AddTimes is as in [Meter].
func (p *Part) AddTimes(times []time.Duration) {
	if !p.Held {
		p.whole.AddTimes(times)
	}
}

// AddCompletion is as in [Meter].
func (p *Part) AddCompletion(op verbs.Opcode, length int) {
	if !p.Held {
		p.whole.AddCompletion(op, length)
	}
}

// StartClock is as in [Meter].
func (p *Part) StartClock() {
	if p.Held || p.running {
		return
	}
	m := p.whole
	m.mu.Lock()
	defer m.mu.Unlock()
	p.running = true
	m.runningParts++
	if m.runningParts == 1 {
		m.runningSince = time.Now()
	}
}

// StopClock is as in [Meter].
func (p *Part) StopClock() {
	if !p.running {
		return
	}
	m := p.whole
	m.mu.Lock()
	defer m.mu.Unlock()
	p.running = false
	m.runningParts--
	if m.runningParts == 0 {
		m.stopClock()
	}
}

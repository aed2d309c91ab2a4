// Package kmsg is the daemon's log: a ring that stands in for the kernel's, and a sink that drops
// nothing.
package kmsg

import (
	"io"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/base/escape"
)

// DefaultSize is that of the ring.
const DefaultSize = 4 << 20

// A Sink gets every line, one at a time. session is 0 for a line of the daemon's own.
type Sink func(level zerolog.Level, session uint64, line string) error

// A Log takes lines from any goroutine.
type Log struct {
	// Debug says whether every session traces.
	Debug atomic.Bool
	Ring  *Ring

	mu          sync.Mutex // keeps the ring and the sink in the same order
	sink        Sink
	sinkFailing bool
}

// New returns a log whose ring has size bytes. sink may be nil.
func New(size int, sink Sink) *Log { return &Log{Ring: NewRing(size), sink: sink} }

// Add logs a line, and returns it as it was logged.
func (l *Log) Add(level zerolog.Level, session uint64, line string) string {
	line = escape.Line(line)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.Ring.Add(level, line)
	if l.sink == nil {
		return line
	}
	err := l.sink(level, session, line)
	if err != nil && !l.sinkFailing {
		l.Ring.Add(zerolog.WarnLevel, "krpingd: lines are being lost from the log stream: "+escape.Line(err.Error()))
	}
	l.sinkFailing = err != nil
	return line
}

// Trace adds a debug line of the daemon's own, if debug is on.
func (l *Log) Trace(line string) {
	if l.Debug.Load() {
		l.Add(zerolog.DebugLevel, 0, line)
	}
}

// Close drops the sink, so that no late line reaches it, and closes what it wrote to.
func (l *Log) Close(out io.Closer) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sink = nil
	return out.Close()
}

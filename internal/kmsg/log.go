// Package kmsg is the daemon's log: a ring of the newest lines, like the kernel's, and a sink that
// gets every line in the same order.
//
// A command's sink writes straight to the terminal, and each caller waits for it. A daemon's sink
// only formats the line into a [Queue], so that no session waits for I/O on behalf of another.
package kmsg

import (
	"io"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/base/errno"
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

	queue  *Queue
	losing atomic.Bool

	mu   sync.Mutex // keeps the ring and the sink in the same order
	sink Sink
}

// New returns a log whose ring has size bytes. sink may be nil. Unless the log is given a queue,
// each line has been through the sink when the call that adds it returns, however long that takes.
func New(size int, sink Sink) *Log { return &Log{Ring: NewRing(size), sink: sink} }

// UseQueue tells the log, before its first line, that its sink writes to queue and nowhere else.
func (l *Log) UseQueue(queue *Queue) {
	l.queue = queue
	queue.report = l.reportLoss
}

// Add logs a line, and returns it as it was logged. With a queue it does not wait for the line to be
// written, but it waits for room if the session has many lines there already. The daemon's own
// lines, apart from its trace, are added as by [Log.AddPromptly].
func (l *Log) Add(level zerolog.Level, session uint64, line string) string {
	if session == 0 && level > zerolog.DebugLevel {
		return l.AddPromptly(level, session, line)
	}
	return l.addInTurn(level, session, escape.Line(line))
}

// AddColumns is Add for a session's line that is to keep its tabs.
func (l *Log) AddColumns(session uint64, line string) string {
	return l.addInTurn(zerolog.InfoLevel, session, escape.Columns(line))
}

func (l *Log) addInTurn(level zerolog.Level, session uint64, line string) string {
	var noRoom error
	if l.queue != nil {
		noRoom = l.queue.awaitRoom(session)
	}
	return l.add(level, session, line, noRoom)
}

// AddPromptly is Add for a line that a script may look for as soon as the caller has finished, and
// whose caller must not be held up. It never waits for room in the queue, and then does a [Log.Flush].
func (l *Log) AddPromptly(level zerolog.Level, session uint64, line string) string {
	line = l.add(level, session, escape.Line(line), nil)
	l.Flush()
	return line
}

// Flush returns once the lines so far have been written. If the output is slow or stuck it returns
// within half a second, and they stay in the queue.
func (l *Log) Flush() {
	if l.queue != nil {
		l.queue.flush()
	}
}

// add keeps a line from the sink if there was no room for it.
func (l *Log) add(level zerolog.Level, session uint64, line string, noRoom error) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.Ring.Add(level, line)
	if l.sink == nil {
		return line
	}
	err := noRoom
	if err == nil {
		err = errno.Catch(func() error { return l.sink(level, session, line) })
	}
	if err == nil && l.queue != nil {
		l.queue.charge(session) // whose writer reports how the line fared
	} else {
		l.reportLoss(err)
	}
	return line
}

// reportLoss notes in the ring the first of each run of errors. nil ends a run.
func (l *Log) reportLoss(err error) {
	wasLosing := l.losing.Swap(err != nil)
	if err != nil && !wasLosing {
		l.Ring.Add(zerolog.WarnLevel, "krpingd: lines are being lost from the log stream: "+escape.Line(err.Error()))
	}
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
	l.sink = nil
	l.mu.Unlock()
	return out.Close()
}

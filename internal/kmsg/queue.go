package kmsg

import (
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"
)

const (
	queueLen = 4096
	// patience is how long a full queue holds up the tests before lines are dropped.
	patience = time.Second
)

var errNobodyReads = errors.New("nobody is reading it")

// A Queue writes to a pipe or a terminal from a goroutine of its own. A test that waited for such
// a reader could not be stopped, and its blocked writer could not be killed. Write and Close are
// for one goroutine at a time.
type Queue struct {
	lines   chan []byte
	drained chan struct{}
	stalled bool
	failure atomic.Pointer[error]
}

// NewQueue returns a queue in front of out.
func NewQueue(out io.Writer) *Queue {
	q := &Queue{lines: make(chan []byte, queueLen), drained: make(chan struct{})}
	go func() {
		defer close(q.drained)
		for line := range q.lines {
			if _, err := out.Write(line); err != nil {
				q.failure.Store(&err)
			}
		}
	}()
	return q
}

func (q *Queue) Write(line []byte) (int, error) {
	if err := q.failure.Load(); err != nil {
		return 0, *err
	}
	if q.stalled && len(q.lines) > queueLen/2 {
		return 0, errNobodyReads
	}
	select {
	case q.lines <- slices.Clone(line):
		q.stalled = false
		return len(line), nil
	case <-time.After(patience):
		q.stalled = true
		return 0, errNobodyReads
	}
}

// Close waits for the queued lines, but not for a reader that has stopped.
func (q *Queue) Close() error {
	close(q.lines)
	select {
	case <-q.drained:
		return nil
	case <-time.After(patience):
		return errNobodyReads
	}
}

package kmsg

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// As the backlog of a queue grows, more and more callers are affected.
const (
	// From busyBytes on, a session waits for room if it has sessionLines of its own in the queue.
	busyBytes, sessionLines = 256 << 10, 64
	// From fullBytes on, every session does. The rest is kept for the lines that wait for no room.
	fullBytes = 32 << 20
	// Past maxBytes those are dropped, since the only other choice is to withhold verdicts.
	maxBytes = 48 << 20
)

const (
	// stallTimeout is how long a pipe or a terminal may take nothing before lines are dropped.
	stallTimeout = time.Second
	// flushTimeout is how long a caller waits to see its line written.
	flushTimeout = 500 * time.Millisecond
	// pipeBuf is the most that a pipe takes in one piece, with no other writer's text inside.
	pipeBuf = 4096
)

var (
	errNobodyReads = errors.New("nobody is reading it")
	errQueueFull   = errors.New("it is too far behind")
)

// A Queue writes lines in order from a goroutine of its own, so that a slow disk or reader holds up
// only the sessions that log a lot. They wait for a regular file for as long as it takes. For a
// pipe or a terminal that nobody reads their lines are dropped instead: a test that waited for such
// a reader could not be stopped, and its blocked writer could not be killed.
type Queue struct {
	out      io.Writer
	lossless bool
	// report is told why lines are being lost, and nil once the writer has caught up.
	report func(error)
	wake   chan struct{}
	ended  chan struct{}

	mu      sync.Mutex
	pending []byte
	// added and written are offsets in the stream.
	added, written int64
	// overdue is where the last flush that timed out was waiting.
	overdue   int64
	charges   []charge
	bySession map[uint64]int
	// batchDone is made by the first to wait, and closed when the writer has finished a batch.
	batchDone       chan struct{}
	stalled, closed bool
}

// A charge counts a line against its session until the stream is written up to end.
type charge struct {
	session uint64
	end     int64
}

// NewQueue returns a queue in front of out, for [Log.UseQueue]. The caller must close it.
func NewQueue(out io.Writer) *Queue {
	q := &Queue{
		out: out, lossless: isRegularFile(out), report: func(error) {},
		wake: make(chan struct{}, 1), ended: make(chan struct{}), bySession: make(map[uint64]int),
	}
	go q.run()
	return q
}

func isRegularFile(out io.Writer) bool {
	file, ok := out.(interface{ Stat() (fs.FileInfo, error) })
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode().IsRegular()
}

// Write queues one line, and never blocks.
func (q *Queue) Write(line []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return 0, os.ErrClosed
	}
	if q.backlog()+int64(len(line)) > maxBytes {
		return 0, errQueueFull
	}
	q.pending = append(q.pending, line...)
	q.added += int64(len(line))
	select {
	case q.wake <- struct{}{}:
	default:
	}
	return len(line), nil
}

// Close waits for the queued lines to be written, but only for a second if out is not a regular file.
func (q *Queue) Close() error {
	q.mu.Lock()
	q.closed = true
	close(q.wake)
	q.mu.Unlock()

	var giveUp <-chan time.Time
	if !q.lossless {
		giveUp = time.After(stallTimeout)
	}
	select {
	case <-q.ended:
		return nil
	case <-giveUp:
		return errNobodyReads
	}
}

func (q *Queue) backlog() int64 { return q.added - q.written }

// awaitRoom returns nil once the session may add a line, or why that line is to be dropped.
func (q *Queue) awaitRoom(session uint64) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.closed && !q.hasRoom(session) {
		if q.stalled {
			return errNobodyReads
		}
		before := q.written
		inTime := q.awaitBatch(time.After(stallTimeout))
		q.stalled = !inTime && !q.lossless && q.written == before
	}
	return nil
}

func (q *Queue) hasRoom(session uint64) bool {
	return q.backlog() < busyBytes || q.backlog() < fullBytes && q.bySession[session] < sessionLines
}

// charge counts the line that was just queued against a session, if the sink did queue one.
func (q *Queue) charge(session uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	charged := q.written
	if len(q.charges) > 0 {
		charged = q.charges[len(q.charges)-1].end
	}
	if q.added > charged {
		q.charges = append(q.charges, charge{session: session, end: q.added})
		q.bySession[session]++
	}
}

// flush waits until all that is queued now has been written, or for flushTimeout. After a timeout
// nobody waits until the writer has got that far, or each in turn would pay the same.
func (q *Queue) flush() {
	q.mu.Lock()
	defer q.mu.Unlock()
	end, timeout := q.added, time.After(flushTimeout)
	for q.written < end && q.written >= q.overdue {
		if !q.awaitBatch(timeout) {
			q.overdue = max(q.overdue, end)
			return
		}
	}
}

// awaitBatch releases the lock while it waits, and reports whether a batch ended in time.
func (q *Queue) awaitBatch(timeout <-chan time.Time) bool {
	if q.batchDone == nil {
		q.batchDone = make(chan struct{})
	}
	done := q.batchDone
	q.mu.Unlock()
	defer q.mu.Lock()
	select {
	case <-done:
		return true
	case <-timeout:
		return false
	}
}

// run is the writer. It takes all that is pending as one batch, and wakes the waiters once for it.
func (q *Queue) run() {
	defer close(q.ended)
	for range q.wake {
		q.mu.Lock()
		batch := q.pending
		q.pending = nil
		q.mu.Unlock()

		for len(batch) > 0 {
			piece := firstLines(batch)
			batch = batch[len(piece):]
			q.advance(len(piece), errno.Catch(func() error {
				_, err := q.out.Write(piece)
				return err
			}))
		}

		q.mu.Lock()
		if q.batchDone != nil {
			close(q.batchDone)
			q.batchDone = nil
		}
		q.mu.Unlock()
	}
}

// firstLines returns as many whole lines as fit in pipeBuf, and at least one.
func firstLines(text []byte) []byte {
	end := bytes.LastIndexByte(text[:min(len(text), pipeBuf)], '\n')
	if end < 0 {
		end = bytes.IndexByte(text, '\n')
	}
	if end < 0 {
		return text
	}
	return text[:end+1]
}

// advance accounts for a piece that has been written, or lost to err.
func (q *Queue) advance(size int, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.written += int64(size)
	q.stalled = false
	for len(q.charges) > 0 && q.charges[0].end <= q.written {
		session := q.charges[0].session
		q.charges = q.charges[1:]
		q.bySession[session]--
		if q.bySession[session] == 0 {
			delete(q.bySession, session)
		}
	}
	if err != nil || q.backlog() == 0 {
		q.report(err)
	}
}

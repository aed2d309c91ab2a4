package kmsg

import (
	"bytes"
	"fmt"
	"iter"
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/rs/zerolog"
)

// chunksInRing is how finely a ring drops its old lines.
const chunksInRing = 16

// A Ring keeps the newest lines of a log, up to a number of bytes.
type Ring struct {
	limit int

	mu sync.Mutex
	// Text is only ever appended to a chunk, so it can be read without the lock.
	chunks []chunk
	// Once the ring has had a reader, behind keeps the text of the latest chunks that were dropped, for
	// those who are in the middle of it.
	behind  []chunk
	wasRead bool
	end     position
	// cleared is where a new reader starts.
	cleared position
}

type chunk struct {
	start position
	text  []byte
	marks []mark // of each line
}

type mark struct {
	time  int64 // in Unix microseconds
	level zerolog.Level
}

// A position counts all that a ring was ever given.
type position struct{ bytes, lines int64 }

// NewRing returns an empty ring.
func NewRing(limit int) *Ring { return &Ring{limit: limit} }

// Add appends a line, which has no newline of its own.
func (r *Ring) Add(level zerolog.Level, line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.chunks) == 0 || len(r.chunks[len(r.chunks)-1].text) >= r.limit/chunksInRing {
		r.chunks = append(r.chunks, chunk{start: r.end})
	}
	last := &r.chunks[len(r.chunks)-1]
	last.text = append(append(last.text, line...), '\n')
	last.marks = append(last.marks, mark{time: time.Now().UnixMicro(), level: level})
	r.end = position{bytes: r.end.bytes + int64(len(line)) + 1, lines: r.end.lines + 1}
	for len(r.chunks) > 1 && r.end.bytes-r.chunks[0].start.bytes > int64(r.limit) {
		if r.wasRead {
			r.behind = append(r.behind, chunk{start: r.chunks[0].start, text: r.chunks[0].text})
		}
		r.chunks = slices.Delete(r.chunks, 0, 1)
	}
	for len(r.behind) > 0 && r.end.bytes-r.behind[0].start.bytes-int64(len(r.behind[0].text)) > r.readable() {
		r.behind[0], r.behind = chunk{}, r.behind[1:]
	}
}

// readable is how far behind a reader may fall.
func (r *Ring) readable() int64 { return max(2*int64(r.limit), 64<<10) }

// ClearBefore hides the lines with lower numbers from readers that come later.
func (r *Ring) ClearBefore(line int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if line >= r.end.lines {
		r.cleared = r.end
	}
	for at := range r.lines() {
		if at.lines >= line {
			r.cleared = at.position
			return
		}
	}
}

// Records returns each line as "NUMBER TIME LEVEL TEXT", with the time in Unix microseconds. A notice
// of dropped lines comes first, with the number of the last of them.
func (r *Ring) Records() []byte {
	r.mu.Lock()
	// Formatting takes long enough to delay a test, so it works on a copy.
	frozen := Ring{chunks: slices.Clone(r.chunks), cleared: r.cleared}
	r.mu.Unlock()
	var records []byte
	for at, text := range frozen.lines() {
		if dropped := at.lines - frozen.cleared.lines; records == nil && dropped > 0 {
			records = fmt.Appendf(records, "%d %d %v %s", at.lines-1, at.time, zerolog.WarnLevel, droppedNotice(dropped))
		}
		records = fmt.Appendf(records, "%d %d %v %s", at.lines, at.time, at.level, text)
	}
	return records
}

type lineStart struct {
	position
	mark
}

// lines yields those that are neither dropped nor cleared.
func (r *Ring) lines() iter.Seq2[lineStart, []byte] {
	return func(yield func(lineStart, []byte) bool) {
		for _, c := range r.chunks {
			at := c.start
			for text := range bytes.Lines(c.text) {
				if at.lines >= r.cleared.lines && !yield(lineStart{at, c.marks[at.lines-c.start.lines]}, text) {
					return
				}
				at = position{bytes: at.bytes + int64(len(text)), lines: at.lines + 1}
			}
		}
	}
}

func droppedNotice(lines int64) []byte {
	return fmt.Appendf(nil, "krpingd: %d lines dropped from this log; --log-file keeps them all\n", lines)
}

// extent returns where the lines that have not been dropped start and end.
func (r *Ring) extent() (first, end position) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.chunks) > 0 {
		first = r.chunks[0].start
	}
	return first, r.end
}

// readAt copies some of the text from a position on, or none if that is gone.
func (r *Ring) readAt(into []byte, from int64) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.wasRead = true
	for _, chunks := range [...][]chunk{r.chunks, r.behind} {
		if next := sort.Search(len(chunks), func(i int) bool { return chunks[i].start.bytes > from }); next > 0 {
			c := chunks[next-1]
			return copy(into, c.text[min(from-c.start.bytes, int64(len(c.text))):])
		}
	}
	return 0
}

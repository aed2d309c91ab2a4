package kmsg

import (
	"bytes"
	"fmt"
	"iter"
	"slices"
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
	// Text is only ever appended to a chunk, so views share it without copying.
	chunks []chunk
	end    position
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
		r.chunks = slices.Delete(r.chunks, 0, 1)
	}
}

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

// since returns the text after from, with a notice in place of what has been dropped.
func (r *Ring) since(from position) ([][]byte, position) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var parts [][]byte
	for i, c := range r.chunks {
		if dropped := c.start.lines - from.lines; i == 0 && dropped > 0 {
			parts = append(parts, droppedNotice(dropped))
		}
		if seen := max(from.bytes-c.start.bytes, 0); seen < int64(len(c.text)) {
			parts = append(parts, c.text[seen:])
		}
	}
	return parts, r.end
}

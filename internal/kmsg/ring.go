package kmsg

import (
	"fmt"
	"io"
	"slices"
	"sort"
	"sync"

	"golang.org/x/sys/unix"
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
}

type chunk struct {
	start position
	text  []byte
}

// A position counts all that a ring was ever given.
type position struct{ bytes, lines int64 }

// NewRing returns an empty ring.
func NewRing(limit int) *Ring { return &Ring{limit: limit} }

// Add appends a line, which has no newline of its own.
func (r *Ring) Add(line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.chunks) == 0 || len(r.chunks[len(r.chunks)-1].text) >= r.limit/chunksInRing {
		r.chunks = append(r.chunks, chunk{start: r.end})
	}
	last := &r.chunks[len(r.chunks)-1]
	last.text = append(append(last.text, line...), '\n')
	r.end = position{bytes: r.end.bytes + int64(len(line)) + 1, lines: r.end.lines + 1}
	for len(r.chunks) > 1 && r.end.bytes-r.chunks[0].start.bytes > int64(r.limit) {
		r.chunks = slices.Delete(r.chunks, 0, 1)
	}
}

// since returns the text after from, with a notice in place of what has been dropped.
func (r *Ring) since(from position) ([][]byte, position) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var parts [][]byte
	for i, c := range r.chunks {
		if dropped := c.start.lines - from.lines; i == 0 && dropped > 0 {
			parts = append(parts, fmt.Appendf(nil, "krpingd: %d lines dropped from this log; --log-file keeps them all\n", dropped))
		}
		if seen := max(from.bytes-c.start.bytes, 0); seen < int64(len(c.text)) {
			parts = append(parts, c.text[seen:])
		}
	}
	return parts, r.end
}

// A View is a ring as one reader's file: it starts with what the ring has now, and only grows.
// It is for one goroutine at a time.
type View struct {
	ring  *Ring
	taken position
	spans []span
	size  int64
}

type span struct {
	offset int64
	text   []byte
}

// View returns a new view.
func (r *Ring) View() *View { return &View{ring: r} }

// Size catches up with the ring, and returns the length of the view.
func (v *View) Size() int64 {
	var parts [][]byte
	parts, v.taken = v.ring.since(v.taken)
	for _, text := range parts {
		v.spans = append(v.spans, span{offset: v.size, text: text})
		v.size += int64(len(text))
	}
	for len(v.spans) > 1 && v.size-v.spans[1].offset > 2*int64(v.ring.limit) {
		v.spans = v.spans[1:]
	}
	return v.size
}

// ReadAt gives EPIPE, as /dev/kmsg does, for an offset that is too far behind to be kept.
func (v *View) ReadAt(into []byte, offset int64) (int, error) {
	if offset+int64(len(into)) > v.size {
		v.Size()
	}
	if offset >= v.size {
		return 0, io.EOF
	}
	first := sort.Search(len(v.spans), func(i int) bool { return v.spans[i].offset > offset }) - 1
	if first < 0 {
		return 0, unix.EPIPE
	}
	n := 0
	for _, s := range v.spans[first:] {
		if n += copy(into[n:], s.text[offset+int64(n)-s.offset:]); n == len(into) {
			return n, nil
		}
	}
	return n, io.EOF
}

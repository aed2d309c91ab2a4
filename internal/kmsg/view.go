package kmsg

import (
	"io"
	"sort"

	"golang.org/x/sys/unix"
)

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
func (r *Ring) View() *View {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &View{ring: r, taken: r.cleared}
}

// Size catches up with the ring, and returns the length of the view.
func (v *View) Size() int64 {
	var parts [][]byte
	parts, v.taken = v.ring.since(v.taken)
	for _, text := range parts {
		v.spans = append(v.spans, span{offset: v.size, text: text})
		v.size += int64(len(text))
	}
	kept := max(2*int64(v.ring.limit), 64<<10) // a tiny ring still has a whole line, and a notice
	for len(v.spans) > 1 && v.size-v.spans[1].offset > kept {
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
		n += copy(into[n:], s.text[offset+int64(n)-s.offset:])
		if n == len(into) {
			return n, nil
		}
	}
	return n, io.EOF
}

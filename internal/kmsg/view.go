package kmsg

import (
	"io"
	"sort"

	"golang.org/x/sys/unix"
)

// A View is a ring as one reader's file: it starts with what the ring has now, and only grows. It
// holds none of the ring's text, so an idle one costs nothing. It is for one goroutine at a time.
type View struct {
	ring  *Ring
	taken position
	spans []span
	size  int64
}

// A span is a notice, if lines were dropped before it, and then the ring's text from a position on.
// It ends where the next one starts.
type span struct {
	offset int64
	notice []byte
	from   int64
}

// View returns a new view.
func (r *Ring) View() *View {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &View{ring: r, taken: r.cleared}
}

// Size catches up with the ring, and returns the length of the view.
func (v *View) Size() int64 {
	first, end := v.ring.extent()
	next := span{offset: v.size, from: v.taken.bytes}
	if dropped := first.lines - v.taken.lines; dropped > 0 {
		next.notice, next.from = droppedNotice(dropped), first.bytes
	}
	if next.notice != nil || v.spans == nil {
		v.spans = append(v.spans, next)
	}
	v.size, v.taken = v.size+int64(len(next.notice))+end.bytes-next.from, end
	for len(v.spans) > 1 && end.bytes-v.spans[1].from > v.ring.readable() {
		v.spans = v.spans[1:]
	}
	return v.size
}

// ReadAt gives EPIPE, as /dev/kmsg does, for an offset that is too far behind to be kept.
func (v *View) ReadAt(into []byte, offset int64) (n int, err error) {
	if offset+int64(len(into)) > v.size {
		v.Size()
	}
	for n < len(into) {
		at := offset + int64(n)
		if at >= v.size {
			return n, io.EOF
		}
		copied := v.readSpan(into[n:], at)
		if copied == 0 {
			return n, unix.EPIPE
		}
		n += copied
	}
	return n, nil
}

// readSpan copies from the span that has offset, and returns 0 if its text is gone.
func (v *View) readSpan(into []byte, offset int64) int {
	next, end := sort.Search(len(v.spans), func(i int) bool { return v.spans[i].offset > offset }), v.size
	if next == 0 {
		return 0
	} else if next < len(v.spans) {
		end = v.spans[next].offset
	}
	s := v.spans[next-1]
	within := offset - s.offset - int64(len(s.notice))
	if within < 0 {
		return copy(into, s.notice[offset-s.offset:])
	}
	return v.ring.readAt(into[:min(int64(len(into)), end-offset)], s.from+within)
}

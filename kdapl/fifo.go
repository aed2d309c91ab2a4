package kdapl

// A fifo grows as far as its owner lets it, and then reuses its room.
type fifo[T any] struct {
	slots []T
	head  int
}

func (f *fifo[T]) len() int { return len(f.slots) - f.head }
func (f *fifo[T]) all() []T { return f.slots[f.head:] }

func (f *fifo[T]) push(value T) {
	if len(f.slots) == cap(f.slots) && f.head >= f.len() {
		kept := copy(f.slots, f.all())
		clear(f.slots[kept:])
		f.slots, f.head = f.slots[:kept], 0
	}
	f.slots = append(f.slots, value)
}

func (f *fifo[T]) pop() (oldest T) {
	oldest, f.slots[f.head] = f.slots[f.head], oldest
	f.head++
	if f.len() == 0 {
		f.slots, f.head = f.slots[:0], 0
	}
	return oldest
}

// unpush takes back the last push.
func (f *fifo[T]) unpush() { f.slots = f.slots[:len(f.slots)-1] }

package provider

// A Ring is a first-in first-out queue of fixed capacity. Its slots are reused in place.
type Ring[T any] struct {
	slots      []T
	head, size int
}

// NewRing returns an empty ring.
func NewRing[T any](capacity int) Ring[T] { return Ring[T]{slots: make([]T, capacity)} }

// Grow adds slots until there are capacity of them, and keeps the entries.
func (r *Ring[T]) Grow(capacity int) {
	if capacity > len(r.slots) {
		slots := make([]T, capacity)
		copy(slots[copy(slots, r.slots[r.head:]):], r.slots[:r.head])
		r.slots, r.head = slots, 0
	}
}

// Len is the number of entries.
func (r *Ring[T]) Len() int { return r.size }

// Cap is the number of slots, which At reaches whether or not they are in use.
func (r *Ring[T]) Cap() int { return len(r.slots) }

// Full reports whether there is no room to push.
func (r *Ring[T]) Full() bool { return r.size == len(r.slots) }

// At returns the entry that is i places behind the oldest.
func (r *Ring[T]) At(i int) *T {
	i += r.head
	if i >= len(r.slots) {
		i -= len(r.slots)
	}
	return &r.slots[i]
}

// Push appends a slot, which still holds its last value, for the caller to fill.
func (r *Ring[T]) Push() *T {
	r.size++
	return r.At(r.size - 1)
}

// Pop removes the oldest entry, which stays readable until the next Push.
func (r *Ring[T]) Pop() *T {
	oldest := r.At(0)
	r.head++
	if r.head == len(r.slots) {
		r.head = 0
	}
	r.size--
	return oldest
}

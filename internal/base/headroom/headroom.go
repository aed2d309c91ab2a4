package headroom

import (
	"runtime/debug"
	"runtime/metrics"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// A Place is where an allocation lies.
type Place uint8

// The places.
const (
	OnHeap Place = iota
	// Mapped memory is outside Go's heap, so the garbage collector does not know of it.
	Mapped
)

// A Headroom is the memory that the system lets this process take. A process needs only one. A nil Headroom admits everything.
type Headroom struct {
	limit
	resources []resourceLimit
	// givenGoLimit is the value of GOMEMLIMIT, which is never exceeded.
	givenGoLimit int64

	mu sync.Mutex
	// mapped counts the bytes outside the heap. pending counts the bytes that were admitted and are not yet allocated.
	mapped, pending int64
}

// Measure reads the limits. If a limit is lower than the machine's memory, Measure also makes the garbage collector
// run before garbage can reach that limit.
func Measure() *Headroom {
	resources := resourceLimits()
	h := &Headroom{limit: tightestLimit(resources), resources: resources, givenGoLimit: debug.SetMemoryLimit(-1)}
	h.AddMapped(0)
	return h
}

// Bytes is the amount that the process could take when it was measured.
func (h *Headroom) Bytes() int64 { return h.bytes }

// margin is the part that tests may never take. The rest of the program and the kernel's socket buffers need it.
func (h *Headroom) margin() int64 { return min(h.bytes/4, 1<<30) }

// Admit returns ENOMEM unless the process can take size more bytes, when its tests already have inUse bytes.
// The caller must call allocated when its allocation has succeeded or failed.
func (h *Headroom) Admit(size, inUse int64, place Place) (allocated func(), err error) {
	if h == nil {
		return func() {}, nil
	}
	if most := h.bytes - h.margin(); size > most-inUse {
		return nil, errno.Errorf(unix.ENOMEM, "%d bytes more would exceed the %d that %s leaves for tests, of which %d are in use",
			size, most, h.source, inUse)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.makeRoom(size); err != nil {
		return nil, err
	}
	for _, r := range h.resources {
		left := r.left() - r.reserve/2 - h.pending
		if place == OnHeap {
			left += read(freeHeap) + read(releasedHeap)
		}
		if size > left {
			return nil, r.errTooLittleLeft(size, left)
		}
	}
	h.pending += size
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.pending -= size
	}, nil
}

// goLimit is the most that the Go runtime should hold.
func (h *Headroom) goLimit() int64 { return h.bytes - h.margin()/2 - h.mapped }

// makeRoom collects garbage if it is in the way of size more bytes. It checks what the process really holds, so it
// also notices memory that no test has counted.
func (h *Headroom) makeRoom(size int64) error {
	left := func() int64 { return h.goLimit() - h.pending - read(allOfGo) + read(releasedHeap) }
	if h.source == machineSource || size <= left() {
		return nil
	}
	debug.FreeOSMemory()
	// Some room must be left over, or every request from now on would need a collection.
	if most := left() - h.margin()/4; size > most {
		return h.errTooLittleLeft(size, most)
	}
	return nil
}

// AddMapped records that the memory outside the heap has grown or shrunk, and leaves the rest of the limit to the heap.
func (h *Headroom) AddMapped(change int64) {
	if h == nil || h.source == machineSource {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.mapped += change
	debug.SetMemoryLimit(min(h.goLimit(), h.givenGoLimit))
}

// A goMetric is the name of a number of bytes in package runtime/metrics.
type goMetric string

const (
	allOfGo      goMetric = "/memory/classes/total:bytes"
	freeHeap     goMetric = "/memory/classes/heap/free:bytes"
	releasedHeap goMetric = "/memory/classes/heap/released:bytes"
)

func read(metric goMetric) int64 {
	sample := []metrics.Sample{{Name: string(metric)}}
	metrics.Read(sample)
	return int64(sample[0].Value.Uint64())
}

package guard

import (
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/headroom"
	"github.com/krpingd/krpingd/verbs"
)

// largeBuffer is the size from which the guard maps a software device's buffer itself. On Go's heap, a closed buffer
// would stay until the next collection, and would let as much other garbage pile up. The heap also never gives back its
// share of a resource limit.
const largeBuffer = 128 << 10

func (d *device) Alloc(size int) (verbs.Buffer, error) {
	g, software := d.guard, isSoftware(d.Info())
	place, alloc := headroom.OnHeap, d.Device.Alloc
	if size >= largeBuffer {
		place = headroom.Mapped
	}
	if place == headroom.Mapped && software {
		alloc = mapBuffer
	}
	b := &buffer{device: d, place: place, waitsForQPs: place == headroom.Mapped && software}
	var err error
	b.giveBack, err = g.allocate(size, place, func() (err error) {
		b.Buffer, err = alloc(size)
		if err == nil && place == headroom.Mapped {
			g.room.AddMapped(int64(size))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return b, nil
}

// A buffer counts towards the limit until its memory is freed.
type buffer struct {
	verbs.Buffer
	device      *device
	place       headroom.Place
	waitsForQPs bool
	giveBack    func()
	isClosed    atomic.Bool
}

// Close leaves a mapping in place while the session has a QP open. A software QP may still be sending from the
// buffer, and reading unmapped memory would crash the process.
func (b *buffer) Close() error {
	switch {
	case b.isClosed.Swap(true):
		return errno.New(unix.EINVAL, "the buffer is already closed")
	case b.waitsForQPs && b.device.qps.postpone(func() { _ = b.free() }): // Unmapping a whole mapping cannot fail.
		return nil
	}
	return b.free()
}

func (b *buffer) free() error {
	defer b.giveBack()
	if b.place == headroom.Mapped {
		defer b.device.guard.room.AddMapped(-int64(len(b.Bytes())))
	}
	return b.Buffer.Close()
}

// A mapping is a buffer on pages of its own.
type mapping struct {
	verbs.Buffer // It is nil, and only supplies the method that seals the interface.
	bytes        []byte
}

func mapBuffer(size int) (verbs.Buffer, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("the system refused %d bytes: %w", size, err)
	}
	return &mapping{bytes: bytes}, nil
}

func (m *mapping) Bytes() []byte { return m.bytes }
func (m *mapping) Close() error  { return unix.Munmap(m.bytes) }

// openQPs counts the QPs that a session has open on a device, and keeps the work that must wait until none is open.
type openQPs struct {
	mu        sync.Mutex
	count     int
	postponed []func()
}

// add counts a QP until closed is called.
func (o *openQPs) add() (closed func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.count++
	return sync.OnceFunc(func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.count--
		if o.count == 0 {
			for _, work := range o.postponed {
				work()
			}
			o.postponed = nil
		}
	})
}

// postpone keeps work until the last QP is closed. If no QP is open, it returns false and does not keep the work.
func (o *openQPs) postpone(work func()) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.count > 0 {
		o.postponed = append(o.postponed, work)
	}
	return o.count > 0
}

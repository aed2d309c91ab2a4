package soft

import (
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/spin"
)

// Features are those that this package gives every software provider.
const Features = verbs.FastRegistration | verbs.MemoryWindows | verbs.Invalidation | verbs.SendInvalidation |
	verbs.ReadInvalidation | verbs.LocalDMAKey | verbs.SharedReceiveQueue

const (
	maxQueueDepth  = 32768
	maxCQDepth     = 1 << 20
	maxMessageSize = 1 << 30

	// MaxSGEs is the longest scatter/gather list.
	MaxSGEs = 32
	// MaxReads is the highest IRD and ORD.
	MaxReads = 128
)

// Limits returns the limits that do not depend on the transport.
func Limits() verbs.Limits {
	return verbs.Limits{
		QueueDepth: maxQueueDepth, CQDepth: maxCQDepth, SGEs: MaxSGEs, ReadSGEs: MaxSGEs,
		Reads: MaxReads, MessageSize: maxMessageSize,
	}
}

// Device is embedded in a provider's device. Its zero value is ready for use.
type Device struct {
	seal.Provider
	Reactor Reactor

	lastQP   atomic.Uint32
	spinners spin.Spinners
	// atomics makes the atomic operations of all QPs take turns.
	atomics sync.Mutex
}

// Alloc implements [verbs.Device].
func (*Device) Alloc(size int) (verbs.Buffer, error) {
	if size < 1 {
		return nil, errno.Errorf(unix.EINVAL, "cannot allocate %d bytes", size)
	}
	// Go cannot recover from an allocation that the kernel refuses.
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) == nil && uint64(size)/uint64(machine.Unit) > uint64(machine.Totalram)/2 { //nolint:unconvert // it has 32 bits on some machines
		return nil, errno.Errorf(unix.ENOMEM, "cannot allocate %d bytes, which is over half of the machine's memory", size)
	}
	if err := tryMapping(size); err != nil {
		return nil, fmt.Errorf("the system refused %d bytes: %w", size, err)
	}
	return &buffer{bytes: make([]byte, size)}, nil
}

// tryMapping asks the kernel whether the heap could grow by a large size, as a resource limit may forbid.
func tryMapping(size int) error {
	const large, heapStep = 4 << 20, 64 << 20
	if size < large {
		return nil
	}
	trial, err := unix.Mmap(-1, 0, size+heapStep, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	return unix.Munmap(trial)
}

// A buffer is on the Go heap, where the race detector sees it and a late access cannot crash.
type buffer struct {
	seal.Provider
	bytes []byte
}

func (b *buffer) Bytes() []byte { return b.bytes }
func (*buffer) Close() error    { return nil }

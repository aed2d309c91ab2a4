// Package ibverbs provides the kernel's RDMA devices (InfiniBand, RoCE and iWARP) through
// rdma-core's libibverbs and librdmacm.
//
// It needs cgo, those libraries' headers, and the build tag ibverbs. Without the tag it still
// lists the devices, each with an error that says how to get a build that can use it.
//
// User space has no fast registration and no local DMA key. Windows and invalidation are there if
// the device has type 2 windows.
//
// With the tag, importing this package limits glibc's malloc to one arena (M_ARENA_MAX=1) for the
// whole process, from before main. librdmacm loses track of devices that lie in different arenas.
// Go's own heap is not affected, but other C code that allocates from many threads may be slower.
package ibverbs

import (
	"os"

	"github.com/krpingd/krpingd/verbs"
)

// An Entry is one of the kernel's devices. It has either a Device, or the reason why not.
type Entry struct {
	Name   string
	Device verbs.Device
	Err    error
}

// kernelDevices returns the names of the devices, whether or not user space can reach them.
func kernelDevices() []string {
	entries, _ := os.ReadDir("/sys/class/infiniband") // absent until a driver loads
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

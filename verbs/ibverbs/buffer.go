//go:build ibverbs

package ibverbs

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A buffer is outside Go's heap, on pages of its own, since a device pins whole pages.
type buffer struct {
	seal.Provider
	bytes []byte
	usage provider.Usage
}

func (d *device) Alloc(size int) (verbs.Buffer, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("cannot allocate %d bytes: %w", size, err)
	}
	if d.numaNode >= 0 {
		preferNode(bytes, d.numaNode)
	}
	return &buffer{bytes: bytes}, nil
}

// preferNode asks for pages on a NUMA node, unless the user has set a policy, as numactl does.
func preferNode(bytes []byte, node int) {
	var mode int32
	if _, _, code := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&mode)), 0, 0, 0, 0, 0); code != 0 || mode != unix.MPOL_DEFAULT {
		return
	}
	_ = sysfs.PlaceOnNode(bytes, node, unix.MPOL_PREFERRED) // A node that the process may not use changes nothing.
}

func (b *buffer) Bytes() []byte { return b.bytes }

func (b *buffer) Close() error {
	if err := b.usage.Close("buffer"); err != nil {
		return err
	}
	return unix.Munmap(b.bytes)
}

//go:build ibverbs

package gpu

// #include "driver.h"
import "C"

import (
	"cmp"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A buffer has its staging area outside Go's heap, where it takes no memory until it is touched.
type buffer struct {
	seal.Provider
	device  *device
	address C.uint64_t
	staging []byte
	usage   provider.Usage
}

func (g *device) Alloc(size int) (_ verbs.GPUBuffer, err error) {
	const gpuPage = 64 << 10 // A NIC pins whole pages of the GPU, so no two buffers may share one.
	if size < 1 || uint64(size) > g.info.Memory {
		return nil, errno.Errorf(unix.ENOMEM, "cannot allocate %d bytes on GPU %s, which has %d MiB: give a smaller size or fewer QPs",
			size, g.info.Address, g.info.Memory>>20)
	}
	if err := g.usage.Acquire("GPU"); err != nil {
		return nil, err
	}
	var address C.uint64_t
	b := &buffer{device: g}
	b.staging, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		g.usage.Release()
		return nil, fmt.Errorf("cannot map a staging area of %d bytes: %w", size, err)
	}
	code := C.krp_gpu_alloc(g.handle(), &address, C.size_t((size+gpuPage-1)/gpuPage*gpuPage))
	if err := g.check(code, "allocate %d bytes on GPU %s", size, g.info.Address); err != nil {
		g.usage.Release()
		return nil, cmp.Or(err, unix.Munmap(b.staging))
	}
	b.address = address
	return b, nil
}

func (b *buffer) Bytes() []byte      { return b.staging }
func (b *buffer) GPU() verbs.GPUInfo { return b.device.info }

func (b *buffer) Close() error {
	if err := b.usage.Close("buffer"); err != nil {
		return err
	}
	g := b.device
	defer g.usage.Release()
	return cmp.Or(g.check(C.krp_gpu_free(g.handle(), b.address), "free memory on GPU %s", g.info.Address), unix.Munmap(b.staging))
}

func (b *buffer) Address(part []byte) (uint64, error) {
	offset := provider.AddressOf(part) - provider.AddressOf(b.staging) // It is huge if the part starts too early.
	if size := uintptr(len(b.staging)); offset > size || uintptr(len(part)) > size-offset {
		return 0, errno.New(unix.EINVAL, "those bytes are no part of the GPU's buffer")
	}
	return uint64(b.address) + uint64(offset), nil
}

func (b *buffer) CopyIn(part []byte) error  { return b.copy(part, true) }
func (b *buffer) CopyOut(part []byte) error { return b.copy(part, false) }

func (b *buffer) copy(part []byte, inwards bool) error {
	if len(part) == 0 {
		return nil
	}
	address, err := b.Address(part)
	if err != nil {
		return err
	}
	code := C.krp_gpu_copy(b.device.handle(), C.uint64_t(address), unsafe.Pointer(&part[0]), C.size_t(len(part)), C.bool(inwards))
	return b.device.check(code, "copy %d bytes to or from GPU %s", len(part), b.device.info.Address)
}

func (b *buffer) Export(part []byte) (descriptor int, offset uint64, err error) {
	g := b.device
	if g.info.NoDMABuf != "" {
		return -1, 0, errno.Errorf(unix.EOPNOTSUPP, "DMA-BUF is not supported on this GPU, %s: %s", g.info.Address, g.info.NoDMABuf)
	}
	address, err := b.Address(part)
	if err != nil {
		return -1, 0, err
	}
	fd, at := C.int(-1), C.uint64_t(0)
	code := C.krp_gpu_export(g.handle(), C.uint64_t(address), C.size_t(len(part)), &fd, &at)
	if code != 0 && g.library == ROCm { // The code is HSA's, for which HIP has no name.
		return -1, 0, errno.Errorf(unix.EOPNOTSUPP, "ROCm cannot export a dma-buf from GPU %s (status %#x): "+
			"the kernel needs CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY", g.info.Address, int(code))
	}
	return int(fd), uint64(at), g.check(code, "export a dma-buf from GPU %s", g.info.Address)
}

//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// shiftOf returns what to add to the address of an SGE that has this key. It is 0 for host memory.
func (p *pd) shiftOf(key verbs.Key) uint64 {
	if !p.hasGPU.Load() {
		return 0
	}
	found, _ := p.shifts.Load(key)
	shift, _ := found.(uint64)
	return shift
}

// isOnGPU is true of data that the driver cannot copy into a request, because it would do so with the CPU.
func (p *pd) isOnGPU(list []verbs.SGE) bool {
	for i := range list {
		if p.shiftOf(list[i].Key) != 0 {
			return true
		}
	}
	return false
}

// TakesDMABuf registers a descriptor that does not exist. Only a driver that has dma-buf gets as far as noticing that.
func (p *pd) TakesDMABuf() bool {
	_, err := C.krp_reg_dmabuf(p.c, -1, 0, 1, 0, 0)
	return !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EPROTONOSUPPORT)
}

func (p *pd) RegisterGPU(buffer verbs.GPUBuffer, part []byte, access verbs.Access, mapping verbs.GPUMapping) (verbs.MR, error) {
	if access&verbs.Bindable != 0 {
		return nil, errno.New(unix.EOPNOTSUPP, "no window can be bound to the memory of a GPU")
	}
	address, err := buffer.Address(part)
	if err != nil {
		return nil, err
	}
	return p.register(part, address, access, func() (c *C.struct_ibv_mr, err error) {
		var byDMABuf error
		if mapping != verbs.PeerMemory {
			c, byDMABuf = p.registerDMABuf(buffer, part, address, access)
			err = byDMABuf
		}
		if c == nil && mapping != verbs.DMABuf {
			c, err = p.registerPeerMemory(buffer.GPU(), address, len(part), access)
			if err != nil && byDMABuf != nil {
				err = fmt.Errorf("%w. By dma-buf, %v", err, byDMABuf) //nolint:errorlint // The first error gives the errno.
			}
		}
		if err != nil && errno.Of(err) != unix.ENOMEM {
			err = errno.Tag(err, verbs.ErrNoGPUDirect)
		}
		return c, err
	})
}

func (p *pd) registerDMABuf(buffer verbs.GPUBuffer, part []byte, address uint64, access verbs.Access) (*C.struct_ibv_mr, error) {
	if !p.TakesDMABuf() {
		return nil, errno.Errorf(unix.EOPNOTSUPP, "%s does not support DMA-BUF: that needs Linux 5.12, rdma-core 34 and a driver that has it",
			p.device.info.Name)
	}
	descriptor, offset, err := buffer.Export(part)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(descriptor) }() // The region keeps the dma-buf.
	c, err := C.krp_reg_dmabuf(p.c, C.int(descriptor), C.uint64_t(offset), C.size_t(len(part)), C.uint64_t(address), accessFlags(access))
	if c == nil {
		return nil, withBARHint(p.device.cannot(fmt.Sprintf("register a dma-buf of %d bytes from GPU %s", len(part), buffer.GPU().Address), err))
	}
	return c, nil
}

func (p *pd) registerPeerMemory(gpu verbs.GPUInfo, address uint64, size int, access verbs.Access) (*C.struct_ibv_mr, error) {
	c, err := p.registerAddress(address, size, access)
	switch {
	case err == nil:
		return c, nil
	case !gpu.HasGPUDirect:
		return nil, fmt.Errorf("%w: GPU %s (%s) has no GPUDirect RDMA by design", err, gpu.Address, gpu.Name)
	case errors.Is(err, unix.EFAULT) && gpu.Library == "CUDA":
		return nil, fmt.Errorf("%w: the memory of GPU %s needs a peer-memory module: run sudo modprobe nvidia_peermem", err, gpu.Address)
	case errors.Is(err, unix.EFAULT):
		return nil, fmt.Errorf("%w: the memory of GPU %s needs an amdgpu driver that was built with peer memory", err, gpu.Address)
	}
	return nil, withBARHint(err)
}

func withBARHint(err error) error {
	if errors.Is(err, unix.ENOMEM) {
		return fmt.Errorf("%w; the GPU's BAR1 may be too small for it, which krpingd doctor checks", err)
	}
	return err
}

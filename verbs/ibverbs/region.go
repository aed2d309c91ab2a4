//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

func accessFlags(access verbs.Access) (flags C.uint) {
	for _, pair := range [...]struct {
		right verbs.Access
		flag  C.uint
	}{
		{verbs.LocalWrite, C.IBV_ACCESS_LOCAL_WRITE}, {verbs.RemoteWrite, C.IBV_ACCESS_REMOTE_WRITE},
		{verbs.RemoteRead, C.IBV_ACCESS_REMOTE_READ}, {verbs.Bindable, C.IBV_ACCESS_MW_BIND},
		{verbs.RemoteAtomic, C.IBV_ACCESS_REMOTE_ATOMIC},
		{verbs.RelaxedOrdering, C.IBV_ACCESS_RELAXED_ORDERING}, // which a driver that lacks it ignores
	} {
		if access&pair.right != 0 {
			flags |= pair.flag
		}
	}
	return flags
}

type region struct {
	seal.Provider
	pd     *pd
	c      *C.struct_ibv_mr
	local  verbs.Key
	remote verbs.Remote
}

func (p *pd) Register(memory []byte, access verbs.Access) (verbs.MR, error) {
	address := uint64(provider.AddressOf(memory))
	return p.register(memory, address, access, func() (*C.struct_ibv_mr, error) { return p.registerAddress(address, len(memory), access) })
}

func (p *pd) registerAddress(address uint64, size int, access verbs.Access) (*C.struct_ibv_mr, error) {
	c, err := C.krp_reg_mr(p.c, C.uintptr_t(address), C.size_t(size), accessFlags(access))
	if c == nil {
		return nil, p.device.cannot(fmt.Sprintf("register %d bytes", size), err)
	}
	return c, nil
}

// register makes a region that the device knows at an address, which for a GPU differs from that of memory.
func (p *pd) register(memory []byte, address uint64, access verbs.Access, create func() (*C.struct_ibv_mr, error)) (verbs.MR, error) {
	if err := provider.CheckRegion(memory, access); err != nil {
		return nil, err
	}
	if err := p.usage.Acquire("PD"); err != nil {
		return nil, err
	}
	c, err := create()
	if err != nil {
		p.usage.Release()
		return nil, err
	}
	r := &region{pd: p, c: c, local: verbs.Key(c.lkey), remote: verbs.Remote{Addr: address, Key: verbs.Key(c.rkey)}}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.regions[r.local] = r
	if shift := address - uint64(provider.AddressOf(memory)); shift != 0 {
		p.hasGPU.Store(true)
		p.shifts.Store(r.local, shift)
	}
	return r, nil
}

func (r *region) LocalKey() verbs.Key  { return r.local }
func (r *region) Remote() verbs.Remote { return r.remote }

func (r *region) Close() error {
	p := r.pd
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.regions[r.local] != r {
		return provider.ErrClosed("region")
	}
	// Drivers differ in their errno for the one thing that can be wrong here.
	if err := p.device.destroyed("region", C.ibv_dereg_mr(r.c)); err != nil {
		return errno.Errorf(unix.EBUSY, "a window may still be bound to the region: %v", err)
	}
	delete(p.regions, r.local)
	p.shifts.Delete(r.local)
	p.usage.Release()
	return nil
}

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
	if err := provider.CheckRegion(memory, access); err != nil {
		return nil, err
	}
	if err := p.usage.Acquire("PD"); err != nil {
		return nil, err
	}
	address := provider.AddressOf(memory)
	c, err := C.krp_reg_mr(p.c, C.uintptr_t(address), C.size_t(len(memory)), accessFlags(access))
	if c == nil {
		p.usage.Release()
		return nil, p.device.cannot(fmt.Sprintf("register %d bytes", len(memory)), err)
	}
	r := &region{pd: p, c: c, local: verbs.Key(c.lkey), remote: verbs.Remote{Addr: uint64(address), Key: verbs.Key(c.rkey)}}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.regions[r.local] = r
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
	p.usage.Release()
	return nil
}

//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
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

func (*device) Alloc(size int) (verbs.Buffer, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("cannot allocate %d bytes: %w", size, err)
	}
	return &buffer{bytes: bytes}, nil
}

func (b *buffer) Bytes() []byte { return b.bytes }

func (b *buffer) Close() error {
	if err := b.usage.Close("buffer"); err != nil {
		return err
	}
	return unix.Munmap(b.bytes)
}

type pd struct {
	seal.Provider
	device *device
	c      *C.struct_ibv_pd
	usage  provider.Usage

	// A bind names its window and its region by key, and the library wants them by pointer.
	mu      sync.RWMutex
	regions map[verbs.Key]*region
	windows map[verbs.Key]*window // by the key without its tag
}

func (d *device) CreatePD() (verbs.PD, error) {
	if err := d.acquire(); err != nil {
		return nil, err
	}
	c, err := C.ibv_alloc_pd(d.context)
	if c == nil {
		d.usage.Release()
		return nil, d.cannot("create a PD", err)
	}
	return &pd{device: d, c: c, regions: make(map[verbs.Key]*region), windows: make(map[verbs.Key]*window)}, nil
}

func (p *pd) Close() error {
	if err := p.usage.Close("PD"); err != nil {
		return err
	}
	defer p.device.usage.Release()
	return p.device.destroyed("PD", C.ibv_dealloc_pd(p.c))
}

func (p *pd) CreateFastMR(int) (verbs.KeySlot, error) {
	return nil, p.device.info.Require(verbs.FastRegistration)
}

func (p *pd) LocalDMAKey() (verbs.Key, error) { return 0, p.device.info.Require(verbs.LocalDMAKey) }

func accessFlags(access verbs.Access) (flags C.uint) {
	for _, pair := range [...]struct {
		right verbs.Access
		flag  C.uint
	}{
		{verbs.LocalWrite, C.IBV_ACCESS_LOCAL_WRITE}, {verbs.RemoteWrite, C.IBV_ACCESS_REMOTE_WRITE},
		{verbs.RemoteRead, C.IBV_ACCESS_REMOTE_READ}, {verbs.Bindable, C.IBV_ACCESS_MW_BIND},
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

type window struct {
	seal.Provider
	pd     *pd
	c      *C.struct_ibv_mw // nil once dropped
	key    verbs.Key
	binder atomic.Pointer[qp]
}

func untagged(key verbs.Key) verbs.Key { return key &^ 0xff }

func (p *pd) CreateWindow() (verbs.KeySlot, error) {
	if err := p.device.info.Require(verbs.MemoryWindows); err != nil {
		return nil, err
	}
	if err := p.usage.Acquire("PD"); err != nil {
		return nil, err
	}
	c, err := C.ibv_alloc_mw(p.c, C.IBV_MW_TYPE_2)
	if c == nil {
		p.usage.Release()
		return nil, p.device.cannot("create a window", err)
	}
	w := &window{pd: p, c: c, key: verbs.Key(c.rkey)}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.windows[untagged(w.key)] = w
	return w, nil
}

func (w *window) Key() verbs.Key { return w.key }

func (w *window) Close() error {
	p := w.pd
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.windows[untagged(w.key)] != w {
		return provider.ErrClosed("window")
	}
	delete(p.windows, untagged(w.key))
	defer p.usage.Release()
	if w.c == nil {
		return nil
	}
	return p.device.destroyed("window", C.ibv_dealloc_mw(w.c))
}

// dropWindowsOf frees the windows that q was the last to bind. They can then only be closed.
func (p *pd) dropWindowsOf(q *qp) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.windows {
		if w.binder.Load() == q && w.c != nil && C.ibv_dealloc_mw(w.c) == 0 {
			w.c = nil
		}
	}
}

// prepareBind finds what a bind names. The caller holds the lock for reading until it has posted.
func (p *pd) prepareBind(q *qp, request *verbs.SendRequest, work *C.struct_krp_work) error {
	w, r := p.windows[untagged(request.Remote.Key)], p.regions[request.Local[0].Key]
	if w == nil || w.c == nil || r == nil {
		return errno.New(unix.EINVAL, "a bind must name a window and a region of the QP's PD")
	}
	w.binder.Store(q)
	work.mw, work.mr = C.uintptr_t(uintptr(unsafe.Pointer(w.c))), C.uintptr_t(uintptr(unsafe.Pointer(r.c)))
	work.access = accessFlags(request.Access & (verbs.RemoteRead | verbs.RemoteWrite))
	return nil
}

//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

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

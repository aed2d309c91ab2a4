//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"sync"
	"sync/atomic"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

type pd struct {
	seal.Provider
	device *device
	c      *C.struct_ibv_pd
	usage  provider.Usage

	// A bind names its window and its region by key, and the library wants them by pointer.
	mu      sync.RWMutex
	regions map[verbs.Key]*region
	windows map[verbs.Key]*window // by the key without its tag

	// shifts has, for the key of each region of a GPU, how far the GPU's memory lies from its staging area.
	// hasGPU spares all other PDs the look-up.
	shifts sync.Map
	hasGPU atomic.Bool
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

package guard

import (
	"sync/atomic"

	"github.com/krpingd/krpingd/internal/base/headroom"
	"github.com/krpingd/krpingd/verbs"
)

// WrapGPU returns a GPU whose buffers count towards the limit on memory, since each has a staging area in host memory.
// It passes on the results of a function that opens a GPU.
func (g *Guard) WrapGPU(inner verbs.GPU, err error) (verbs.GPU, error) {
	if g == nil || err != nil {
		return inner, err
	}
	return &gpu{GPU: inner, guard: g}, nil
}

type gpu struct {
	verbs.GPU
	guard *Guard
}

func (g *gpu) Alloc(size int) (verbs.GPUBuffer, error) {
	if uint64(size) > g.Info().Memory { // The GPU's own refusal says more.
		return g.GPU.Alloc(size)
	}
	b := new(gpuBuffer)
	var err error
	b.giveBack, err = g.guard.allocate(size, headroom.Mapped, func() (err error) {
		b.GPUBuffer, err = g.GPU.Alloc(size)
		return err
	})
	if err != nil {
		return nil, err
	}
	return b, nil
}

type gpuBuffer struct {
	verbs.GPUBuffer
	giveBack func()
	isClosed atomic.Bool
}

func (b *gpuBuffer) Close() error {
	err := b.GPUBuffer.Close()
	if !b.isClosed.Swap(true) {
		b.giveBack()
	}
	return err
}

//go:build ibverbs && lab

package gpu_test

// These tests need a GPU and no NIC. They run on the stand-ins of the model lab, and on a real GPU.

import (
	"bytes"
	"runtime"
	"runtime/debug"
	"strconv"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/gpu"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func firstGPU(t *testing.T) verbs.GPU {
	g, err := gpu.Choose("0", "")
	if err != nil {
		testenv.Lacks(t, "a GPU: "+err.Error())
	}
	testenv.CloseLater(t, g)
	return g
}

func allocate(t *testing.T, g verbs.GPU, size int) verbs.GPUBuffer {
	b, err := g.Alloc(size)
	testenv.Must(t, err)
	testenv.CloseLater(t, b)
	return b
}

func TestDataGoesInAndOutFromAnyThread(t *testing.T) {
	g := firstGPU(t)
	var users sync.WaitGroup
	for user := range 8 {
		b := allocate(t, g, 100_001)
		users.Go(func() {
			runtime.LockOSThread() // The thread ends with the goroutine, so each user has a thread that has no context yet.
			all := b.Bytes()
			want := make([]byte, len(all))
			for i := 4097; i < 9000; i++ {
				want[i] = byte(i + user)
			}
			copy(all, want)
			err := b.CopyIn(all[4097:9000])
			copy(all, bytes.Repeat([]byte{0xff}, len(all)))
			if err != nil || b.CopyOut(all) != nil || !bytes.Equal(all, want) {
				t.Errorf("user %d did not get its data back among zeros (%v)", user, err)
			}
		})
	}
	users.Wait()
}

func TestTheCPUCannotTouchTheMemory(t *testing.T) {
	b := allocate(t, firstGPU(t), 1)
	address, err := b.Address(b.Bytes())
	testenv.Must(t, err)
	if b.GPU().Library != string(gpu.CUDA) {
		t.Skip("ROCm may map the memory through a large BAR")
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { testenv.Equal(t, "the access has faulted", recover() != nil, true) }()
	t.Log(**(**byte)(unsafe.Pointer(&address)))
}

func TestAnyPartCanBeExported(t *testing.T) {
	g := firstGPU(t)
	b := allocate(t, g, 20_000)
	descriptor, offset, err := b.Export(b.Bytes()[5000:5001])
	if g.Info().NoDMABuf != "" {
		testenv.Fails(t, err, unix.EOPNOTSUPP, g.Info().NoDMABuf)
		return
	}
	testenv.Must(t, err)
	testenv.Must(t, unix.Close(descriptor))
	testenv.Equal(t, "the place in the page", offset%uint64(unix.Getpagesize()), 5000%uint64(unix.Getpagesize()))
}

func TestAGPUIsFoundByItsNumberAndByItsAddress(t *testing.T) {
	all, err := gpu.List(gpu.Library(firstGPU(t).Info().Library))
	testenv.Must(t, err)
	for _, info := range all {
		for _, name := range []string{strconv.Itoa(info.Index), info.Address, "0000" + info.Address} {
			g, err := gpu.Choose(name, "")
			testenv.Must(t, err)
			testenv.Equal(t, name, g.Info(), info)
			testenv.Must(t, g.Close())
		}
	}
	_, err = gpu.Choose("99", "")
	testenv.Fails(t, err, unix.ENODEV, all[0].Address)
}

func TestMistakesAreRefused(t *testing.T) {
	g := firstGPU(t)
	_, err := g.Alloc(int(g.Info().Memory) + 1)
	testenv.Fails(t, err, unix.ENOMEM, "smaller size")
	b := allocate(t, g, 64)
	testenv.Fails(t, b.CopyIn(make([]byte, 1)), unix.EINVAL, "no part")
	testenv.Fails(t, g.Close(), unix.EBUSY)

	pd, err := iwarp.New(iwarp.Config{}).CreatePD()
	testenv.Must(t, err)
	testenv.CloseLater(t, pd)
	_, err = pd.RegisterGPU(b, b.Bytes(), verbs.LocalWrite, verbs.AnyMapping)
	testenv.Fails(t, err, unix.EOPNOTSUPP, "software")
}

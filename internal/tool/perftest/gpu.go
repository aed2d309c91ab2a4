package perftest

// perftest's flags for GPU memory. They choose between peer memory and dma-buf, and nothing falls back.

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/gpu"
)

// gpuFlags is zero for a test on host memory.
type gpuFlags struct {
	library gpu.Library
	// gpuName is a number or a PCI address.
	gpuName    string
	usesDMABuf bool
}

// flagOf returns the flag that chooses a GPU of that library.
func flagOf(library gpu.Library) string { return "--use_" + strings.ToLower(string(library)) }

func (g *gpuFlags) setNumber(library gpu.Library) func(string) error {
	return func(text string) error {
		var number int
		err := cmdline.Number(&number, 0, math.MaxInt32)(text)
		g.library, g.gpuName = library, strconv.Itoa(number)
		return err
	}
}

func (g *gpuFlags) setBusID(text string) error {
	if sysfs.PCIAddress(text) == "" {
		return errors.New("give a PCI address, such as 0000:1b:00.0")
	}
	g.library, g.gpuName = gpu.CUDA, text
	return nil
}

// setDMABuf must follow the flag that chooses the GPU, as it must in perftest.
func (g *gpuFlags) setDMABuf(library gpu.Library) func(string) error {
	return func(string) error {
		if g.library != library {
			return fmt.Errorf("%s DMA-BUF cannot be used without %[1]s: give %s=N before it", library, flagOf(library))
		}
		g.usesDMABuf = true
		return nil
	}
}

func (a *args) checkGPU() error {
	switch {
	case a.library == "":
	case a.echoes() && !a.usesReceives():
		return errors.New("the CPU cannot poll the memory of a GPU, so ib_write_lat needs --write_with_imm there")
	case a.inline > 0 && a.inline >= a.sizes()[0]:
		return errors.New("the CPU copies inline messages, so -I must be below the size with the memory of a GPU")
	case a.hugePages:
		return errors.New("--use_hugepages is for host memory, and does not go with the memory of a GPU")
	}
	return nil
}

// openGPU comes before the test meets its peer, so that a wrong GPU is refused at once. The scope closes the GPU.
func (j *job) openGPU(scope *harness.Scope) (err error) {
	a := &j.args
	if a.library == "" {
		return nil
	}
	if j.gpu, err = j.Guard.WrapGPU(gpu.Open(a.library, a.gpuName)); err != nil {
		return fmt.Errorf("cannot do %s with GPU %s: %w", flagOf(a.library), a.gpuName, err)
	}
	info := j.gpu.Info()
	scope.Add(func() error {
		if a.library == gpu.CUDA {
			j.printf("destroying current CUDA Ctx")
		}
		return j.gpu.Close()
	})
	if a.usesDMABuf && info.NoDMABuf != "" {
		return errno.Errorf(unix.EOPNOTSUPP, "DMA-BUF is not supported on this GPU, %s: %s", info.Address, info.NoDMABuf)
	}
	j.printGPU(info)
	return nil
}

// busOf returns the bus and the device of a PCI address, as in 1B:00.
func busOf(address string) string {
	_, rest, _ := strings.Cut(address, ":")
	busAndDevice, _, _ := strings.Cut(rest, ".")
	return strings.ToUpper(busAndDevice)
}

func (j *job) printGPU(info verbs.GPUInfo) {
	a := &j.args
	if a.library == gpu.ROCm {
		bus, _, _ := strings.Cut(busOf(info.Address), ":")
		j.printf("Using ROCm Device with ID: %d, Name: %s, PCI Bus ID: 0x%s, GCN Arch: unknown", info.Index, info.Name, strings.ToLower(bus))
		return
	}
	if a.given["--use_cuda_bus_id"] {
		j.printf("Got PCIe address of: %s", a.gpuName)
	}
	if a.inline == unset && a.echoes() {
		j.printf("Perftest doesn't supports device memory tests with inline messages: inline size set to 0")
	}
	if a.given["--use_cuda_bus_id"] {
		j.printf("initializing CUDA\nFinding PCIe BUS %s\nPicking GPU number %d", a.gpuName, info.Index)
	}
	j.printf("initializing CUDA\nListing all CUDA devices in system:")
	all, _ := gpu.List(gpu.CUDA) // It has just worked.
	for _, other := range all {
		j.printf("CUDA device %d: PCIe address is %s", other.Index, busOf(other.Address))
	}
	j.printf("\nPicking device No. %d\n[pid = %d, dev = %[1]d] device name = [%[3]s]\ncreating CUDA Ctx\nmaking it the current CUDA Ctx",
		info.Index, os.Getpid(), info.Name)
}

// allocateOnGPU returns the staging area of the test's data.
func (t *test) allocateOnGPU(size int) ([]byte, error) {
	t.gpuMemory = &harness.GPUMemory{GPU: t.gpu, Mapping: verbs.PeerMemory}
	memory, err := t.gpuMemory.Alloc(&t.scope, size)
	if err != nil {
		return nil, err
	}
	address, _ := t.gpuMemory.BufferOf(memory).Address(memory) // The part is the whole buffer.
	if t.usesDMABuf {
		t.gpuMemory.Mapping = verbs.DMABuf
	}
	if t.library == gpu.ROCm {
		t.printf("allocated %d bytes of GPU buffer at %#x", size, address)
		return memory, nil
	}
	t.printf("CUDA device integrated: 0")
	if t.usesDMABuf {
		t.printf("using DMA-BUF for GPU buffer address at %#x aligned at %#x with aligned size %d", address, address&^uint64(t.page-1), roundUp(size, t.page))
	}
	t.printf("allocated GPU buffer of a %d address at %#x for type CUDA_MEM_DEVICE", size, address)
	t.scope.Add(func() error {
		t.printf("deallocating GPU buffer %016x", address)
		return nil
	})
	return memory, nil
}

// explainRegistration adds perftest's own words, which scripts look for, and the flag that chooses the other way.
func (t *test) explainRegistration(err error) error {
	if !errors.Is(err, verbs.ErrNoGPUDirect) {
		return err
	}
	t.session.Warn(fmt.Sprint("Couldn't allocate MR with error=", int(errno.Of(err))))
	flag := flagOf(t.library) + "_dmabuf"
	switch {
	case t.usesDMABuf && !t.pd.TakesDMABuf():
		t.session.Warn("OFED stack does not support DMA-BUF")
		return fmt.Errorf("%w; to use peer memory, leave out %s", err, flag)
	case !t.usesDMABuf && t.pd.TakesDMABuf() && t.gpu.Info().NoDMABuf == "":
		return fmt.Errorf("%w, or give %s", err, flag)
	}
	return err
}

//go:build ibverbs

package gpu

// #cgo LDFLAGS: -ldl
// #include <stdlib.h>
// #include "driver.h"
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A driver is a library that has been loaded.
type driver struct {
	library Library
	c       *C.struct_krp_driver
}

var drivers = map[Library]func() (driver, error){
	CUDA: sync.OnceValues(func() (driver, error) {
		return load(CUDA, "install NVIDIA's driver or, in a container, give the container its GPUs")
	}),
	ROCm: sync.OnceValues(func() (driver, error) { return load(ROCm, "install ROCm's HIP runtime") }),
}

func load(library Library, cure string) (driver, error) {
	d := driver{library, (*C.struct_krp_driver)(C.calloc(1, C.sizeof_struct_krp_driver))}
	if failure := C.krp_load_driver(d.c, library == CUDA); failure != nil {
		return d, errno.Tag(errno.Errorf(unix.ENODEV, "%s cannot be loaded (%s): %s", library, C.GoString(failure), cure), ErrNoLibrary)
	}
	return d, nil
}

// These codes are the same in CUDA and in HIP, except that only CUDA has the last three.
const (
	outOfMemory, insufficientDriver, noDevice   = 2, 35, 100
	deviceUnavailable, notReady, driverMismatch = 46, 802, 803
)

// check returns nil for the code 0.
func (d driver) check(code C.int, format string, args ...any) error {
	if code == 0 {
		return nil
	}
	known := map[C.int]struct {
		errno unix.Errno
		cure  string
	}{
		outOfMemory:        {unix.ENOMEM, ": the GPU has too little free memory, perhaps because a job is using it"},
		deviceUnavailable:  {unix.EAGAIN, ": another process has the GPU to itself"},
		insufficientDriver: {unix.ENODEV, ": the kernel's GPU driver is too old for the library, so upgrade it"},
		driverMismatch:     {unix.ENODEV, ": the kernel's GPU driver and the library differ in version, so reboot or reinstall the driver"},
		noDevice:           {unix.ENODEV, ": this process may use no GPU, so check CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and Slurm's --gres"},
		notReady:           {unix.ENODEV, ": start nvidia-fabricmanager"},
	}[code]
	return errno.Errorf(cmp.Or(known.errno, unix.EIO), "%s cannot %s (%s)%s",
		d.library, fmt.Sprintf(format, args...), C.GoString(C.krp_gpu_error_name(d.c, code)), known.cure)
}

func list(library Library) (all []verbs.GPUInfo, _ error) {
	d, err := drivers[library]()
	if err != nil {
		return nil, err
	}
	var version, count C.int
	if err := d.check(C.krp_gpu_start(d.c, &version, &count), "start"); err != nil {
		return nil, err
	}
	for index := range count {
		var c C.struct_krp_gpu_info
		if err := d.check(C.krp_gpu_describe(d.c, index, &c), "describe GPU %d", index); err != nil {
			return nil, err
		}
		info := verbs.GPUInfo{
			Index: int(index), Address: sysfs.PCIAddress(C.GoString(&c.address[0])), Name: C.GoString(&c.name[0]), Library: string(library),
			Memory: uint64(c.memory), HasGPUDirect: c.has_gpudirect != 0 || c.has_dmabuf != 0,
		}
		if c.has_dmabuf == 0 {
			info.NoDMABuf = d.whyNoDMABuf(int(version))
		}
		all = append(all, info)
	}
	return all, nil
}

func (d driver) whyNoDMABuf(version int) string {
	const firstWithDMABuf = 11070
	switch {
	case d.library == ROCm:
		return "this ROCm is too old for it, so upgrade to ROCm 5.6 or later"
	case version < firstWithDMABuf:
		return fmt.Sprintf("the driver has CUDA %d.%d and it needs 11.7, so upgrade the driver", version/1000, version%1000/10)
	}
	return "it needs a data-centre GPU and NVIDIA's open kernel modules"
}

// A device is a GPU that is open.
type device struct {
	seal.Provider
	driver
	info  verbs.GPUInfo
	gpu   C.struct_krp_gpu
	usage provider.Usage
}

func open(info verbs.GPUInfo) (verbs.GPU, error) {
	d, _ := drivers[Library(info.Library)]() // It has listed the GPU.
	g := &device{driver: d, info: info, gpu: C.struct_krp_gpu{driver: d.c}}
	handle := g.gpu
	if err := d.check(C.krp_gpu_open(&handle, C.int(info.Index)), "open GPU %s", info.Address); err != nil {
		return nil, err
	}
	g.gpu = handle
	scatter.count(1)
	return g, nil
}

func (g *device) Info() verbs.GPUInfo { return g.info }

// handle returns a copy for C, which must not get a pointer into an object that has Go pointers.
func (g *device) handle() *C.struct_krp_gpu { return new(g.gpu) }

func (g *device) Close() error {
	if err := g.usage.Close("GPU"); err != nil {
		return err
	}
	scatter.count(-1)
	return g.check(C.krp_gpu_close(g.handle()), "close GPU %s", g.info.Address)
}

// scatter keeps mlx5 from placing small receives with the CPU while any GPU is open. driver.c has the reason.
var scatter scatterSetting

type scatterSetting struct {
	mu       sync.Mutex
	open     int
	original string
}

func (s *scatterSetting) count(change int) {
	const name = "MLX5_SCATTER_TO_CQE"
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == 0 {
		s.original = cmp.Or(os.Getenv(name), "1")
	}
	s.open += change
	value := "0"
	if s.open == 0 {
		value = s.original
	}
	_ = os.Setenv(name, value) // The name is valid.
}

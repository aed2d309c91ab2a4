package gpu

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
)

// A Library is the software of one vendor's GPUs.
type Library string

// The libraries.
const (
	CUDA Library = "CUDA"
	ROCm Library = "ROCm"
)

// ErrNoLibrary matches the error for a host that has GPUs, and lacks their library.
var ErrNoLibrary = errors.New("the GPU's library cannot be loaded")

// LibraryOf returns the library that drives a GPU.
func LibraryOf(g sysfs.GPU) Library {
	if g.IsNVIDIA {
		return CUDA
	}
	return ROCm
}

// List describes the GPUs that a library shows to this process. It takes none of their memory.
func List(library Library) ([]verbs.GPUInfo, error) {
	if !slices.ContainsFunc(sysfs.GPUs(), func(g sysfs.GPU) bool { return LibraryOf(g) == library }) {
		return nil, errno.Errorf(unix.ENODEV, "this host has no GPU for %s on its PCI bus", library)
	}
	return list(library)
}

// Open opens a GPU of one library, by its number or by its PCI address.
func Open(library Library, name string) (verbs.GPU, error) {
	all, err := List(library)
	if err != nil {
		return nil, err
	}
	var known []string
	for _, info := range all {
		if name == strconv.Itoa(info.Index) || sysfs.PCIAddress(name) == info.Address {
			return open(info)
		}
		known = append(known, fmt.Sprintf("%d (%s)", info.Index, info.Address))
	}
	return nil, errno.Errorf(unix.ENODEV, "No such device ID (%s) exists in system: %s shows the GPUs %s", name, library, strings.Join(known, ", "))
}

// Near is the name for [Choose] of the GPU that is nearest to the NIC.
const Near = "near"

// Choose opens the GPU that has that number or that PCI address, or the GPU that is nearest to an RDMA device.
func Choose(name, device string) (verbs.GPU, error) {
	all := sysfs.GPUs()
	if len(all) == 0 {
		return nil, errno.New(unix.ENODEV, "this host has no NVIDIA or AMD GPU on its PCI bus")
	}
	if name == Near {
		name = sysfs.Device(device).NearestGPU(all).Address
	}
	// A number is that of CUDA, unless the host has only AMD GPUs.
	i := slices.IndexFunc(all, func(g sysfs.GPU) bool { return g.Address == sysfs.PCIAddress(name) })
	if i < 0 {
		i = max(slices.IndexFunc(all, func(g sysfs.GPU) bool { return g.IsNVIDIA }), 0)
	}
	return Open(LibraryOf(all[i]), name)
}

package host

// This file describes the inside of a host: where its NICs and its GPUs are, and what lies between them.

import (
	"errors"
	"slices"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/gpu"
)

// An Inside has the NICs, the GPUs and the NUMA nodes of a host.
type Inside struct {
	NICs []NICPlace
	GPUs []GPU `json:",omitempty"`
	// Nodes is empty if the kernel has no NUMA.
	Nodes []int `json:",omitempty"`
}

// A NICPlace is where one RDMA device is.
type NICPlace struct {
	Device string
	sysfs.Slot
	IOMMU string `json:",omitempty"`
	// The fields below are set only if the host has a GPU.
	TakesDMABuf bool `json:",omitempty"`
	// Nearest is the address of its nearest GPU.
	Nearest string `json:",omitempty"`
	// Redirecting has the bridges on the way to that GPU that have ACS on. IsACSKnown is false if some could not be read.
	Redirecting []string `json:",omitempty"`
	IsACSKnown  bool     `json:",omitempty"`
}

// A GPU is one on the PCI bus.
type GPU struct {
	sysfs.GPU
	HasPeerMemory bool
	// Info is zero unless the library shows the GPU. Hidden then says why not, and LacksLibrary says that there is no library at all.
	Info         verbs.GPUInfo `json:",omitzero"`
	Hidden       string        `json:",omitempty"`
	LacksLibrary bool          `json:",omitempty"`
}

// TakeInside loads the libraries of the host's GPUs, if it has any. It takes none of their memory.
func TakeInside(set *devices.Set, withGPUs bool) (in Inside) {
	in.Nodes = sysfs.Nodes()
	var slots []sysfs.GPU
	if withGPUs {
		slots = sysfs.GPUs()
	}
	for _, slot := range slots {
		in.GPUs = append(in.GPUs, describeGPU(slot))
	}
	for _, entry := range set.Kernel.Devices() {
		sys := sysfs.Device(entry.Name)
		nic := NICPlace{Device: entry.Name, Slot: sys.Slot(), IOMMU: sys.IOMMU()}
		if entry.Err != nil || set.Default != "" && entry.Name != set.Default {
			continue
		}
		if slots != nil && len(nic.Path) > 0 {
			nearest := sys.NearestGPU(slots)
			nic.Nearest, nic.TakesDMABuf = nearest.Address, takesDMABuf(entry.Device)
			nic.Redirecting, nic.IsACSKnown = nic.RedirectingBridges(nearest.Slot)
		}
		in.NICs = append(in.NICs, nic)
	}
	return in
}

func describeGPU(slot sysfs.GPU) GPU {
	g := GPU{GPU: slot, HasPeerMemory: slot.HasPeerMemory()}
	all, err := gpu.List(gpu.LibraryOf(slot))
	switch i := slices.IndexFunc(all, func(info verbs.GPUInfo) bool { return info.Address == slot.Address }); {
	case err != nil:
		g.Hidden, g.LacksLibrary = err.Error(), errors.Is(err, gpu.ErrNoLibrary)
	case i < 0:
		g.Hidden = "its library does not show it to this process, so check CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and Slurm's --gres"
	default:
		g.Info = all[i]
	}
	return g
}

func takesDMABuf(device verbs.Device) bool {
	pd, err := device.CreatePD()
	if err != nil {
		return false
	}
	defer func() { _ = pd.Close() }() // It is empty.
	return pd.TakesDMABuf()
}

// GPUAt returns nil if the host has no such GPU.
func (in *Inside) GPUAt(address string) *GPU {
	if i := slices.IndexFunc(in.GPUs, func(g GPU) bool { return g.Address == address }); i >= 0 {
		return &in.GPUs[i]
	}
	return nil
}

// NIC returns nil if the host has no such device.
func (in *Inside) NIC(device string) *NICPlace {
	if i := slices.IndexFunc(in.NICs, func(nic NICPlace) bool { return nic.Device == device }); i >= 0 {
		return &in.NICs[i]
	}
	return nil
}

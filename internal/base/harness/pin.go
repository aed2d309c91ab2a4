package harness

import (
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
)

// Each pinned goroutine takes a thread, and Go ends a process that has 10,000. So the count is the process's.
const maxPinned = 2048

var pinned atomic.Int32

// PinTo keeps the calling goroutine on one CPU, until it calls unpin.
func PinTo(cpu int) (unpin func(), err error) {
	var only unix.CPUSet
	only.Set(cpu)
	return Pin(only)
}

// PinNear keeps the calling goroutine on the NUMA node of a device, until it calls unpin. It does
// nothing unless the process may run both on that node and elsewhere.
func PinNear(device string) (unpin func()) {
	var allowed, near unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return func() {}
	}
	local := sysfs.ParseCPUs(sysfs.Device(device).LocalCPUs())
	for i := range near {
		near[i] = allowed[i] & local[i]
	}
	if near.Count() > 0 && near != allowed {
		if unpin, err := Pin(near); err == nil {
			return unpin
		}
	}
	return func() {}
}

// Pin keeps the calling goroutine on some CPUs, until it calls unpin.
func Pin(cpus unix.CPUSet) (unpin func(), err error) {
	if pinned.Add(1) > maxPinned {
		pinned.Add(-1)
		return nil, errno.Errorf(unix.EAGAIN, "this process has its limit of %d pinned threads", maxPinned)
	}
	runtime.LockOSThread()
	var before unix.CPUSet
	if unix.SchedGetaffinity(0, &before) != nil || unix.SchedSetaffinity(0, &cpus) != nil {
		runtime.UnlockOSThread()
		pinned.Add(-1)
		return nil, errno.Errorf(unix.EINVAL, "this process cannot run there: the last CPU that it has is %d", lastCPU(before))
	}
	return func() {
		if unix.SchedSetaffinity(0, &before) == nil { // or else the thread ends with the goroutine
			runtime.UnlockOSThread()
		}
		pinned.Add(-1)
	}, nil
}

func lastCPU(cpus unix.CPUSet) (cpu int) {
	for seen := 0; seen < cpus.Count(); cpu++ {
		if cpus.IsSet(cpu) {
			seen++
		}
	}
	return cpu - 1
}

// A Place says where a test has run.
type Place struct {
	// CPUs lists the CPUs on which the test's thread may run. NUMANode is nil unless those CPUs are all in one node.
	CPUs     string `json:"cpus,omitempty"`
	NUMANode *int   `json:"numa_node,omitempty"`
	// GPU is the PCI address of the GPU that has the test's buffers.
	GPU string `json:"gpu,omitempty"`
}

var cpusOfNodes = sync.OnceValue(func() map[int]unix.CPUSet {
	all := make(map[int]unix.CPUSet)
	for _, node := range sysfs.Nodes() {
		all[node] = sysfs.ParseCPUs(sysfs.NodeCPUs(node))
	}
	return all
})

// Here returns the place of the calling goroutine, and of its buffers. gpu is nil if those are in host memory.
func Here(gpu verbs.GPU) (p Place) {
	if gpu != nil {
		p.GPU = gpu.Info().Address
	}
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return p
	}
	p.CPUs = sysfs.FormatCPUs(allowed)
	for node, cpus := range cpusOfNodes() {
		for i := range cpus {
			cpus[i] &= allowed[i]
		}
		if cpus == allowed {
			p.NUMANode = &node
		}
	}
	return p
}

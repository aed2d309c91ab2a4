package perftest

// Where a test runs, and where its buffers lie. By default both keep to the NUMA node of the NIC.

import (
	"errors"
	"fmt"
	"regexp"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/sysfs"
)

const (
	maxNUMANode = 1023
	// hugePage is the size that --use_hugepages asks for, as perftest does.
	hugePage = 2 << 20
)

// placement is the flags that change that default.
type placement struct {
	cores                  string
	numaNode               int
	ignoresNUMA, hugePages bool
}

func (p *placement) isDefault() bool { return *p == placement{numaNode: unset} }

var cpuList = regexp.MustCompile(`^\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*$`)

func (p *placement) setCores(list string) error {
	if cpus := sysfs.ParseCPUs(list); !cpuList.MatchString(list) || cpus.Count() == 0 {
		return errors.New("give a list of CPUs, such as 5 or 0-3,8")
	}
	p.cores = list
	return nil
}

// pin keeps the calling goroutine on the CPUs that the flags choose, until it calls unpin.
func (t *test) pin() (unpin func(), err error) {
	switch {
	case t.cores != "":
		unpin, err = harness.Pin(sysfs.ParseCPUs(t.cores))
		return unpin, harness.During("cannot do --pin_cores "+t.cores, err)
	case t.numaNode != unset:
		cpus := sysfs.NodeCPUs(t.numaNode)
		if cpus == "" {
			return nil, errno.Errorf(unix.EINVAL, "cannot do --numa_node %d: this host has no such node with CPUs", t.numaNode)
		}
		unpin, err = harness.Pin(sysfs.ParseCPUs(cpus))
		return unpin, harness.During(fmt.Sprint("cannot do --numa_node ", t.numaNode), err)
	case t.ignoresNUMA, !t.sends() && !t.receives() && !t.hugePages: // A passive end is not worth a thread, unless it places pages.
		return func() {}, nil
	}
	return harness.PinNear(t.info.Name), nil
}

// pinWorker is pin for a further goroutine of a test whose first goroutine is pinned. It goes on unpinned if threads run out.
func (t *test) pinWorker() (unpin func()) {
	if t.cores != "" || t.numaNode != unset {
		if unpin, err := t.pin(); err == nil {
			return unpin
		}
	}
	return func() {}
}

// allocate returns the memory for the test's data, which the test's scope frees.
func (t *test) allocate(size int) ([]byte, error) {
	if t.gpu != nil {
		return t.allocateOnGPU(size)
	}
	if t.isDefault() {
		return allocate(&t.scope, t.device, size)
	}
	flags := unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	if t.hugePages {
		size, flags = roundUp(size, hugePage), flags|unix.MAP_HUGETLB|unix.MAP_HUGE_2MB
	}
	giveBack, err := t.Guard.TakeMemory(size)
	if err != nil {
		return nil, err
	}
	t.scope.Add(func() error {
		giveBack()
		return nil
	})
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil && t.hugePages {
		return nil, errno.Errorf(unix.ENOMEM, "cannot do --use_hugepages: the kernel did not give %d huge pages of 2 MiB (%w): "+
			"reserve more with sysctl vm.nr_hugepages", size/hugePage, err)
	} else if err != nil {
		return nil, fmt.Errorf("cannot allocate %d bytes: %w", size, err)
	}
	t.scope.Add(func() error { return unix.Munmap(memory) })
	// The pages come from the node of this thread, which is pinned.
	// A page that cannot be had is an error here. A first touch would end the process with SIGBUS. Linux before 5.14 gives EINVAL.
	if err := unix.Madvise(memory, unix.MADV_POPULATE_WRITE); err != nil && !errors.Is(err, unix.EINVAL) {
		return nil, errno.Errorf(unix.ENOMEM, "cannot fill %d bytes with pages: %w", size, err)
	}
	return memory, nil
}

package sysfs

import (
	"fmt"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Nodes lists the NUMA nodes that have both CPUs and memory. It is empty if the kernel has no NUMA.
func Nodes() (nodes []int) {
	withCPUs, withMemory := ParseCPUs(read("/sys/devices/system/node/has_cpu")), ParseCPUs(read("/sys/devices/system/node/has_memory"))
	for node := range 8 * int(unsafe.Sizeof(withCPUs)) {
		if withCPUs.IsSet(node) && withMemory.IsSet(node) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// PlaceOnNode gives a mapping a policy for the pages that it has yet to get, such as unix.MPOL_BIND.
func PlaceOnNode(mapping []byte, node, policy int) error {
	var nodes unix.CPUSet // A mask of nodes has the same form.
	nodes.Set(node)
	_, _, code := unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(unsafe.SliceData(mapping))), uintptr(len(mapping)), uintptr(policy),
		uintptr(unsafe.Pointer(&nodes)), 8*unsafe.Sizeof(nodes), 0)
	if code != 0 {
		return fmt.Errorf("cannot take memory from NUMA node %d: %w", node, code)
	}
	return nil
}

// FormatCPUs writes a list that ParseCPUs reads.
func FormatCPUs(set unix.CPUSet) string {
	var ranges []string
	for cpu, left := 0, set.Count(); left > 0; cpu++ {
		first := cpu
		for ; set.IsSet(cpu); cpu++ {
			left--
		}
		if cpu == first+1 {
			ranges = append(ranges, fmt.Sprint(first))
		} else if cpu > first {
			ranges = append(ranges, fmt.Sprint(first, "-", cpu-1))
		}
	}
	return strings.Join(ranges, ",")
}

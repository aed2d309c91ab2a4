// Package headroom finds how much memory the system lets this process take, and keeps the process within that amount.
//
// Go cannot recover when the kernel refuses to grow its heap, and a cgroup kills a process that passes its limit. So
// a request for memory must be refused before it is made.
package headroom

import (
	"cmp"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// A limit is a number of bytes that the process may take.
type limit struct {
	bytes int64
	// source names what sets the limit, for messages.
	source string
}

func (l limit) errTooLittleLeft(size, left int64) error {
	return errno.Errorf(unix.ENOMEM, "%d bytes more would exceed %s, which leaves %d now", size, l.source, max(left, 0))
}

const machineSource = "the machine's memory"

// tightestLimit returns the lowest of the machine's memory, the limits of the cgroups, and the resource limits.
func tightestLimit(resources []resourceLimit) limit {
	var machine unix.Sysinfo_t
	_ = unix.Sysinfo(&machine) // it fails only for a bad address
	//nolint:unconvert // Totalram has 32 bits on some machines
	limits := []limit{{int64(min(uint64(machine.Totalram)*uint64(machine.Unit), math.MaxInt)), machineSource}}
	if bytes, err := memlimit.FromCgroup(); err == nil { // An error means that there is no limit, or none that can be read.
		limits = append(limits, limit{int64(min(bytes, math.MaxInt)), "the cgroup's memory limit"})
	}
	for _, r := range resources {
		limits = append(limits, limit{r.left() - r.reserve, r.source})
	}
	return slices.MinFunc(limits, func(a, b limit) int { return cmp.Compare(a.bytes, b.bytes) })
}

// A resourceLimit is RLIMIT_DATA or RLIMIT_AS. It counts all that the process has mapped, including the address
// ranges that the Go runtime has only reserved, and the parts of the heap that are free again.
type resourceLimit struct {
	limit
	// statmField is the position in /proc/self/statm of the number of pages that the limit counts.
	statmField int
	// reserve is kept for the runtime, which maps a stack for each new thread and reserves its heap in steps of 64 MiB.
	reserve int64
}

// resourceLimits returns the limits that are set.
func resourceLimits() (limits []resourceLimit) {
	for resource, r := range map[int]resourceLimit{
		unix.RLIMIT_DATA: {limit: limit{source: "RLIMIT_DATA (ulimit -d)"}, statmField: 5, reserve: 32 << 20},
		unix.RLIMIT_AS:   {limit: limit{source: "RLIMIT_AS (ulimit -v)"}, statmField: 0, reserve: 256 << 20},
	} {
		var set unix.Rlimit
		if unix.Getrlimit(resource, &set) != nil || set.Cur > math.MaxInt64 {
			continue
		}
		r.bytes = int64(set.Cur)
		r.reserve = min(r.reserve, r.left()/2) // A small test must still run under a tight limit.
		limits = append(limits, r)
	}
	return limits
}

// left returns how many more bytes the process may map now. Without /proc it returns the whole limit.
func (r resourceLimit) left() int64 {
	var pages int64
	text, _ := os.ReadFile("/proc/self/statm")
	if fields := strings.Fields(string(text)); len(fields) > r.statmField {
		pages, _ = strconv.ParseInt(fields[r.statmField], 10, 64)
	}
	return max(r.bytes-pages*int64(os.Getpagesize()), 0)
}

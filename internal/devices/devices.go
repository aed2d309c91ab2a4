// Package devices knows which verbs devices there are, and which one a test gets.
package devices

import (
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
	"github.com/krpingd/krpingd/verbs/roce"
)

// Kernel is the part of [ibverbs.Provider] that a Set uses.
type Kernel interface {
	Devices() []ibverbs.Entry
	Serving(local netip.Addr) (verbs.Device, error)
	Close() error
}

// A Set is the devices of one process. The kernel's may come and go.
type Set struct {
	// Software has the fallback first.
	Software []verbs.Device
	Kernel   Kernel
	// Default names the device for a command that names none. It may be empty.
	Default string
	// Sysfs is where sysfs is mounted. If it is empty, the Set finds no NIC that lacks a driver.
	Sysfs string

	// Memlock is the soft limit of locked memory with which the process started, as a job would. Opening a device raises the limit.
	Memlock uint64

	nicsOnly bool
}

// DefaultVariable is the environment's name for [Set.Default].
const DefaultVariable = "KRPINGD_DEVICE"

// NewSet is the one place that says which providers there are. maxHandshakes may be 0, for their default.
func NewSet(defaultName string, maxHandshakes int) *Set {
	memlock := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &memlock) // It cannot fail.
	return &Set{
		Software: []verbs.Device{iwarp.New(iwarp.Config{MaxHandshakes: maxHandshakes}), roce.New(roce.Config{MaxHandshakes: maxHandshakes})},
		Kernel:   new(ibverbs.Provider), Default: defaultName, Sysfs: "/sys", Memlock: memlock.Cur,
	}
}

func (s *Set) software() []ibverbs.Entry {
	var entries []ibverbs.Entry
	for _, device := range s.Software {
		entries = append(entries, ibverbs.Entry{Name: device.Info().Name, Device: device})
	}
	return entries
}

// Entries lists every device, usable or not, with the software devices first.
func (s *Set) Entries() []ibverbs.Entry { return append(s.software(), s.Kernel.Devices()...) }

// Named returns the device with that name. It asks the kernel only if it must.
func (s *Set) Named(name string) (verbs.Device, error) {
	var known []string
	for _, list := range []func() []ibverbs.Entry{s.software, s.Kernel.Devices} {
		for _, entry := range list() {
			if entry.Name == name {
				return entry.Device, entry.Err
			}
			known = append(known, entry.Name)
		}
	}
	return nil, errno.Errorf(unix.ENODEV, "there is no device %q; there is %s", name, strings.Join(known, ", "))
}

// Has reports whether there is a device with that name, usable or not.
func (s *Set) Has(name string) bool {
	return slices.ContainsFunc(s.Entries(), func(e ibverbs.Entry) bool { return e.Name == name })
}

// SoftwareRoCE is the device whose UDP port only one process of a host can have.
const SoftwareRoCE = "roce0"

// WithDefault returns the same devices with another default, which may be empty.
func (s *Set) WithDefault(name string) *Set {
	other := *s
	other.Default = name
	return &other
}

// NICs lists the host's RDMA-capable NICs, whether or not they have an RDMA device.
func (s *Set) NICs() []NIC {
	if s.Sysfs == "" {
		return nil
	}
	return FindNICs(s.Sysfs)
}

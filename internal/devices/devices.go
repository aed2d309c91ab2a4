// Package devices knows which verbs devices there are, and which one a test gets.
package devices

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/base/sysfs"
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
}

// DefaultVariable is the environment's name for [Set.Default].
const DefaultVariable = "KRPINGD_DEVICE"

// NewSet is the one place that says which providers there are. maxHandshakes may be 0, for their default.
func NewSet(defaultName string, maxHandshakes int) *Set {
	return &Set{
		Software: []verbs.Device{iwarp.New(iwarp.Config{MaxHandshakes: maxHandshakes}), roce.New(roce.Config{MaxHandshakes: maxHandshakes})},
		Kernel:   new(ibverbs.Provider), Default: defaultName,
	}
}

func (s *Set) software() []ibverbs.Entry {
	var entries []ibverbs.Entry
	for _, device := range s.Software {
		entries = append(entries, ibverbs.Entry{Name: device.Info().Name, Device: device})
	}
	return entries
}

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
	return slices.ContainsFunc(append(s.software(), s.Kernel.Devices()...), func(e ibverbs.Entry) bool { return e.Name == name })
}

// Choose returns the device on which to listen at addr, or to reach it. On a machine that has RDMA
// devices it never falls back to software unasked, or a user might believe that a NIC had passed.
func (s *Set) Choose(name string, addr netip.Addr) (verbs.Device, error) {
	fallback := s.Software[0]
	name = cmp.Or(name, s.Default)
	if name != "" {
		return s.Named(name)
	}
	if addr.IsLoopback() || len(s.Kernel.Devices()) == 0 {
		return fallback, nil
	}
	device, err := s.Kernel.Serving(s.sourceFor(addr))
	if err != nil {
		return nil, fmt.Errorf("%w; dev=%s would test the path to %v in software, and no NIC", err, fallback.Info().Name, addr)
	}
	return device, nil
}

// sourceFor returns the address from which this machine reaches addr. The device that has it is the
// one that does the reaching.
func (s *Set) sourceFor(addr netip.Addr) netip.Addr {
	way, err := s.Software[0].Resolve(context.Background(), netip.Addr{}, netip.AddrPortFrom(addr, 1))
	if err != nil || addr.IsUnspecified() {
		return addr
	}
	return way.Source
}

// CheckDrivers returns an error if Choose has fallen back to software on a NIC that should have had a device.
func (s *Set) CheckDrivers(name string, addr netip.Addr, chosen verbs.Device) error {
	if name != "" || s.Default != "" || addr.IsLoopback() || !s.IsSoftware(chosen.Info().Name) {
		return nil
	}
	for _, netdev := range route.Owners(s.sourceFor(addr)) {
		if module := ModuleFor(netdev); module != "" {
			return fmt.Errorf("%w of interface %s: is %s loaded? %[4]s tests only the path, in software, and dev=%[4]s asks for that",
				harness.ErrNoDriver, netdev, module, chosen.Info().Name)
		}
	}
	return nil
}

// ModuleFor returns the RDMA driver of an interface's NIC, or "". It knows only the NICs that always have a device.
func ModuleFor(netdev string) string {
	return map[string]string{"mlx5_core": "mlx5_ib", "mlx4_core": "mlx4_ib"}[sysfs.InterfaceDriver(netdev)]
}

// SoftwareRoCE is the device whose UDP port only one process of a host can have.
const SoftwareRoCE = "roce0"

// WithDefault returns the same devices with another default, which may be empty.
func (s *Set) WithDefault(name string) *Set {
	return &Set{Software: s.Software, Kernel: s.Kernel, Default: name}
}

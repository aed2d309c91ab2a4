package devices

// This file has the one rule for when a test gets a software device that the user has not named.
// A user must never believe that a NIC has passed when only software was tested.
//
//   - A Set from [Set.NICsOnly] never chooses software.
//   - Any other Set chooses software for a loopback address, and on a host that has no RDMA hardware.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/verbs"
)

// NICsOnly returns the same devices, for a command that uses software only if the user names it.
func (s *Set) NICsOnly() *Set {
	strict := *s
	strict.nicsOnly = true
	return &strict
}

// MayFallBack reports whether a test that names no device gets a software device for addr.
func (s *Set) MayFallBack(addr netip.Addr) bool {
	return !s.nicsOnly && (addr.IsLoopback() || len(s.Kernel.Devices()) == 0 && len(s.NICs()) == 0)
}

// Choose returns the device on which to listen at addr, or to reach it. name may be empty.
func (s *Set) Choose(name string, addr netip.Addr) (verbs.Device, error) {
	if name := cmp.Or(name, s.Default); name != "" {
		return s.Named(name)
	}
	if s.MayFallBack(addr) {
		return s.Software[0], nil
	}
	return s.kernelDeviceAt(s.sourceFor(addr))
}

// kernelDeviceAt returns the kernel device that has an address of this host.
func (s *Set) kernelDeviceAt(local netip.Addr) (verbs.Device, error) {
	if err := s.CheckKernel(); err != nil {
		return nil, err
	}
	device, err := s.Kernel.Serving(local)
	if err != nil {
		return nil, noNICError{err}
	}
	return device, nil
}

// CheckKernel returns an error if the kernel has no RDMA device. The error names the NICs that lack a driver.
func (s *Set) CheckKernel() error {
	if len(s.Kernel.Devices()) > 0 {
		return nil
	}
	nics := s.NICs()
	if len(nics) == 0 {
		return noNICError{errno.New(unix.ENODEV, "the kernel has no RDMA device, and no RDMA-capable NIC was found")}
	}
	err := fmt.Errorf("%w for %s: load the driver with 'modprobe -a %s'",
		harness.ErrNoDriver, describeNICs(nics), strings.Join(ModulesFor(nics), " "))
	if s.nicsOnly { // A standing server waits at ErrNoDriver, and the tools that need a NIC must fail instead.
		err = errno.New(unix.ENODEV, err.Error())
	}
	return noNICError{err}
}

// A noNICError says why a test that names no device cannot have a NIC.
type noNICError struct{ error }

func (e noNICError) Unwrap() error { return e.error }

// NoNIC marks err as the reason why a test cannot have a NIC, so that [SuggestSoftware] adds its advice.
func NoNIC(err error) error { return noNICError{err} }

// SuggestSoftware tells the user how to name a software device, if err says that there is no NIC to use.
// naming is the words for that in the user's own command, such as "dev=iwarp0".
func SuggestSoftware(err error, naming string) error {
	if _, lacksNIC := errors.AsType[noNICError](err); !lacksNIC {
		return err
	}
	return fmt.Errorf("%w; to test only the network, in software, give %s", err, naming)
}

// sourceFor returns the address from which this machine reaches addr. The device that has that address does the sending.
func (s *Set) sourceFor(addr netip.Addr) netip.Addr {
	path, err := s.Software[0].Resolve(context.Background(), netip.Addr{}, netip.AddrPortFrom(addr, 1))
	// An own address in a VRF has no local route in the default table, so the route would give another interface's address.
	if err != nil || addr.IsUnspecified() || path.Source != addr && len(route.Owners(addr)) > 0 {
		return addr
	}
	return path.Source
}

// UsesLoopback reports whether a test at a loopback address can stay there, because it gets a software device.
func (s *Set) UsesLoopback(name string) bool {
	return !s.nicsOnly || s.IsSoftware(cmp.Or(name, s.Default))
}

// Naming returns the words that name a software device. option is the tool's own spelling.
// The user of a link may not be able to edit the script that calls it, and so is told of the variable too.
func (s *Set) Naming(option, device string) string {
	if s.nicsOnly {
		return fmt.Sprintf("%s, or set %s=%s", option, DefaultVariable, device)
	}
	return option
}

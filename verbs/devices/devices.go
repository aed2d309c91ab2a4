// Package devices chooses a device for a test as krpingd's command line does.
//
// A name, or else the variable KRPINGD_DEVICE, picks that device and no other. With neither, a
// loopback address gets software iWARP, as does any address on a machine with no RDMA-capable NIC. On a
// machine that has such a NIC, any other address gets the kernel device that serves it, or an ENODEV: a
// program must not believe that a NIC has passed when it has not. Kernel devices need the build tag ibverbs.
package devices

import (
	"net/netip"
	"os"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
)

// A Set is iwarp0, roce0 and the kernel's devices. A process needs only one, for any number of goroutines.
type Set struct{ set *devices.Set }

// New opens no device yet.
func New() *Set { return &Set{devices.NewSet(os.Getenv(devices.DefaultVariable), 0)} }

// Choose returns the device on which to listen at addr, or to reach it. name may be empty. It fits
// the field Device of krping's Env.
func (s *Set) Choose(name string, addr netip.Addr) (verbs.Device, error) {
	device, err := s.set.Choose(name, addr)
	return device, devices.SuggestSoftware(err, "the device name iwarp0")
}

// Close lets go of the kernel's devices. Every object on them must be closed first.
func (s *Set) Close() error { return s.set.Kernel.Close() }

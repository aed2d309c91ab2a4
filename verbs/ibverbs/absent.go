//go:build !ibverbs

package ibverbs

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
)

var errNotBuilt = errno.New(unix.ENODEV,
	"this build of krpingd cannot use kernel devices: use a release, or a build with -tags ibverbs")

// A Provider is the kernel's devices. Its zero value is ready for use.
type Provider struct{}

// Devices lists the devices that the kernel has now, by name.
func (*Provider) Devices() []Entry {
	var entries []Entry
	for _, name := range sysfs.Devices() {
		entries = append(entries, Entry{Name: name, Err: errNotBuilt, Obstacle: NotBuilt})
	}
	return entries
}

// Serving returns the device that serves an address of this machine, or an ENODEV. For a wildcard
// it returns one that stands for them all, and can only listen.
func (*Provider) Serving(netip.Addr) (verbs.Device, error) { return nil, errNotBuilt }

// Close lets go of the devices. Every object on them must be closed first.
func (*Provider) Close() error { return nil }

// Package devices knows which verbs devices there are, and which one a test gets.
package devices

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/errno"
	"github.com/krpingd/krpingd/verbs"
)

// A Set is the devices of one process.
type Set struct {
	// All has the fallback first.
	All []verbs.Device
	// Default names the device for a command that names none. It may be empty.
	Default string
}

// Choose returns the device with that name or, without one, the default.
func (s *Set) Choose(name string, _ netip.Addr) (verbs.Device, error) {
	name = cmp.Or(name, s.Default)
	var known []string
	for _, device := range s.All {
		info := device.Info()
		if name == "" || name == info.Name {
			return device, nil
		}
		known = append(known, info.Name)
	}
	return nil, errno.Errorf(unix.ENODEV, "there is no device %q; there is %s", name, strings.Join(known, ", "))
}

// Listing has one line for each device, its name first.
func (s *Set) Listing() []byte {
	var text []byte
	for _, device := range s.All {
		info := device.Info()
		text = fmt.Appendf(text, "%s transport=%s provider=%s features=%v\n", info.Name, info.Transport, info.Provider, info.Features)
	}
	return text
}

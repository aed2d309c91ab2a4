package verbs

import (
	"net/netip"
)

// A Port is one of a device's connections to a network.
type Port struct {
	// Number counts from 1.
	Number int
	// State is "active" if the port can carry traffic, or else "down", "init" or "armed".
	State string
	// Addrs are those of this machine that the port serves. A wildcard stands for all of its family.
	Addrs []netip.Addr
	// Drops is nil if the device does not show them.
	Drops *Drops
}

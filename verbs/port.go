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

	// The rest is left at zero where the device does not tell it.

	// MTU is the largest path MTU that the port's link carries now.
	MTU int
	// Gbps is the rate of the link, in 10^9 bits a second.
	Gbps float64
	// LID is the port's address in an InfiniBand subnet.
	LID  int
	GIDs []GID
}

// A GID is an entry of a port's table of InfiniBand or RoCE addresses.
type GID struct {
	Index int
	Addr  netip.Addr
	// Type is "IB", "RoCE v1" or "RoCE v2".
	Type string
	// Interface is the network interface that a RoCE entry stands for.
	Interface string
}

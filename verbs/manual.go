package verbs

import "net/netip"

// A LocalPath is where a QP that is connected by hand leaves its device.
type LocalPath struct {
	Port int
	// GID is one of [Port.GIDs]. InfiniBand needs none within a subnet. A device with no table takes any
	// address of this machine.
	GID GID
	// PKeyIndex and ServiceLevel choose the partition and the class of traffic on a NIC.
	PKeyIndex, ServiceLevel int
	// QKey is what a datagram must have to reach the QP.
	QKey uint32
}

// MaxServiceLevel is the highest service level of InfiniBand.
const MaxServiceLevel = 15

// A QPAddress is what a peer must know of a QP, to reach it without a connection manager.
type QPAddress struct {
	// QPN is its number on the wire, and PSN that of the first packet that it will send.
	QPN, PSN uint32
	QKey     uint32
	LID      uint16
	// GID has 16 bytes, if there is one.
	GID netip.Addr
}

// GRHLen is the room for a routing header that comes before the data in the receive of a datagram, and counts
// in its [Completion.Length].
const GRHLen = 40

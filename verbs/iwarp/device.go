// Package iwarp is a software iWARP device: RDMAP over DDP over MPA, on ordinary TCP sockets. It
// needs no privilege and no kernel module, and interoperates with Linux's Soft-iWARP (siw).
//
// The RDMA port is the TCP port, unless a server's port mapper has moved it. MPA revisions 1 and 2, peer-to-peer mode and CRCs are supported.
// Markers, atomics and immediate data are not.
//
// Posting writes to the socket, and waiting on a CQ reads from it, both on the caller's goroutine.
// When nobody waits, the device reads in the background.
package iwarp

import (
	"cmp"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
)

// maxPrivateData is what siw can take. MPA itself allows 512 bytes.
const maxPrivateData = 251

// Config describes a device. The zero value is the usual one.
type Config struct {
	// Name is "iwarp0" by default.
	Name string
	// Handshake is the kind of request that the device makes. It answers every kind.
	Handshake Handshake
	// MaxHandshakes is how many TCP connections to a listener may have yet to send their request.
	// Past it the oldest is dropped, so that they cannot keep a real initiator out.
	MaxHandshakes int
}

// DefaultMaxHandshakes stands in for a [Config.MaxHandshakes] below 1.
const DefaultMaxHandshakes = 1024

// Handshake is a kind of MPA connection request.
type Handshake uint8

const (
	// Revision2 agrees IRD and ORD with the peer. If the peer closes the connection on seeing
	// it, the device tries PeerToPeer, and then Revision1.
	Revision2 Handshake = iota
	// PeerToPeer is Revision2 in which the responder waits for a ready-to-receive message.
	PeerToPeer
	// Revision1 leaves IRD and ORD to the applications.
	Revision1
)

type device struct {
	soft.Device
	config Config
}

// New returns a device.
func New(config Config) verbs.Device {
	config.Name = cmp.Or(config.Name, "iwarp0")
	if config.MaxHandshakes < 1 {
		config.MaxHandshakes = DefaultMaxHandshakes
	}
	return &device{config: config}
}

func (d *device) Info() verbs.DeviceInfo {
	limits := soft.Limits()
	limits.ConnectData, limits.AcceptData, limits.RejectData = maxPrivateData, maxPrivateData, maxPrivateData
	return verbs.DeviceInfo{
		Name: d.config.Name, Transport: verbs.IWARP, Provider: "iwarp",
		Features: soft.Features | verbs.MPACRC, Limits: limits, ReadSinkAccess: verbs.LocalWrite,
	}
}

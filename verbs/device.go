package verbs

import (
	"context"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A Device is an RDMA adapter, in hardware or software. It holds no resources of its own, so it
// needs no closing.
type Device interface {
	// Info describes the device.
	Info() DeviceInfo
	// Ports tells the state and the addresses of each port. It may take some milliseconds.
	Ports() ([]Port, error)
	// Alloc returns size zeroed bytes that the device can register.
	Alloc(size int) (Buffer, error)
	// CreatePD makes a protection domain.
	CreatePD() (PD, error)
	// CreateCQ makes a completion queue with room for at least depth completions.
	CreateCQ(depth int) (CQ, error)
	// CreateQP makes an unconnected queue pair.
	CreateQP(config QPConfig) (QP, error)
	// Resolve finds how this device reaches remote. The zero source lets it choose one.
	Resolve(ctx context.Context, source netip.Addr, remote netip.AddrPort) (Route, error)
	// Listen takes connection requests at local. Port 0 picks a free port. A wildcard address
	// covers its own family.
	Listen(local netip.AddrPort) (Listener, error)

	seal.Interface
}

// DeviceInfo tells what a device is and what it can do.
type DeviceInfo struct {
	Name      string
	Transport Transport
	// Provider names the package that drives the device.
	Provider string
	Features Features
	Limits   Limits
	// ReadSinkAccess is the least that the local buffer of a Read must be registered with.
	ReadSinkAccess Access
}

// Require returns nil if the device has all the wanted features. Otherwise its error, an
// EOPNOTSUPP, names the device and those that are missing.
func (d DeviceInfo) Require(wanted Features) error {
	if missing := wanted &^ d.Features; missing != 0 {
		return errno.Errorf(unix.EOPNOTSUPP, "device %s lacks %v", d.Name, missing)
	}
	return nil
}

// Transport is the wire protocol of a device.
type Transport string

// The transports.
const (
	IWARP      Transport = "iWARP"
	RoCE       Transport = "RoCE"
	InfiniBand Transport = "InfiniBand"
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

// Limits are the largest values that a device accepts.
type Limits struct {
	QueueDepth  int // of a send queue, a receive queue or an SRQ
	CQDepth     int
	SGEs        int // in one work request
	ReadSGEs    int // in one Read
	Reads       int // in flight on a connection, each way: IRD and ORD
	MessageSize int

	// Bytes of private data.
	ConnectData, AcceptData, RejectData int
}

// Features is a set of optional abilities.
type Features uint32

// The optional abilities of a device.
const (
	FastRegistration   Features = 1 << iota // [PD.CreateFastMR] and [OpFastRegister]
	MemoryWindows                           // [PD.CreateWindow] and [OpBind]
	Invalidation                            // [OpInvalidate] and [OpSendInvalidate]
	ReadInvalidation                        // [OpReadInvalidate]
	LocalDMAKey                             // [PD.LocalDMAKey]
	SharedReceiveQueue                      // [PD.CreateSRQ]
	MPACRC                                  // [ConnParams.CRC]
	ImmediateData                           // [OpWriteImmediate]
)

// Has reports whether f includes all of wanted.
func (f Features) Has(wanted Features) bool { return f&wanted == wanted }

// String lists the features by name, with commas between.
func (f Features) String() string {
	var names []string
	for bit, name := range []string{
		"fast-registration", "memory-windows", "invalidation", "read-invalidation",
		"local-dma-key", "shared-receive-queue", "mpa-crc", "immediate-data",
	} {
		if f.Has(1 << bit) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ",")
}

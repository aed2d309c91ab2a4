package verbs

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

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
	// Firmware and GUID are those of a kernel device that has them.
	Firmware string
	GUID     uint64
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

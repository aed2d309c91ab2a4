// Package roce is a software RoCEv2 device: InfiniBand's reliable transport and its connection manager,
// on ordinary UDP sockets. It needs no privilege and no kernel module, and interoperates with Linux's
// Soft-RoCE (rxe). It has not been tried against a NIC.
//
// Every packet goes to UDP port 4791, so all the connections of an address receive on one socket, and
// only one device on a machine can use an address at a time. The socket is bound while a listener
// or a QP needs it. Each connection sends from a port of its own, as on a NIC.
//
// Posting writes to the socket, and waiting on a CQ reads from it, both on the caller's goroutine.
// When nobody waits, the device reads in the background.
package roce

// Locks are taken in this order: device.binding, socket.mu, a QP's Mu, and then any one of the rest.

import (
	"cmp"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const deviceName = "roce0"

// features are those beyond what every software device has.
const features = verbs.ImmediateData | verbs.Atomics | verbs.ManualConnect | verbs.Datagrams

// Config describes a device. The zero value suits every known peer.
type Config struct {
	// MaxHandshakes is how many requests may wait for a listener's Next, 1,024 by default. Past it
	// the oldest is dropped, so that they cannot keep a real client out. Its sender will ask again.
	MaxHandshakes int
}

type device struct {
	soft.Device
	config Config
	// guid is new for each device, or Linux would take a connection after a crash for a stale one.
	guid  uint64
	epoch time.Time
	drops struct{ malformed, stray, icrcErrors, overflows atomic.Uint64 }

	// binding is held while a socket is opened or closed.
	binding sync.Mutex

	mu        sync.Mutex
	sockets   map[netip.Addr]*socket
	listeners map[service]*listener
	qps       map[uint32]*qp
	// requests has those that are in hand, and the last that are not, whose keys are in past.
	requests map[requestKey]*request
	past     provider.Ring[requestKey]
}

// New returns a device.
func New(config Config) verbs.Device {
	config.MaxHandshakes = cmp.Or(max(config.MaxHandshakes, 0), 1024)
	return &device{
		config: config, guid: soft.Unpredictable(), epoch: time.Now(),
		sockets: make(map[netip.Addr]*socket), listeners: make(map[service]*listener),
		qps: make(map[uint32]*qp), requests: make(map[requestKey]*request),
	}
}

func (d *device) now() time.Duration { return time.Since(d.epoch) }

func (d *device) Info() verbs.DeviceInfo {
	limits := soft.Limits()
	limits.ConnectData, limits.AcceptData, limits.RejectData = wire.ConnectData, wire.AcceptData, wire.RejectData
	return verbs.DeviceInfo{
		Name: deviceName, Transport: verbs.RoCE, Provider: "roce",
		Features: soft.Features | features, Limits: limits, ReadSinkAccess: verbs.LocalWrite,
	}
}

func (d *device) Ports() ([]verbs.Port, error) {
	ports, err := d.Device.Ports()
	ports[0].Drops = &verbs.Drops{
		Malformed: d.drops.malformed.Load(), Stray: d.drops.stray.Load(),
		ICRCErrors: d.drops.icrcErrors.Load(), Overflows: d.drops.overflows.Load(),
	}
	return ports, err
}

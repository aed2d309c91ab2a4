package verbs

import (
	"context"
	"net/netip"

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
	Listen(local netip.AddrPort, options ...ListenOption) (Listener, error)

	seal.Interface
}

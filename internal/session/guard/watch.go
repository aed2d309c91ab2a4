package guard

import (
	"context"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// The calls that are watched are those that wait for the kernel's connection manager.

// watch is for a call that has no reason to wait.
func (d *device) watch(doing string) (returned func()) {
	ended, end := context.WithCancel(context.Background())
	end()
	return d.session.Watch(ended, doing)
}

func (d *device) Resolve(ctx context.Context, source netip.Addr, remote netip.AddrPort) (verbs.Route, error) {
	defer d.session.Watch(ctx, "finding a route")()
	return d.Device.Resolve(ctx, source, remote)
}

func (q *qp) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	q.device.session.Connecting(params)
	defer q.device.session.Watch(ctx, "connecting")()
	return q.device.note(q.QP.Connect(ctx, route, params))
}

func (q *qp) ConnectTo(peer verbs.QPAddress, params verbs.ConnParams) (verbs.ConnInfo, error) {
	q.device.session.Connecting(params)
	defer q.device.watch("connecting by hand")()
	return q.device.note(q.QP.ConnectTo(peer, params))
}

func (q *qp) Disconnect() {
	defer q.device.watch("disconnecting")()
	q.QP.Disconnect()
}

func (r *request) Reject(privateData []byte) error {
	defer r.device.watch("rejecting")()
	return r.Request.Reject(privateData)
}

// StuckLimit is how long a device may overrun a call before its test is abandoned. siw takes 10 seconds to give up a handshake.
const StuckLimit = 20 * time.Second

// ErrStuck returns the result of a test that is abandoned. doing names the call, as in "closing a QP".
func ErrStuck(limit time.Duration, doing string) error {
	return errno.Errorf(unix.ETIMEDOUT, "the device's driver has been stuck for %v in %s, so the test is abandoned: see the kernel's log",
		limit, doing)
}

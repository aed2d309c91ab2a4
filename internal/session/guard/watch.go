package guard

import (
	"context"
	"net/netip"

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
	defer q.device.session.Watch(ctx, "connecting")()
	return q.device.note(q.QP.Connect(ctx, route, params))
}

func (q *qp) ConnectTo(peer verbs.QPAddress, params verbs.ConnParams) (verbs.ConnInfo, error) {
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

//go:build ibverbs

package ibverbs

// For a datagram QP the connection manager only tells the client where to send, so its id ends with the handshake.

// #include "glue.h"
import "C"

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

type destination struct {
	route     C.struct_ibv_ah_attr
	qpn, qkey uint32
	mtu       int
	handle    *C.struct_ibv_ah
}

// setDestination needs the lock.
func (q *qp) setDestination(to destination) (err error) {
	route := to.route
	to.handle, err = C.ibv_create_ah(q.pd.c, &route)
	if to.handle == nil {
		return q.device.cannot("make an address handle for the peer", err)
	}
	q.to, q.connected = to, true
	return nil
}

// resolutionFrom readies the QP at the local end of an id, and sends the request or the answer.
func (q *qp) resolutionFrom(id *cmID, passive C.int) (verbs.ConnInfo, error) {
	d, attr, mask := q.device, C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT}, C.int(0)
	result, err := C.rdma_init_qp_attr(id.c, &attr, &mask)
	if err := callError(result, err); err != nil {
		return verbs.ConnInfo{}, err
	}
	local := verbs.LocalPath{Port: id.port(), PKeyIndex: int(attr.pkey_index), QKey: provider.ResolvedQKey}
	port, err := d.queryPort(local.Port)
	if err != nil {
		return verbs.ConnInfo{}, err
	}
	for _, gid := range d.gidsOf(local.Port, &port) {
		if d.info.Transport == verbs.RoCE && gid.Addr.Unmap() == id.local().Addr().WithZone("") && local.GID.Type != "RoCE v2" {
			local.GID = gid
		}
	}
	if err = q.prepare(localEnd{LocalPath: local}); err == nil {
		err = q.whileAlive(func() error { return codeError(C.krp_handshake(id.c, q.c, passive, 0, 0, nil, 0)) })
	}
	return verbs.ConnInfo{Local: id.local(), Remote: id.remote(), QPN: q.number, Path: d.pathFrom(local, 0)}, err
}

func (q *qp) requestResolution(ctx context.Context, id *cmID, params verbs.ConnParams) (verbs.ConnInfo, error) {
	defer id.destroy()
	info, err := q.resolutionFrom(id, 0)
	var reply cmEvent
	if err == nil {
		reply, err = id.await(ctx, C.RDMA_CM_EVENT_ESTABLISHED)
	}
	if reply.kind == C.RDMA_CM_EVENT_UNREACHABLE && reply.status > 0 { // which is the status of a refusal
		err = unix.ECONNREFUSED
	}
	if err == nil {
		info.Path.MTU = cmp.Or(params.MTU, info.Path.MTU)
		reply.destination.mtu = info.Path.MTU
		route := reply.destination.route
		C.krp_change_route(&route, q.device.changes(params))
		reply.destination.route = route
		q.device.describeFlow(&info.Path, route, true)
		err = q.whileAlive(func() error { return q.setDestination(reply.destination) })
	}
	if err != nil {
		err = fmt.Errorf("cannot connect to %v: %w", id.remote(), err)
		q.end(err)
	}
	return info, err
}

func (q *qp) acceptResolution(r *request) (verbs.ConnInfo, error) {
	defer r.id.destroy()
	info, err := q.resolutionFrom(r.id, 1)
	if err != nil {
		q.end(err)
	}
	return info, err
}

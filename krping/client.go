package krping

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/pingstep"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// runClient is the whole life of a client.
func (r *run) runClient() (err error) {
	server, device, err := r.locate()
	if err != nil {
		return err
	}
	route, err := r.resolve(device, server)
	if err != nil {
		return pingstep.Mark(pingstep.Resolve, err)
	}
	e, err := r.newEndpoint(device)
	if err != nil {
		return err
	}
	r.log.trace("rdma_resolve_addr - rdma_resolve_route successful")
	defer e.close(&err)
	if err := e.open(); err != nil {
		return err
	}
	conn, err := r.connect(e, route)
	if err != nil {
		return pingstep.Mark(pingstep.Connect, err)
	}
	peer := peerKindOf(conn.PrivateData, welcomeLen)
	if peer != foreignPeer {
		r.config.adoptWelcome(conn.PrivateData)
	}
	r.noteEstablished(conn, peer, nil)
	r.log.trace("rdma_connect successful")
	r.ready()
	return e.run(r.stop, peer, nil)
}

func (r *run) resolve(device verbs.Device, server netip.AddrPort) (verbs.Route, error) {
	r.progress.update(func(s *Status) { s.Peer = server })
	ctx, cancel := r.config.UntilTimeout(r.stop)
	defer cancel()
	route, err := device.Resolve(ctx, r.config.source, server)
	switch {
	case errors.Is(err, unix.EADDRNOTAVAIL) && r.config.source.IsValid():
		return route, fmt.Errorf("%w; src=%v is not an address of this machine", err, r.config.source)
	case err != nil:
		return route, errno.NormalizeUnreachable(err)
	}
	r.log.traceEvent(addrResolved, nil)
	r.log.traceEvent(routeResolved, nil)
	return route, nil
}

// connect tries again while nobody listens. A rejection is final.
func (r *run) connect(e *endpoint, route verbs.Route) (conn verbs.ConnInfo, err error) {
	err = r.config.RetryRefused(r.stop, func() (refused bool, err error) {
		if e.work.qp.Err() != nil {
			if err := e.renewQueues(); err != nil {
				return false, err
			}
		}
		conn, err = r.connectOnce(e, route)
		rejection, isRejection := errors.AsType[*verbs.RejectError](err)
		if isRejection && reasonIn(rejection.PrivateData) != "" {
			return false, fmt.Errorf("%w: %s", err, reasonIn(rejection.PrivateData))
		}
		return !isRejection && errors.Is(err, unix.ECONNREFUSED), err
	})
	return conn, err
}

func (r *run) connectOnce(e *endpoint, route verbs.Route) (verbs.ConnInfo, error) {
	ctx, cancel := timeout.Limited(r.stop, r.config.Timeout, fmt.Errorf("cannot connect to %v: %w", route.Remote, r.config.ErrTimeout()))
	defer cancel()
	conn, err := e.work.qp.Connect(ctx, route, r.connParams(r.config.hello(e.memory.mode)))
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		r.log.traceEvent(rejected, nil)
	case errors.Is(err, unix.ETIMEDOUT):
		r.log.traceEvent(unreachable, nil)
	}
	return conn, errno.NormalizeUnreachable(err)
}

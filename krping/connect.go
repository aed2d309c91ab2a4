package krping

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// locate turns the command's address into one that is ready to use, and chooses its device.
func (r *run) locate() (netip.AddrPort, verbs.Device, error) {
	network := "ip"
	if r.config.ipv6Only || r.config.role == Client && r.config.source.Is6() {
		network = "ip6"
	}
	addr, err := inet.LookUp(r.stop, network, r.config.host, r.config.timeout)
	if err != nil {
		return netip.AddrPort{}, nil, err
	}
	served := addr
	if r.config.role == Client && r.config.source.IsValid() && !addr.IsLoopback() {
		served = r.config.source
	}
	device, err := r.env.Device(r.config.device, served)
	if err == nil {
		device, err = r.faults.Open(device)
	}
	return netip.AddrPortFrom(addr, uint16(r.config.port)), device, err
}

// resolve finds the server, and returns an endpoint that is yet to be opened.
func (r *run) resolve() (*endpoint, verbs.Route, error) {
	server, device, err := r.locate()
	if err != nil {
		return nil, verbs.Route{}, err
	}
	r.update(func(s *Status) { s.Peer = server })
	ctx, cancel := timeout.Limited(r.stop, r.config.timeout, r.errTimeout())
	defer cancel()
	route, err := device.Resolve(ctx, r.config.source, server)
	if errors.Is(err, unix.EADDRNOTAVAIL) && r.config.source.IsValid() {
		return nil, route, fmt.Errorf("%w; src=%v is not an address of this machine", err, r.config.source)
	} else if err != nil {
		return nil, route, errno.NormalizeUnreachable(err)
	}
	r.traceEvent(addrResolved, nil)
	r.traceEvent(routeResolved, nil)
	e, err := r.checkDevice(device)
	if err == nil {
		r.trace("rdma_resolve_addr - rdma_resolve_route successful")
	}
	return e, route, err
}

// connect tries again while nobody listens, so that a script needs no sleep. A rejection is final.
func (e *endpoint) connect(route verbs.Route) error {
	return timeout.Retry(e.stop, e.config.wait, func() (again bool, err error) {
		if e.qp.Err() != nil {
			if err := e.renewQueues(); err != nil {
				return false, err
			}
		}
		err = e.connectOnce(route)
		rejection, rejected := errors.AsType[*verbs.RejectError](err)
		if rejected && reasonIn(rejection.PrivateData) != "" {
			return false, fmt.Errorf("%w: %s", err, reasonIn(rejection.PrivateData))
		}
		if rejected || !errors.Is(err, unix.ECONNREFUSED) {
			return false, err
		}
		return true, fmt.Errorf("%w; is a server listening there? (tried for %v; wait= sets this)", err, e.config.wait)
	})
}

func (e *endpoint) connectOnce(route verbs.Route) error {
	ctx, cancel := timeout.Limited(e.stop, e.config.timeout, fmt.Errorf("cannot connect to %v: %w", route.Remote, e.errTimeout()))
	defer cancel()
	conn, err := e.qp.Connect(ctx, route, e.connParams(e.config.hello(e.mode)))
	switch {
	case err == nil:
		e.noteEstablished(conn)
		e.trace("rdma_connect successful")
		e.ready()
	case errors.Is(err, unix.ECONNREFUSED):
		e.traceEvent(rejected, nil)
	case errors.Is(err, unix.ETIMEDOUT):
		e.traceEvent(unreachable, nil)
	}
	return errno.NormalizeUnreachable(err)
}

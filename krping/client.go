package krping

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// runClient is the whole life of a client.
func (r *run) runClient() error { return r.runGroup(r.connectGroup) }

// connectGroup makes all the connections of a client.
func (r *run) connectGroup(g *group) (peerKind, error) {
	addrs, err := r.lookUp()
	if err != nil {
		return 0, err
	}
	device, route, err := r.locate(addrs[0])
	if len(addrs) > 1 && errors.Is(err, unix.EHOSTUNREACH) { // as from a host that has only IPv6
		if other, otherRoute, otherErr := r.locate(addrs[1]); otherErr == nil {
			device, route, addrs, err = other, otherRoute, addrs[1:], nil
		}
	}
	if err != nil {
		return 0, err
	}
	mode, err := r.modeOn(device)
	if err != nil {
		return 0, err
	}
	r.log.trace("rdma_resolve_addr - rdma_resolve_route successful")
	if err := g.open(r, device, mode); err != nil {
		return 0, err
	}
	if err := r.config.fitDevice(device.Info().Name, g.endpoints[0].work.qp); err != nil {
		return 0, err
	}
	member := membership{Group: rand.Uint64(), Count: uint16(len(g.endpoints))}
	conn, route, err := r.connect(g.endpoints[0], member, route, addrs)
	if err != nil {
		return 0, atStep(StepConnect, err)
	}
	peer := peerKindOf(conn.PrivateData)
	if peer != foreignPeer {
		r.config.adoptWelcome(conn.PrivateData)
	} else if err := cmp.Or(r.config.errNeedsKrpingd(), r.config.checkMTU(conn)); err != nil {
		return 0, err
	}
	for _, e := range g.endpoints[1:] {
		if _, err := r.connectOnce(e, member, route, r.config.Timeout); err != nil {
			return 0, fmt.Errorf("connection %d of %d: %w", e.index+1, member.Count, err)
		}
	}
	r.noteEstablished(conn, peer, nil)
	r.log.trace("rdma_connect successful")
	r.ready()
	g.window = loop.NewWindow(conn.Path.Gbps)
	return peer, nil
}

func (r *run) locate(server netip.Addr) (verbs.Device, verbs.Route, error) {
	device, err := r.open(server)
	if err != nil {
		return nil, verbs.Route{}, err
	}
	remote := netip.AddrPortFrom(server, uint16(r.config.port))
	r.progress.update(func(s *Status) { s.Peer = remote })
	route, err := r.resolve(device, remote)
	return device, route, atStep(StepResolve, err)
}

func (r *run) resolve(device verbs.Device, server netip.AddrPort) (verbs.Route, error) {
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

// connect tries again while nobody listens. A rejection is final. first is the route to the first of addrs.
func (r *run) connect(e *endpoint, member membership, first verbs.Route, addrs []netip.Addr) (conn verbs.ConnInfo, route verbs.Route, err error) {
	err = r.config.RetryRefusedAt(r.stop, addrs, func(addr netip.Addr, limit time.Duration) (refused bool, err error) {
		route = first
		if addr != addrs[0] {
			if route, err = r.resolveOther(e.memory.device, addr); err != nil {
				return false, err
			}
		}
		if e.work.qp.Err() != nil {
			if err := e.renewQueues(); err != nil {
				return false, err
			}
		}
		conn, err = r.connectOnce(e, member, route, cmp.Or(limit, r.config.Timeout))
		_, isRejection := errors.AsType[*verbs.RejectError](err)
		return !isRejection && errors.Is(err, unix.ECONNREFUSED), err
	})
	return conn, route, err
}

// resolveOther is for a name's second address, which counts only if it leads to a test of the same device.
func (r *run) resolveOther(device verbs.Device, addr netip.Addr) (verbs.Route, error) {
	if other, err := r.deviceFor(addr); err != nil || other.Info().Name != device.Info().Name {
		return verbs.Route{}, unix.ENODEV
	}
	return r.resolve(device, netip.AddrPortFrom(addr, uint16(r.config.port)))
}

func (r *run) connectOnce(e *endpoint, member membership, route verbs.Route, limit time.Duration) (verbs.ConnInfo, error) {
	ctx, cancel := timeout.Limited(r.stop, limit, fmt.Errorf("cannot connect to %v: %w", route.Remote, r.config.ErrTimeout()))
	defer cancel()
	member.Index = uint16(e.index)
	conn, err := e.work.qp.Connect(ctx, route, e.connParams(e.config.hello(e.memory.mode, member)))
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		r.log.traceEvent(rejected, nil)
	case errors.Is(err, unix.ETIMEDOUT):
		r.log.traceEvent(unreachable, nil)
	}
	return conn, errno.NormalizeUnreachable(harness.WithReason(err))
}

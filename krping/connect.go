package krping

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/errno"
	"github.com/krpingd/krpingd/verbs"
)

// The pause between tries of a refused connect doubles from the first to the longest.
const (
	firstPause   = 2 * time.Millisecond
	longestPause = 200 * time.Millisecond
)

// limited returns the stop context, made to end with cause after limit unless that is 0.
func (r *run) limited(limit time.Duration, cause error) (context.Context, context.CancelFunc) {
	if limit == 0 {
		return context.WithCancel(r.stop)
	}
	return context.WithTimeoutCause(r.stop, limit, cause)
}

// locate turns the command's address into one that is ready to use, and chooses its device.
func (r *run) locate() (netip.AddrPort, verbs.Device, error) {
	addr := r.config.addr
	if !addr.IsValid() {
		var err error
		if addr, err = r.lookUp(r.config.host); err != nil {
			return netip.AddrPort{}, nil, err
		}
	}
	served := addr
	if r.config.role == Client && r.config.source.IsValid() && !addr.IsLoopback() {
		served = r.config.source
	}
	device, err := r.env.Device(r.config.device, served)
	return netip.AddrPortFrom(addr, uint16(r.config.port)), device, err
}

// lookUp prefers IPv4, so that both ends make the same choice for one name.
func (r *run) lookUp(host string) (netip.Addr, error) {
	network := "ip"
	if r.config.ipv6Only || r.config.role == Client && r.config.source.Is6() {
		network = "ip6"
	}
	ctx, cancel := r.limited(r.config.timeout, errno.Errorf(unix.ETIMEDOUT, "no answer in %v to the lookup of %s", r.config.timeout, host))
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, network, host)
	if dns, ok := errors.AsType[*net.DNSError](err); ctx.Err() != nil {
		return netip.Addr{}, context.Cause(ctx)
	} else if ok && !dns.IsNotFound {
		return netip.Addr{}, errno.Errorf(unix.EHOSTUNREACH, "cannot look up the host %s: %s", host, dns.Err)
	} else if err != nil {
		return netip.Addr{}, errno.Errorf(unix.EINVAL, "the host name %s has no address that can be used", host)
	}
	first4 := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Unmap().Is4() })
	return addrs[max(first4, 0)].Unmap(), nil
}

// resolve finds the server, and returns an endpoint that is yet to be opened.
func (r *run) resolve() (*endpoint, verbs.Route, error) {
	server, device, err := r.locate()
	if err != nil {
		return nil, verbs.Route{}, err
	}
	r.update(func(s *Status) { s.Peer = server })
	ctx, cancel := r.limited(r.config.timeout, r.errTimeout())
	defer cancel()
	route, err := device.Resolve(ctx, r.config.source, server)
	if errors.Is(err, unix.EADDRNOTAVAIL) && r.config.source.IsValid() {
		return nil, route, fmt.Errorf("%w; src=%v is not an address of this machine", err, r.config.source)
	} else if err != nil {
		return nil, route, nobodyThere(err)
	}
	r.traceEvent(addrResolved, nil)
	r.traceEvent(routeResolved, nil)
	e, err := r.checkDevice(device)
	if err == nil {
		r.trace("rdma_resolve_addr - rdma_resolve_route successful")
	}
	return e, route, err
}

// nobodyThere gives scripts one errno for every way of having no route.
func nobodyThere(err error) error {
	if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTDOWN) || errors.Is(err, unix.ENETDOWN) {
		return errno.Wrap(unix.EHOSTUNREACH, err)
	}
	return err
}

// connect tries again while nobody listens, so that a script needs no sleep. A rejection is final.
func (e *endpoint) connect(route verbs.Route) error {
	giveUp := time.Now().Add(e.config.wait)
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		err := e.connectOnce(route)
		rejection, rejected := errors.AsType[*verbs.RejectError](err)
		if rejected && reasonIn(rejection.PrivateData) != "" {
			return fmt.Errorf("%w: %s", err, reasonIn(rejection.PrivateData))
		}
		if rejected || !errors.Is(err, unix.ECONNREFUSED) {
			return err
		}
		left := time.Until(giveUp)
		if left <= 0 {
			return fmt.Errorf("%w; is a server listening there? (tried for %v; wait= sets this)", err, e.config.wait)
		}
		select {
		case <-time.After(min(pause, left)):
		case <-e.stop.Done():
			return context.Cause(e.stop)
		}
		if err := e.renewQueues(); err != nil {
			return err
		}
	}
}

func (e *endpoint) connectOnce(route verbs.Route) error {
	ctx, cancel := e.limited(e.config.timeout, fmt.Errorf("cannot connect to %v: %w", route.Remote, e.errTimeout()))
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
	return nobodyThere(err)
}

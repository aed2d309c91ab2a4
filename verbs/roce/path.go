package roce

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A path is how packets go to a peer.
type path struct {
	local, remote netip.Addr
	link          link
	tos           uint8
	// wantedPort is the source port that the connection has asked for, or 0.
	wantedPort uint16
	// gso lets the kernel cut one datagram into many (GSO).
	gso bool
	// sender is set while a connection is up.
	sender *sender
}

// joins reports whether other is between the same two addresses.
func (p *path) joins(other *path) bool {
	return p.remote == other.remote && p.local == other.local && p.link == other.link
}

func (p path) staysOnMachine() bool { return p.remote.IsLoopback() || p.remote == p.local }

// Resolve gives a loopback client an address of its own, unless the server is on this device. The
// kernel would choose the server's, whose port the server's process has.
func (d *device) Resolve(ctx context.Context, source netip.Addr, remote netip.AddrPort) (verbs.Route, error) {
	addr := remote.Addr().Unmap()
	if _, err := linkOf(source, addr); err != nil {
		return verbs.Route{}, err
	}
	if addr.IsUnspecified() { // which for a TCP client means this machine
		addr = netip.IPv6Loopback()
		if remote.Addr().Unmap().Is4() {
			addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
	}
	if source.IsUnspecified() {
		source = netip.Addr{}
	}
	if !source.IsValid() && addr.Is4() && addr.IsLoopback() {
		d.mu.Lock()
		source = addr
		if d.socketFor(addr) == nil {
			source = netip.AddrFrom4([4]byte{127, 64 + rand.N[byte](64), byte(rand.Uint32()), byte(rand.Uint32())})
		}
		d.mu.Unlock()
	}
	route, err := d.Device.Resolve(ctx, source, netip.AddrPortFrom(addr, remote.Port()))
	if err != nil {
		return route, err
	}
	p, err := newPath(route)
	if err == nil {
		route.MTU, err = p.mtu(ctx)
	}
	return route, err
}

// isAutoLoopback reports whether Resolve might have picked addr.
func isAutoLoopback(addr netip.Addr) bool {
	return netip.MustParsePrefix("127.64.0.0/10").Contains(addr)
}

// newPath takes a route that Resolve has given.
func newPath(route verbs.Route) (path, error) {
	l, err := linkOf(route.Source, route.Remote.Addr())
	return path{local: route.Source.WithZone(""), remote: route.Remote.Addr().WithZone(""), link: l}, err
}

// mtu returns the largest that the route can carry.
func (p path) mtu(ctx context.Context) (int, error) {
	probe, err := soft.Probe(ctx, p.link.key(p.local), netip.AddrPortFrom(p.link.key(p.remote), wire.Port))
	if err != nil {
		return 0, err
	}
	defer func() { _ = probe.Close() }()
	level, option := unix.IPPROTO_IP, unix.IP_MTU
	if p.remote.Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_MTU
	}
	var linkMTU int
	raw, err := probe.SyscallConn()
	if err == nil {
		controlErr := raw.Control(func(fd uintptr) { linkMTU, err = unix.GetsockoptInt(int(fd), level, option) })
		err = cmp.Or(controlErr, err)
	}
	if err == nil && wire.MTUWithin(linkMTU) == 0 {
		err = errno.Errorf(unix.EMSGSIZE, "the route to %v has an MTU of %d, which is too small for RoCE", p.remote, linkMTU)
	}
	return wire.MTUWithin(linkMTU), err
}

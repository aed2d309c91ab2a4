package soft

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
)

// Ports implements [verbs.Device].
func (*Device) Ports() ([]verbs.Port, error) {
	return []verbs.Port{{Number: 1, State: "active", Addrs: []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}}}, nil
}

// Resolve implements [verbs.Device].
func (*Device) Resolve(ctx context.Context, source netip.Addr, remote netip.AddrPort) (verbs.Route, error) {
	probe, err := Probe(ctx, source, remote)
	if err != nil {
		return verbs.Route{}, err
	}
	defer func() { _ = probe.Close() }()
	return verbs.Route{Source: inet.AddrPortOf(probe.LocalAddr()).Addr(), Remote: Unmapped(remote)}, nil
}

// Probe asks the kernel for a route by connecting a UDP socket, which sends nothing.
func Probe(ctx context.Context, source netip.Addr, remote netip.AddrPort) (*net.UDPConn, error) {
	remote, source = Unmapped(remote), source.Unmap()
	if !remote.IsValid() || remote.Port() == 0 || remote.Addr().IsMulticast() {
		return nil, errno.Errorf(unix.EINVAL, "%v is not an address and port to connect to", remote)
	}
	if source.IsValid() && source.Is4() != remote.Addr().Is4() {
		return nil, errno.Errorf(unix.EINVAL, "%v and %v are of different families", source, remote.Addr())
	}
	var dialer net.Dialer
	probe, err := dialer.DialUDP(ctx, "udp", netip.AddrPortFrom(source, 0), remote)
	if err != nil {
		return nil, inet.ExplainZone(SocketError(ctx, "cannot reach "+remote.String(), err), source, remote.Addr())
	}
	return probe, nil
}

// Unmapped turns ::ffff:a.b.c.d into a.b.c.d.
func Unmapped(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// SocketError says what failed without package net's repetition of the addresses.
func SocketError(ctx context.Context, what string, err error) error {
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		<-ctx.Done() // package net gives the socket the same deadline, and that timer may fire first
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if code, ok := errors.AsType[syscall.Errno](err); ok {
		err = code
	}
	return fmt.Errorf("%s: %w", what, err)
}

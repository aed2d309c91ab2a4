//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// resolveMillis is what the kernel gets for each step of finding a peer.
const resolveMillis = 5000

// resolve returns an id with a route to remote that leaves by this device, and by no other. Where several
// NICs are in one subnet, the kernel's own choice of source is that of one of them, so it tries the device's too.
func (d *device) resolve(ctx context.Context, source netip.Addr, remote netip.AddrPort, params verbs.ConnParams, datagram bool) (*cmID, error) {
	id, err := d.resolveFrom(ctx, source, remote, params, datagram)
	// The kernel's choice may also be a NIC that has no link, and then nobody answers.
	isOtherDevice := errors.Is(err, unix.ENODEV) || err != nil && ctx.Err() == nil && d.isPassedOver(remote.Addr())
	if source.IsValid() || !isOtherDevice || d.provider.isUnserved(remote.Addr()) {
		return id, err
	}
	for _, own := range d.sourcesFor(remote.Addr()) {
		id, err = d.resolveFrom(ctx, own, remote, params, datagram)
		if err == nil || ctx.Err() != nil {
			break
		}
	}
	return id, err
}

// isPassedOver reports whether the route to remote leaves by an interface that has none of the device's addresses.
func (d *device) isPassedOver(remote netip.Addr) bool {
	by := route.Addrs(route.Interface(netip.Addr{}, remote))
	return !slices.ContainsFunc(d.sourcesFor(remote), func(own netip.Addr) bool { return slices.Contains(by, own) })
}

// sourcesFor returns the device's addresses from which remote might be reached, those of its subnet first.
func (d *device) sourcesFor(remote netip.Addr) []netip.Addr {
	var near, far []netip.Addr
	for _, local := range localAddrs() {
		if local.addr.Is4() != remote.Is4() || local.addr.IsLinkLocalUnicast() != remote.IsLinkLocalUnicast() || remote.IsLoopback() {
			continue
		}
		switch server, _ := d.provider.probe(local.addr); {
		case server != d:
		case local.subnet.Contains(remote):
			near = append(near, local.addr)
		default:
			far = append(far, local.addr)
		}
	}
	return append(near, far...)
}

// isUnserved is true of an address of this machine that no device has. The kernel would take seconds to say so.
func (p *Provider) isUnserved(addr netip.Addr) bool {
	server, _ := p.probe(addr)
	return server == nil && slices.ContainsFunc(localAddrs(), func(local localAddr) bool { return local.addr == addr })
}

func (d *device) resolveFrom(ctx context.Context, source netip.Addr, remote netip.AddrPort, params verbs.ConnParams, datagram bool) (*cmID, error) {
	if !remote.IsValid() || remote.Port() == 0 {
		return nil, errno.Errorf(unix.EINVAL, "%v is not an address and port to connect to", remote)
	}
	if remote.Addr().IsLoopback() || remote.Addr().IsUnspecified() {
		return nil, d.doesNotServe(remote.Addr())
	}
	id, err := d.provider.cm.newID(datagram)
	if err != nil {
		return nil, err
	}
	if err := d.findRoute(ctx, id, source, remote, params); err != nil {
		id.destroy()
		if ctx.Err() != nil {
			return nil, provider.Stalled(context.Cause(ctx), "the kernel was still looking for the route to "+remote.Addr().String())
		}
		return nil, cmp.Or(d.checkAnyPort(), fmt.Errorf("cannot reach %v: %w", remote, err))
	}
	return id, nil
}

func (d *device) findRoute(ctx context.Context, id *cmID, source netip.Addr, remote netip.AddrPort, params verbs.ConnParams) error {
	if err := id.setTOS(params.TOS); err != nil {
		return err
	}
	result, err := C.rdma_resolve_addr(id.c, sockaddrOf(netip.AddrPortFrom(source, 0)), sockaddrOf(remote), resolveMillis)
	if err := callError(result, err); err != nil {
		return err
	}
	event, err := id.await(ctx, C.RDMA_CM_EVENT_ADDR_RESOLVED)
	if event.status == -int(unix.ENODEV) || err == nil && id.deviceName() != d.info.Name {
		return d.doesNotServe(remote.Addr())
	}
	if err == nil {
		err = d.checkPort(max(id.port(), 1))
	}
	if err != nil {
		return err
	}
	result, err = C.rdma_resolve_route(id.c, resolveMillis)
	if err = callError(result, err); err == nil {
		_, err = id.await(ctx, C.RDMA_CM_EVENT_ROUTE_RESOLVED)
	}
	return err
}

func (d *device) doesNotServe(addr netip.Addr) error {
	if err := d.checkAnyAddress(); errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("device %s does not serve %v: %w", d.info.Name, addr, err)
	}
	return errno.Errorf(unix.ENODEV, "device %s does not serve %v: 'krpingd devices' lists what it does", d.info.Name, addr)
}

func (d *device) Resolve(ctx context.Context, source netip.Addr, remote netip.AddrPort) (verbs.Route, error) {
	id, err := d.resolve(ctx, source, remote, verbs.ConnParams{}, false)
	if err != nil {
		return verbs.Route{}, err
	}
	defer id.destroy()
	return verbs.Route{Source: id.local().Addr(), Remote: remote}, nil
}

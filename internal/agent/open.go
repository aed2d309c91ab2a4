package agent

// This file finds the address, the device and the port at one end of a link.

import (
	"context"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

// anyPort is for finding a route, which does not depend on the port.
const anyPort = 1

func checkAddresses(r LinkRequest) error {
	if !inet.IsUnicast(r.Addr) || !inet.IsUnicast(r.Peer) || r.Addr.Is4() != r.Peer.Is4() {
		return errno.New(unix.EINVAL, "the two addresses must be unicast, and of one family")
	}
	return nil
}

func (a *Agent) openLink(ctx context.Context, r LinkRequest) (_ End, err error) {
	if a.stranger != nil {
		if r, err = a.stranger.restrict(r, a.prober.Devices); err != nil {
			return End{}, err
		}
	}
	set, l := a.devicesFor(r.Device), &link{agent: a, request: r}
	switch {
	case r.Known != nil:
		l.Endpoint, l.Addr = *r.Known, r.Known.Addr()
	case r.LIDPort != "":
		l.End, err = findLIDPort(host.Take(set), r)
	default:
		l.End, err = findAddress(ctx, set, r)
	}
	if err != nil || l.NoRoute != "" {
		return l.End, err
	}
	if l.Device != "" {
		if l.device, err = set.Named(l.Device); err != nil {
			return End{}, err
		}
		l.HasDatagrams, l.PathMTU = l.device.Info().Features.Has(verbs.Datagrams|verbs.ManualConnect), l.pathMTU(ctx)
	}
	return a.add(l)
}

func findLIDPort(snapshot host.Snapshot, r LinkRequest) (End, error) {
	ports := snapshot.InfiniBandPorts()
	i := slices.IndexFunc(ports, func(e host.Endpoint) bool { return e.PortName() == r.LIDPort || r.IsOnlyPort && len(ports) == 1 })
	if i < 0 {
		return End{}, errno.Errorf(unix.ENXIO, "%s has no InfiniBand port that is called %s", snapshot.Name, r.LIDPort)
	}
	e := ports[i]
	e.Firmware, e.GUID = "", ""
	return End{Host: snapshot.Narrow(e.Addr()), Addr: e.Addr(), Endpoint: e, LivePorts: livePorts(&snapshot), PortCount: len(ports)}, nil
}

func livePorts(snapshot *host.Snapshot) (names []string) {
	for _, e := range snapshot.Endpoints(nil) {
		if e.Transport == verbs.InfiniBand && !slices.Contains(names, e.PortName()) {
			names = append(names, e.PortName())
		}
	}
	return names
}

func findAddress(ctx context.Context, set *devices.Set, r LinkRequest) (_ End, err error) {
	snapshot := host.Take(set)
	if !r.IsFar {
		if r.Addr, err = chooseSource(ctx, set, &snapshot, r); err != nil {
			return End{Host: snapshot, NoRoute: err.Error()}, nil //nolint:nilerr // A missing route is an observation.
		}
	}
	if err := checkAddresses(r); err != nil {
		return End{}, err
	}
	end := End{Host: snapshot.Narrow(r.Addr), Addr: r.Addr}
	end.Endpoint, _ = snapshot.EndpointAt(r.Addr)
	end.Firmware, end.GUID, end.Gateways = "", "", nil
	if end.Device == "" && !r.IsFar && slices.ContainsFunc(snapshot.Endpoints(nil), func(e host.Endpoint) bool { return e.ByLID }) {
		end.LIDPorts = livePorts(&snapshot)
	}
	return end, nil
}

// chooseSource returns the address from which the near end reaches its peer. It prefers an address of the named NIC to the route's.
func chooseSource(ctx context.Context, set *devices.Set, snapshot *host.Snapshot, r LinkRequest) (netip.Addr, error) {
	if r.Addr.IsValid() {
		if e, hasDevice := snapshot.EndpointAt(r.Addr); hasDevice && !e.FollowsRoutes() { // Its own route is read later.
			return r.Addr, nil
		}
	}
	resolver := set.Software[0]
	if r.Peer.IsLoopback() { // There roce0 gives each process an address of its own.
		resolver = set.Software[len(set.Software)-1]
	}
	path, err := resolver.Resolve(ctx, r.Addr, netip.AddrPortFrom(r.Peer, anyPort))
	if err != nil || r.Addr.IsValid() || snapshot.Named == "" || snapshot.SoftwareTransport != "" {
		return path.Source, err
	}
	var own []netip.Addr
	for _, e := range snapshot.Endpoints(nil) {
		for _, prefix := range e.Addrs {
			if prefix.Addr().Is4() == r.Peer.Is4() && !e.ByLID {
				own = append(own, prefix.Addr())
			}
		}
	}
	if len(own) == 0 || slices.Contains(own, path.Source) {
		return path.Source, nil
	}
	return own[0], nil
}

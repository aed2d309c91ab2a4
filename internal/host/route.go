package host

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/route"
)

// A Route is how one address of a host reaches a peer. Traffic changes it.
type Route struct {
	// Interface has the address. Detour is the interface by which the routes send its packets, if that is another one.
	Interface, Detour string
	LacksCarrier      bool
	// IsMissing says that the host has no route to the peer. UsesRouter says that the route has a gateway.
	IsMissing, UsesRouter bool
	// PathMTU is the interface's MTU, unless a route or a router has lowered it. RDMAMTU is 0 on iWARP.
	MTU, PathMTU, RDMAMTU int
	// IsNeighbour says that the peer is on this link. PeerMAC is the MAC address that the neighbour table has for it.
	IsNeighbour bool
	PeerMAC     string
	// IsPinned says that PeerMAC was set by hand, and MAC is the address of Interface.
	IsPinned bool
	MAC      string
	// The next three are set only with a Detour. Index is that of Interface. IsRouted says that the peer is in no
	// subnet of Interface, and Gateway is a router in one of those subnets, if a router is known.
	Index    int
	IsRouted bool
	Gateway  netip.Addr `json:",omitzero"`
	// AnswersBy is the interface whose MAC address the peer uses for this address, if that is another interface.
	AnswersBy string
}

// IsUnplugged reports whether the packets must leave by an interface that has no link.
func (r Route) IsUnplugged() bool { return r.LacksCarrier && r.Detour == "" }

// ReadRoute returns the route from addr to peer, without its RDMAMTU. boundTo is as [Endpoint.BoundTo] returns it.
// seenMAC is the MAC address that the peer has for addr, or is empty.
func ReadRoute(addr, peer netip.Addr, boundTo, seenMAC string) Route {
	hop := route.NextHop(addr, peer, boundTo)
	by := cmp.Or(hop.Interface, boundTo)
	f := Route{Interface: cmp.Or(addr.Zone(), cmp.Or(route.Owners(addr)...), by), IsMissing: hop.Interface == "", UsesRouter: hop.IsRouter}
	if boundTo == "" {
		_, f.Detour = route.Detour(addr, peer)
	}
	f.MTU = route.MTU(cmp.Or(by, f.Interface))
	f.PathMTU = cmp.Or(pathMTU(addr, peer, boundTo), f.MTU)
	if out, err := netlink.LinkByName(by); err == nil {
		f.readNeighbour(out.Attrs().Index, peer)
	}
	own, err := netlink.LinkByName(f.Interface)
	if err != nil {
		return f
	}
	f.LacksCarrier, f.MAC = own.Attrs().Flags&(net.FlagRunning|net.FlagLoopback) == 0, own.Attrs().HardwareAddr.String()
	if f.Detour != "" {
		f.Index = own.Attrs().Index
		f.IsRouted, f.Gateway = gatewayFor(own, peer)
	}
	if seenMAC != "" && seenMAC != f.MAC && !route.IsVirtual(f.Interface) {
		links, _ := netlink.LinkList()
		for _, link := range links {
			if other := link.Attrs(); other.HardwareAddr.String() == seenMAC && other.MasterIndex == 0 { // A bond may answer for any member.
				f.AnswersBy = other.Name
			}
		}
	}
	return f
}

func gatewayFor(link netlink.Link, peer netip.Addr) (isRouted bool, gateway netip.Addr) {
	addrs, _ := netlink.AddrList(link, netlink.FAMILY_ALL)
	isOnLink := func(ip net.IP) bool {
		return slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return a.Contains(ip) })
	}
	if isOnLink(peer.AsSlice()) {
		return false, netip.Addr{}
	}
	routes, _ := netlink.RouteList(nil, netlink.FAMILY_ALL)
	for _, r := range routes {
		gw, _ := netip.AddrFromSlice(r.Gw)
		gw = gw.Unmap()
		if gw.IsValid() && gw.Is4() == peer.Is4() && (r.LinkIndex == link.Attrs().Index || gw.IsGlobalUnicast() && isOnLink(r.Gw)) {
			return true, gw
		}
	}
	return true, netip.Addr{}
}

func (r *Route) readNeighbour(link int, addr netip.Addr) {
	entries, _ := netlink.NeighList(link, netlink.FAMILY_ALL)
	i := slices.IndexFunc(entries, func(entry netlink.Neigh) bool { return entry.IP.Equal(addr.AsSlice()) })
	r.IsNeighbour = i >= 0
	if i >= 0 && entries[i].State&(netlink.NUD_FAILED|netlink.NUD_INCOMPLETE) == 0 {
		r.PeerMAC, r.IsPinned = entries[i].HardwareAddr.String(), entries[i].State&netlink.NUD_PERMANENT != 0
	}
}

// pathMTU returns the size of the largest packet that the kernel now sends to peer, or 0.
func pathMTU(local, peer netip.Addr, boundTo string) (mtu int) {
	fd, _, err := inet.OpenUDP(netip.AddrPortFrom(local, 0), route.LinkOf(local), boundTo)
	if err != nil {
		return 0
	}
	defer func() { _ = unix.Close(fd) }()
	level, option := unix.IPPROTO_IPV6, unix.IPV6_MTU
	if peer.Is4() {
		level, option = unix.IPPROTO_IP, unix.IP_MTU
	}
	const anyPort = 9 // Connecting a UDP socket sends nothing.
	if unix.Connect(fd, inet.Sockaddr(netip.AddrPortFrom(peer, anyPort), route.LinkOf(peer))) == nil {
		mtu, _ = unix.GetsockoptInt(fd, level, option)
	}
	return max(mtu, 0)
}

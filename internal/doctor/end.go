package doctor

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
)

// endFacts is one end of a link. A listener tells it to anyone, so it has only what concerns the address under test.
type endFacts struct {
	Host hostFacts
	Addr netip.Addr
	// Problem says why there is no device.
	Problem   string
	Device    string
	Transport verbs.Transport
	// IsNamed says that the user has chosen the device.
	IsNamed      bool
	HasDatagrams bool
}

// routeFacts is how an end reaches the other. Traffic changes it.
type routeFacts struct {
	// Interface has the address. Detour is the one by which it sends, if that is another.
	Interface, Detour string
	LacksCarrier      bool
	// PathMTU is the interface's MTU, unless a route or a router has lowered it. RDMAMTU is 0 on iWARP.
	MTU, PathMTU, RDMAMTU int
	// IsNeighbour says that the peer is on this link, and PeerMAC is what it has answered from.
	IsNeighbour bool
	PeerMAC     string
	// Index is that of Interface. IsRouted says that the peer is in none of its subnets, and Gateway is a router that is, if one is known.
	Index    int
	IsRouted bool
	Gateway  netip.Addr `json:",omitzero"`
	// AnswersBy is the interface whose MAC the peer has for this address, if that is another.
	AnswersBy string
}

func (r routeFacts) isUnplugged() bool { return r.LacksCarrier && r.Detour == "" }

// port is zero for a software device.
func (e *endFacts) port() portFacts {
	for _, d := range e.Host.Devices {
		if d.Name == e.Device && len(d.Ports) > 0 {
			return d.Ports[0]
		}
	}
	return portFacts{}
}

// chooseDevice returns a nil device if the set has none for addr. It never chooses software that the set does not name.
func chooseDevice(set *devices.Set, addr netip.Addr) (endFacts, verbs.Device) {
	e := endFacts{Addr: addr, IsNamed: set.Default != ""}
	device, err := set.NICsOnly().Choose("", addr)
	if err != nil {
		e.Host, e.Problem = gatherHost(set, set.Default), err.Error()
		e.Host.keepOnly(addr)
		return e, nil
	}
	info := device.Info()
	e.Device, e.Transport, e.HasDatagrams = info.Name, info.Transport, info.Features.Has(verbs.Datagrams|verbs.ManualConnect)
	e.Host = gatherHost(set, info.Name)
	e.Host.keepOnly(addr)
	return e, device
}

// followCaller returns the devices with which a listener answers a caller that has named a software device.
// The listener uses the same device, unless its own user has named another.
// The exception is roce0 from another host to a RoCE NIC, because that NIC takes the packets before software sees them.
func followCaller(set *devices.Set, software string, addr, caller netip.Addr) *devices.Set {
	if set.Default != "" || !set.IsSoftware(software) {
		return set
	}
	if software == devices.SoftwareRoCE && !caller.IsLoopback() && len(route.Owners(caller)) == 0 {
		if nic, err := set.NICsOnly().Choose("", addr); err == nil && nic.Info().Transport == verbs.RoCE {
			return set
		}
	}
	return set.WithDefault(software)
}

// keepOnly drops what does not concern addr. Where no port has it, each device keeps its first.
func (h *hostFacts) keepOnly(addr netip.Addr) {
	owners := route.Owners(addr)
	owns := func(p portFacts) bool { return slices.Contains(p.Addrs, addr) || slices.Contains(owners, p.Interface) }
	if i := slices.IndexFunc(h.Devices, func(d deviceFacts) bool { return slices.ContainsFunc(d.Ports, owns) }); i >= 0 {
		h.Devices = h.Devices[i : i+1]
	}
	for i := range h.Devices {
		d := &h.Devices[i]
		if len(d.Ports) == 0 {
			continue
		}
		p := d.Ports[max(slices.IndexFunc(d.Ports, owns), 0)]
		if owns(p) {
			p.Addrs = []netip.Addr{addr}
		}
		p.Addrs = p.Addrs[:min(len(p.Addrs), 1)]
		p.GIDs = slices.DeleteFunc(p.GIDs, func(gid devices.GID) bool { return len(p.Addrs) == 0 || !isGIDOf(gid, p.Addrs[0]) })
		d.Ports = []portFacts{p}
	}
	h.Subnets = slices.DeleteFunc(h.Subnets, func(s sharedSubnet) bool { return !s.Prefix.Contains(addr) })
	hasAddr := func(nic devices.NIC) bool {
		return slices.ContainsFunc(nic.Interfaces, func(name string) bool { return slices.Contains(owners, name) })
	}
	if len(h.Driverless) > 0 {
		h.Driverless = h.Driverless[max(slices.IndexFunc(h.Driverless, hasAddr), 0):][:1]
	}
}

// gatherRoute takes the MAC that the peer has for this end, if it has one.
func (a *agent) gatherRoute(ctx context.Context, seenMAC string) routeFacts {
	addr := a.facts.Addr
	by := route.Interface(addr, a.peer)
	f := routeFacts{Interface: cmp.Or(addr.Zone(), cmp.Or(route.Owners(addr)...), by), MTU: route.MTU(by), RDMAMTU: a.facts.port().MTU}
	_, f.Detour = route.Detour(addr, a.peer)
	f.PathMTU = cmp.Or(pathMTU(addr, a.peer), f.MTU)
	if f.RDMAMTU == 0 && a.facts.Transport == verbs.RoCE {
		way, _ := a.device.Resolve(ctx, addr, netip.AddrPortFrom(a.peer, 1)) // with no route there is no MTU
		f.RDMAMTU = way.MTU
	}
	if out, err := netlink.LinkByName(by); err == nil {
		f.IsNeighbour, f.PeerMAC = neighbour(out.Attrs().Index, a.peer)
	}
	own, err := netlink.LinkByName(f.Interface)
	if err != nil {
		return f
	}
	f.LacksCarrier = own.Attrs().Flags&(net.FlagRunning|net.FlagLoopback) == 0
	if f.Detour != "" {
		f.Index = own.Attrs().Index
		f.IsRouted, f.Gateway = gatewayFor(own, a.peer)
	}
	if seenMAC != "" && seenMAC != own.Attrs().HardwareAddr.String() && !route.IsVirtual(f.Interface) {
		links, _ := netlink.LinkList()
		for _, link := range links {
			if other := link.Attrs(); other.HardwareAddr.String() == seenMAC && other.MasterIndex == 0 { // a bond may answer with any member's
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

func neighbour(link int, addr netip.Addr) (isOnLink bool, mac string) {
	entries, _ := netlink.NeighList(link, netlink.FAMILY_ALL)
	for _, entry := range entries {
		if !entry.IP.Equal(addr.AsSlice()) {
			continue
		}
		if entry.State&(netlink.NUD_FAILED|netlink.NUD_INCOMPLETE) != 0 {
			return true, ""
		}
		return true, entry.HardwareAddr.String()
	}
	return false, ""
}

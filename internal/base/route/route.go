// Package route asks the kernel which network interface an address has or is reached by.
//
// Each query runs on a borrowed stack, because its 64 KiB buffer would leave every session with a stack of 128 KiB.
package route

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/stack"
)

// Interface returns the one by which packets from local leave for remote, or "". local may be the zero value.
func Interface(local, remote netip.Addr) string { return NextHop(local, remote, "").Interface }

// A Hop is the first step of a route. It is zero if there is no route.
type Hop struct {
	Interface string
	IsRouter  bool
}

// NextHop looks up the route from local to remote. If boundTo is not empty, only the routes through that interface
// count. That is how the kernel finds the route of an RDMA NIC.
func NextHop(local, remote netip.Addr, boundTo string) Hop {
	if zone := remote.Zone(); zone != "" {
		return Hop{Interface: zone}
	}
	// Without FIBMatch, the kernel takes a peer that has no route through the interface for a neighbour.
	options := netlink.RouteGetOptions{Oif: boundTo, FIBMatch: boundTo != ""}
	if local.IsValid() && !local.IsUnspecified() {
		options.SrcAddr = local.AsSlice()
	}
	routes, err := stack.Borrow(func() ([]netlink.Route, error) { return netlink.RouteGetWithOptions(remote.AsSlice(), &options) })
	if err != nil && boundTo != "" && len(Owners(remote)) > 0 {
		return Hop{Interface: boundTo}
	} else if err != nil || len(routes) == 0 {
		return Hop{}
	}
	return Hop{Interface: cmp.Or(boundTo, nameOf(routes[0].LinkIndex)), IsRouter: routes[0].Gw != nil || routes[0].MultiPath != nil}
}

// Owners returns those that have the address, or any address at all if it is a wildcard.
func Owners(addr netip.Addr) (names []string) {
	for _, a := range addrList(nil) {
		if addr.IsUnspecified() || a.IP.Equal(net.IP(addr.AsSlice())) {
			names = append(names, nameOf(a.LinkIndex))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// nameOf uses an ioctl, because every session asks, and parsing netlink's description of a link allocates 8 KiB.
func nameOf(index int) string {
	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return ""
	}
	defer func() { _ = unix.Close(socket) }()
	var request unix.Ifreq
	request.SetUint32(uint32(index))
	if unix.IoctlIfreq(socket, unix.SIOCGIFNAME, &request) != nil {
		return ""
	}
	return request.Name()
}

// Addrs returns those of an interface that are not link-local.
func Addrs(name string) (addrs []netip.Addr) {
	link, err := linkByName(name)
	if err != nil {
		return nil
	}
	for _, a := range addrList(link) {
		if addr, ok := netip.AddrFromSlice(a.IP); ok && !addr.IsLinkLocalUnicast() {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs
}

// MTU returns that of an interface, or 0.
func MTU(name string) int {
	link, err := linkByName(name)
	if err != nil {
		return 0
	}
	return link.Attrs().MTU
}

// Detour returns the interface that has local and the one by which it reaches remote, if they differ. An address
// on a loopback or dummy interface is meant to be routed.
func Detour(local, remote netip.Addr) (owner, by string) {
	if !local.IsGlobalUnicast() || !remote.IsGlobalUnicast() {
		return "", ""
	}
	owners := Owners(local)
	by = Interface(local, remote)
	if len(owners) == 0 || by == "" || slices.Contains(owners, by) || IsVirtual(by) || IsVirtual(owners[0]) {
		return "", ""
	}
	return owners[0], by
}

// IsVirtual reports whether an interface only holds addresses, and has no link of its own.
func IsVirtual(name string) bool {
	link, err := linkByName(name)
	return err != nil || link.Attrs().Flags&net.FlagLoopback != 0 || link.Type() == "dummy" || link.Type() == "vrf"
}

func linkByName(name string) (netlink.Link, error) {
	return stack.Borrow(func() (netlink.Link, error) { return netlink.LinkByName(name) })
}

func addrList(link netlink.Link) []netlink.Addr {
	all, _ := stack.Borrow(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
	return all
}

// LinkOf returns the index of the interface that the zone of an address names, or 0.
func LinkOf(addr netip.Addr) uint32 {
	if addr.Zone() == "" {
		return 0
	}
	link, err := net.InterfaceByName(addr.Zone())
	if err != nil {
		return 0
	}
	return uint32(link.Index)
}

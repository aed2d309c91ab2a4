package host

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/sysfs"
)

// An Interface is a network interface.
type Interface struct {
	Name string
	MTU  int
	Gbps float64 `json:",omitempty"`
	// IsUp says that it has a link. IsDisabled says that it has been set down.
	IsUp, IsDisabled bool `json:",omitempty"`
	// Addrs has the IPv4 addresses first, then IPv6, and then those in 169.254/16. It has no IPv6 link-local address.
	Addrs []netip.Prefix `json:",omitempty"`
	// Bond is the bond that the interface is, that it is a member of, or that its VLAN is on.
	Bond string `json:",omitempty"`
	// Gateways has the first few routers to which it sends.
	Gateways        []netip.Addr `json:",omitempty"`
	HasDefaultRoute bool         `json:",omitempty"`
	// PKey is the partition key of an IPoIB interface.
	PKey uint16 `json:",omitempty"`
}

// isForContainers reports whether an interface only joins a host to its own containers or virtual machines.
func isForContainers(name string) bool {
	prefixes := []string{
		"docker", "podman", "virbr", "lxcbr", "lxdbr", "incusbr", "cni", "veth", "vnet", "cali", "cilium_", "lxc", "flannel", "kube-", "tunl",
		"vxlan.calico", "nodelocaldns",
	}
	id, isBridge := strings.CutPrefix(name, "br-") // Docker names the bridge of a network for 12 digits of its ID.
	return isBridge && len(id) == 12 && strings.Trim(id, "0123456789abcdef") == "" ||
		slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// isTestable reports whether an address can be the end of a test without naming its interface.
func isTestable(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() || addr.Is4() && addr.IsLinkLocalUnicast()
}

func preference(own netip.Prefix) int {
	if own.Addr().IsLinkLocalUnicast() {
		return 1 + netip.IPv6Unspecified().BitLen()
	}
	return own.Addr().BitLen()
}

// interfacesOf leaves out an interface with no address if it is loopback, a port of a bridge, or a container's.
func interfacesOf(links []netlink.Link) (all []Interface) {
	addrs, _ := netlink.AddrList(nil, netlink.FAMILY_ALL)
	byLink := make(map[int][]netip.Prefix)
	for _, a := range addrs {
		if own, err := netip.ParsePrefix(a.IPNet.String()); err == nil && isTestable(own.Addr()) {
			byLink[a.LinkIndex] = append(byLink[a.LinkIndex], own)
		}
	}
	bonds, routes := bondsOf(links), routesByLink()
	for _, link := range links {
		a := link.Attrs()
		own := describeInterface(a)
		own.Addrs, own.Bond = byLink[a.Index], cmp.Or(bonds[a.Index], bonds[a.MasterIndex])
		if link.Type() == "vlan" {
			own.Bond = bonds[a.ParentIndex]
		}
		if own.Addrs == nil && own.Bond == "" && (a.Flags&net.FlagLoopback != 0 || a.MasterIndex != 0 || isForContainers(a.Name)) {
			continue
		}
		slices.SortStableFunc(own.Addrs, func(a, b netip.Prefix) int { return preference(a) - preference(b) })
		own.Gateways, own.HasDefaultRoute, own.PKey = routes[a.Index].Gateways, routes[a.Index].HasDefaultRoute, sysfs.InterfacePKey(a.Name)
		all = append(all, own)
	}
	return all
}

func bondsOf(links []netlink.Link) map[int]string {
	bonds := make(map[int]string)
	for _, link := range links {
		if link.Type() == "bond" || link.Type() == "team" {
			bonds[link.Attrs().Index] = link.Attrs().Name
		}
	}
	return bonds
}

// routesByLink fills in only what the routes of all tables tell of each interface.
func routesByLink() map[int]Interface {
	const mostGateways, mostRoutes = 4, 1 << 14 // A host that runs BGP can have a million routes.
	found, seen := make(map[int]Interface), 0
	add := func(index int, via net.IP, isDefault bool) {
		link := found[index]
		gateway, isRouted := netip.AddrFromSlice(via)
		gateway = gateway.Unmap()
		if isRouted && len(link.Gateways) < mostGateways && !slices.Contains(link.Gateways, gateway) {
			link.Gateways = append(link.Gateways, gateway)
		}
		link.HasDefaultRoute = link.HasDefaultRoute || isDefault
		found[index] = link
	}
	// Without the routes, no interface counts as routed.
	_ = netlink.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
		isDefault := r.Table == unix.RT_TABLE_MAIN && (r.Dst == nil || strings.HasSuffix(r.Dst.String(), "/0"))
		add(r.LinkIndex, r.Gw, isDefault)
		for _, hop := range r.MultiPath {
			add(hop.LinkIndex, hop.Gw, isDefault)
		}
		seen++
		return seen < mostRoutes
	})
	return found
}

func describeInterface(a *netlink.LinkAttrs) Interface {
	return Interface{
		Name: a.Name, MTU: a.MTU, Gbps: sysfs.InterfaceGbps(a.Name), IsUp: a.Flags&net.FlagRunning != 0, IsDisabled: a.Flags&net.FlagUp == 0,
	}
}

// ReadInterface returns the present state of one interface, without its addresses and its routes.
func ReadInterface(name string) (_ Interface, exists bool) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return Interface{}, false
	}
	return describeInterface(link.Attrs()), true
}

// Interface returns the interface of that name. If the snapshot lacks it, the result has only the name.
func (s *Snapshot) Interface(name string) Interface {
	if i := slices.IndexFunc(s.Interfaces, func(link Interface) bool { return link.Name == name }); i >= 0 {
		return s.Interfaces[i]
	}
	return Interface{Name: name}
}

func (s *Snapshot) interfaceOf(addr netip.Addr) Interface {
	for _, link := range s.Interfaces {
		if slices.ContainsFunc(link.Addrs, func(own netip.Prefix) bool { return own.Addr() == addr }) {
			return link
		}
	}
	return s.Interface(addr.Zone())
}

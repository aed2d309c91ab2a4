package host

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/krpingd/krpingd/internal/base/route"
)

// A SharedSubnet has addresses on several interfaces.
type SharedSubnet struct {
	Prefix  netip.Prefix
	Members []SubnetMember
}

// A SubnetMember is one interface of a SharedSubnet, with the settings that keep it apart from the others.
type SubnetMember struct {
	Interface string
	Addr      netip.Addr
	// RouteBy is the interface by which Addr reaches the subnet.
	RouteBy                                     string
	ARPIgnore, ARPAnnounce, ARPFilter, RPFilter int
}

// maxSubnetBits leaves out point-to-point links, which have no room for a peer beside two interfaces of this host.
const maxSubnetBits = 29

// sharedSubnets is for IPv4, whose ARP answers for any address of the host on any interface.
func sharedSubnets(links []netlink.Link) (shared []SharedSubnet) {
	names := make(map[int]string)
	for _, link := range links {
		if a := link.Attrs(); a.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp && a.MasterIndex == 0 { // A VRF keeps its interfaces apart.
			names[a.Index] = a.Name
		}
	}
	members := make(map[netip.Prefix][]SubnetMember)
	addrs, _ := netlink.AddrList(nil, netlink.FAMILY_V4)
	for _, a := range addrs {
		prefix, err := netip.ParsePrefix(a.IPNet.String())
		name, subnet := names[a.LinkIndex], prefix.Masked()
		isKnown := slices.ContainsFunc(members[subnet], func(m SubnetMember) bool { return m.Interface == name })
		if err == nil && name != "" && prefix.Bits() <= maxSubnetBits && !prefix.Addr().IsLinkLocalUnicast() && !isKnown {
			members[subnet] = append(members[subnet], SubnetMember{Interface: name, Addr: prefix.Addr()})
		}
	}
	for prefix, all := range members {
		if len(all) > 1 {
			shared = append(shared, describeSubnet(prefix, all))
		}
	}
	slices.SortFunc(shared, func(a, b SharedSubnet) int { return cmp.Compare(a.Prefix.String(), b.Prefix.String()) })
	return shared
}

func describeSubnet(prefix netip.Prefix, members []SubnetMember) SharedSubnet {
	other := prefix.Addr().Next()
	for slices.ContainsFunc(members, func(m SubnetMember) bool { return m.Addr == other }) {
		other = other.Next()
	}
	for i := range members {
		m := &members[i]
		m.RouteBy = route.Interface(m.Addr, other)
		m.ARPIgnore, m.ARPAnnounce = m.setting("arp_ignore"), m.setting("arp_announce")
		m.ARPFilter, m.RPFilter = m.setting("arp_filter"), m.setting("rp_filter")
	}
	return SharedSubnet{Prefix: prefix, Members: members}
}

// setting is the larger of the interface's and that for all, which is what the kernel uses.
func (m *SubnetMember) setting(name string) (value int) {
	for _, scope := range []string{"all", m.Interface} {
		text, _ := os.ReadFile("/proc/sys/net/ipv4/conf/" + scope + "/" + name)
		n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		value = max(value, n)
	}
	return value
}

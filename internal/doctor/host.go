package doctor

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

// hostFacts is what a host can tell of itself.
type hostFacts struct {
	Name string
	// Devices are the kernel's.
	Devices []deviceFacts `json:",omitempty"`
	// Driverless has the RDMA-capable NICs, if the kernel has no RDMA device at all.
	Driverless []devices.NIC  `json:",omitempty"`
	Subnets    []sharedSubnet `json:",omitempty"`
	// Memlock is nil if there is no limit.
	Memlock *uint64 `json:",omitempty"`
}

type deviceFacts struct {
	Name, Error string
	Obstacle    ibverbs.Obstacle `json:",omitempty"`
	Transport   verbs.Transport
	PCIe        sysfs.PCIe
	Bridges     []sysfs.PCIe `json:",omitempty"`
	// FarFrom lists the CPUs of the device's NUMA node, if this process may run on none of them.
	FarFrom string
	Ports   []portFacts
}

type portFacts struct {
	Number           int
	State, Interface string
	Gbps             float64
	MTU              int
	// Addrs leaves out those that are link-local.
	Addrs []netip.Addr
	GIDs  []devices.GID
	// Errors has the counters of the physical link that are not 0.
	Errors map[string]uint64 `json:",omitempty"`
}

// A sharedSubnet has addresses on several interfaces.
type sharedSubnet struct {
	Prefix  netip.Prefix
	Members []subnetMember
}

type subnetMember struct {
	Interface string
	Addr      netip.Addr
	// RouteBy is the interface by which Addr reaches the subnet.
	RouteBy                                     string
	ARPIgnore, ARPAnnounce, ARPFilter, RPFilter int
}

// Host checks this host. It changes nothing. With a default device in the set it checks only that one.
func Host(set *devices.Set) *Report {
	r := newReport()
	facts := gatherHost(set, set.Default)
	facts.describe(r)
	facts.check(r, set.Default != "")
	return r
}

// gatherHost looks at the named device, or at all.
func gatherHost(set *devices.Set, only string) hostFacts {
	h := hostFacts{Memlock: memlock()}
	h.Name, _ = os.Hostname()
	if !set.IsSoftware(only) {
		for _, d := range set.Describe() {
			if !set.IsSoftware(d.Name) && (only == "" || d.Name == only) {
				h.Devices = append(h.Devices, gatherDevice(d))
			}
		}
	}
	if only == "" && len(h.Devices) == 0 {
		h.Driverless = set.NICs()
	}
	links, _ := netlink.LinkList()
	h.Subnets = sharedSubnets(links)
	if len(h.Devices) > 0 {
		h.Subnets = slices.DeleteFunc(h.Subnets, func(s sharedSubnet) bool {
			return !slices.ContainsFunc(s.Members, func(m subnetMember) bool { return h.hasPortOn(m.Interface) })
		})
	}
	return h
}

func (h *hostFacts) hasPortOn(name string) bool {
	return slices.ContainsFunc(h.Devices, func(d deviceFacts) bool {
		return slices.ContainsFunc(d.Ports, func(p portFacts) bool { return p.Interface == name })
	})
}

func gatherDevice(from devices.Description) deviceFacts {
	sys := sysfs.Device(from.Name)
	d := deviceFacts{Name: from.Name, Error: from.Error, Obstacle: from.Obstacle, Transport: from.Transport, PCIe: from.PCIe, Bridges: sys.Bridges()}
	if local := sys.LocalCPUs(); local != "" && !mayRunOnAny(sysfs.ParseCPUs(local)) {
		d.FarFrom = local
	}
	for _, port := range from.Ports {
		p := portFacts{Number: port.Port, State: port.State, Interface: port.Interface, Gbps: port.Gbps, MTU: port.MTU, GIDs: port.GIDs}
		p.Addrs = slices.DeleteFunc(slices.Clone(port.Addrs), netip.Addr.IsLinkLocalUnicast)
		if len(p.Addrs) == 0 { // as when the connection manager finds no GID for them
			p.Addrs = route.Addrs(port.Interface)
		}
		if p.Number == 1 || len(p.Addrs) > 0 { // a switchdev NIC has hundreds more
			p.Errors = sys.NamedCounters(p.Number, slices.Collect(maps.Keys(toleratedErrors))...)
			maps.DeleteFunc(p.Errors, func(_ string, count uint64) bool { return count == 0 })
		}
		d.Ports = append(d.Ports, p)
	}
	return d
}

func mayRunOnAny(cpus unix.CPUSet) bool {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(os.Getpid(), &allowed) != nil {
		return true
	}
	for i := range cpus {
		allowed[i] &= cpus[i]
	}
	return allowed.Count() > 0
}

func memlock() *uint64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY || mayLockAnything() {
		return nil
	}
	return &limit.Cur
}

// mayLockAnything looks for CAP_IPC_LOCK, which counts only in the first user namespace.
func mayLockAnything() bool {
	var caps [2]unix.CapUserData
	users, _ := os.ReadFile("/proc/self/uid_map")
	return unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) == nil &&
		caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && slices.Equal(strings.Fields(string(users)), []string{"0", "0", "4294967295"})
}

// sharedSubnets is for IPv4, whose ARP answers for any address of the host on any interface.
func sharedSubnets(links []netlink.Link) (shared []sharedSubnet) {
	names := make(map[int]string)
	for _, link := range links {
		if a := link.Attrs(); a.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp && a.MasterIndex == 0 { // a VRF keeps its own apart
			names[a.Index] = a.Name
		}
	}
	members := make(map[netip.Prefix][]subnetMember)
	addrs, _ := netlink.AddrList(nil, netlink.FAMILY_V4)
	for _, a := range addrs {
		prefix, err := netip.ParsePrefix(a.IPNet.String())
		name, subnet := names[a.LinkIndex], prefix.Masked()
		isKnown := slices.ContainsFunc(members[subnet], func(m subnetMember) bool { return m.Interface == name })
		if err == nil && name != "" && prefix.Bits() <= 29 && !prefix.Addr().IsLinkLocalUnicast() && !isKnown {
			members[subnet] = append(members[subnet], subnetMember{Interface: name, Addr: prefix.Addr()})
		}
	}
	for prefix, all := range members {
		if len(all) > 1 {
			shared = append(shared, describeSubnet(prefix, all))
		}
	}
	slices.SortFunc(shared, func(a, b sharedSubnet) int { return cmp.Compare(a.Prefix.String(), b.Prefix.String()) })
	return shared
}

func describeSubnet(prefix netip.Prefix, members []subnetMember) sharedSubnet {
	other := prefix.Addr().Next()
	for slices.ContainsFunc(members, func(m subnetMember) bool { return m.Addr == other }) {
		other = other.Next()
	}
	for i := range members {
		m := &members[i]
		m.RouteBy = route.Interface(m.Addr, other)
		m.ARPIgnore, m.ARPAnnounce = m.setting("arp_ignore"), m.setting("arp_announce")
		m.ARPFilter, m.RPFilter = m.setting("arp_filter"), m.setting("rp_filter")
	}
	return sharedSubnet{Prefix: prefix, Members: members}
}

// setting is the larger of the interface's and that for all, which is what the kernel uses.
func (m *subnetMember) setting(name string) (value int) {
	for _, scope := range []string{"all", m.Interface} {
		text, _ := os.ReadFile("/proc/sys/net/ipv4/conf/" + scope + "/" + name)
		n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		value = max(value, n)
	}
	return value
}

// Package host describes one host as plain data: its RDMA devices, their ports, its addresses, its routes and its counters.
//
// [Take] does the I/O. Everything that is decided from a [Snapshot] is a pure function of it, so a snapshot can be sent to
// another host, or made up by a test. endpoint.go has the rule that chooses what to test.
package host

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
)

// A Snapshot is a host at one moment.
type Snapshot struct {
	Name string
	// Named is the device that the user has named, if any. SoftwareTransport is set if that is a software device.
	Named             string          `json:",omitempty"`
	SoftwareTransport verbs.Transport `json:",omitempty"`
	// Devices has the kernel's devices, or only the named one.
	Devices []Device `json:",omitempty"`
	// Interfaces has those with an address that is neither loopback nor link-local.
	Interfaces []Interface `json:",omitempty"`

	// Only [Take] fills in the fields below.

	Machine Machine `json:",omitzero"`
	// Driverless has the RDMA-capable NICs, if the kernel has no RDMA device at all.
	Driverless []devices.NIC  `json:",omitempty"`
	Subnets    []SharedSubnet `json:",omitempty"`
	// Memlock is how many bytes this process may lock. It is nil if there is no limit.
	Memlock *uint64 `json:",omitempty"`
}

// A Machine identifies what a host runs on. Hosts that have the same Kernel share its CPUs, as containers do.
// Hosts that also have the same Stack are one host.
type Machine struct {
	Kernel, Stack string
	CPUs          int
}

// An Interface is a network interface. Its IPv4 addresses come first.
type Interface struct {
	Name  string
	MTU   int
	Gbps  float64 `json:",omitempty"`
	IsUp  bool
	Addrs []netip.Prefix
}

// TakePorts returns as much of a snapshot as is needed to choose endpoints. It costs less than [Take].
func TakePorts(set *devices.Set) Snapshot {
	links, _ := netlink.LinkList() // Without them the host has no endpoint, and its findings say so.
	return takePorts(set, links)
}

func takePorts(set *devices.Set, links []netlink.Link) Snapshot {
	s := Snapshot{Named: set.Default, Interfaces: interfacesOf(links)}
	s.Name, _ = os.Hostname()
	if set.IsSoftware(s.Named) {
		device, _ := set.Named(s.Named)
		s.SoftwareTransport = device.Info().Transport
		return s
	}
	for _, entry := range set.Kernel.Devices() {
		if s.Named == "" || entry.Name == s.Named {
			s.Devices = append(s.Devices, describe(entry))
		}
	}
	return s
}

// Take returns the whole snapshot. It changes nothing on the host.
func Take(set *devices.Set) Snapshot {
	links, _ := netlink.LinkList()
	s := takePorts(set, links)
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without these two, the host counts as a machine of its own.
	stack, _ := os.Readlink("/proc/self/ns/net")
	s.Machine, s.Memlock = Machine{Kernel: string(boot), Stack: stack, CPUs: runtime.NumCPU()}, memlock()
	for i := range s.Devices {
		s.addHealth(&s.Devices[i])
	}
	if s.Named == "" && len(s.Devices) == 0 {
		s.Driverless = set.NICs()
	}
	s.Subnets = slices.DeleteFunc(sharedSubnets(links), func(subnet SharedSubnet) bool {
		return len(s.Devices) > 0 && !slices.ContainsFunc(subnet.Members, func(m SubnetMember) bool {
			_, port := s.portOf(m.Interface, m.Addr)
			return port != nil
		})
	})
	return s
}

func interfacesOf(links []netlink.Link) (all []Interface) {
	addrs, _ := netlink.AddrList(nil, netlink.FAMILY_ALL)
	byLink := make(map[int][]netip.Prefix)
	for _, a := range addrs {
		if own, err := netip.ParsePrefix(a.IPNet.String()); err == nil && own.Addr().IsGlobalUnicast() {
			byLink[a.LinkIndex] = append(byLink[a.LinkIndex], own)
		}
	}
	for _, link := range links {
		a := link.Attrs()
		if own := byLink[a.Index]; own != nil {
			slices.SortStableFunc(own, func(a, b netip.Prefix) int { return cmp.Compare(a.Addr().BitLen(), b.Addr().BitLen()) })
			all = append(all, describeInterface(a, own))
		}
	}
	return all
}

func describeInterface(a *netlink.LinkAttrs, addrs []netip.Prefix) Interface {
	return Interface{Name: a.Name, MTU: a.MTU, Gbps: sysfs.InterfaceGbps(a.Name), IsUp: a.Flags&net.FlagRunning != 0, Addrs: addrs}
}

// ReadInterface returns the present state of one interface, without its addresses.
func ReadInterface(name string) (_ Interface, exists bool) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return Interface{}, false
	}
	return describeInterface(link.Attrs(), nil), true
}

func (s *Snapshot) addHealth(d *Device) {
	sys := sysfs.Device(d.Name)
	d.Bridges = sys.Bridges()
	if local := sys.LocalCPUs(); local != "" && !mayRunOnAny(sysfs.ParseCPUs(local)) {
		d.FarFrom = local
	}
	for i, p := range d.Ports {
		if p.Port == 1 || len(s.AddrsOf(p)) > 0 { // A switchdev NIC has hundreds of further ports.
			d.Ports[i].LinkErrors = sys.NamedCounters(p.Port, linkErrorCounters...)
			maps.DeleteFunc(d.Ports[i].LinkErrors, func(_ string, count uint64) bool { return count == 0 })
		}
	}
}

// AddrsOf returns the addresses of a port, without the link-local ones. If the kernel has given the port none, as happens
// when their GIDs are missing, it returns those of the port's interface.
func (s *Snapshot) AddrsOf(p Port) []netip.Addr {
	addrs := slices.DeleteFunc(slices.Clone(p.Addrs), netip.Addr.IsLinkLocalUnicast)
	if i := slices.IndexFunc(s.Interfaces, func(link Interface) bool { return link.Name == p.Interface }); i >= 0 && len(addrs) == 0 {
		for _, own := range s.Interfaces[i].Addrs {
			addrs = append(addrs, own.Addr())
		}
	}
	return addrs
}

// Narrow returns only the facts that concern one address of the host, which are all that a stranger is told.
// If no port has the address, each device keeps its first port, with one address.
func (s *Snapshot) Narrow(addr netip.Addr) Snapshot {
	n := Snapshot{Name: s.Name, Named: s.Named, SoftwareTransport: s.SoftwareTransport, Memlock: s.Memlock}
	link := s.interfaceOf(addr)
	if d, p := s.portOf(link.Name, addr); p != nil {
		n.Devices = []Device{d.narrow(*p, []netip.Addr{addr})}
		n.Interfaces = []Interface{{Name: p.Interface, Addrs: []netip.Prefix{netip.PrefixFrom(addr, addr.BitLen())}}}
	} else {
		for _, d := range s.Devices {
			if len(d.Ports) > 0 {
				addrs := s.AddrsOf(d.Ports[0])
				d = d.narrow(d.Ports[0], addrs[:min(len(addrs), 1)])
			}
			n.Devices = append(n.Devices, d)
		}
	}
	n.Subnets = slices.DeleteFunc(slices.Clone(s.Subnets), func(subnet SharedSubnet) bool { return !subnet.Prefix.Contains(addr) })
	if len(s.Driverless) > 0 {
		i := slices.IndexFunc(s.Driverless, func(nic devices.NIC) bool { return slices.Contains(nic.Interfaces, link.Name) })
		n.Driverless = s.Driverless[max(i, 0):][:1]
	}
	return n
}

// narrow keeps one port, and the GIDs of the given address. It drops what identifies the hardware.
func (d Device) narrow(p Port, addrs []netip.Addr) Device {
	p.Addrs = addrs
	p.GIDs = slices.DeleteFunc(slices.Clone(p.GIDs), func(gid GID) bool { return !slices.ContainsFunc(addrs, gid.IsOf) })
	d.Ports, d.GUID, d.Firmware, d.Features = []Port{p}, "", "", nil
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

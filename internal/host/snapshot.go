// Package host describes one host as plain data: its RDMA devices, their ports, its addresses, its routes and its counters.
//
// [Take] does the I/O. Everything that is decided from a [Snapshot] is a pure function of it, so a snapshot can be sent to
// another host, or made up by a test. endpoint.go has the rule that chooses what to test.
package host

import (
	"cmp"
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
	Devices    []Device    `json:",omitempty"`
	Interfaces []Interface `json:",omitempty"`
	// Classes has the traffic classes that the host is set up to use.
	Classes []Class `json:",omitempty"`

	// Only [Take] fills in the fields below.

	Machine Machine `json:",omitzero"`
	// Driverless has the RDMA-capable NICs that have no RDMA device.
	Driverless []devices.NIC  `json:",omitempty"`
	Subnets    []SharedSubnet `json:",omitempty"`
	// Memlock is how many bytes a program may lock when it starts as this one did. It is nil if there is no limit.
	Memlock *uint64 `json:",omitempty"`
}

// A Machine identifies what a host runs on. Hosts that have the same Kernel share its CPUs, as containers do.
// Hosts that also have the same Stack are one host.
type Machine struct {
	Kernel, Stack string
	CPUs          int
	// GPUs counts those on the PCI bus.
	GPUs int `json:",omitempty"`
	// Release is the version of the kernel, as uname -r gives it.
	Release string `json:",omitempty"`
	// SlurmLeaf is the host's switch, if Slurm has started this program and knows the topology.
	SlurmLeaf string `json:",omitempty"`
}

// slurmLeaf takes an address such as top.leaf1.node01, and its pattern switch.switch.node.
func slurmLeaf(address, pattern string) string {
	switches, names := strings.Count(pattern, "switch"), strings.Split(address, ".")
	if switches == 0 || switches >= len(names) {
		return ""
	}
	return names[switches-1]
}

// TakePorts returns as much of a snapshot as is needed to choose endpoints. It costs less than [Take].
func TakePorts(set *devices.Set) Snapshot {
	links, _ := netlink.LinkList() // Without them the host has no endpoint, and its findings say so.
	return takePorts(set, links)
}

func takePorts(set *devices.Set, links []netlink.Link) Snapshot {
	s := Snapshot{Named: set.Default, Interfaces: interfacesOf(links)}
	s.Name, _ = os.Hostname()
	s.Classes = ClassesOfJobs()
	if set.IsSoftware(s.Named) {
		device, _ := set.Named(s.Named)
		s.SoftwareTransport = device.Info().Transport
	} else {
		s.addDevices(set)
	}
	for _, e := range s.Endpoints(nil) {
		if e.Transport != verbs.InfiniBand {
			s.Classes = AddClasses(s.Classes, losslessClasses(s.physicalLink(e))...)
		}
	}
	return s
}

func (s *Snapshot) addDevices(set *devices.Set) {
	for _, entry := range set.Kernel.Devices() {
		if s.Named != "" && entry.Name != s.Named {
			continue
		}
		d, sys := describe(entry), sysfs.Device(entry.Name)
		for i, p := range d.Ports {
			if i < mostPhysicalPorts {
				d.Ports[i].Link, d.Ports[i].DefaultTOS = cmp.Or(cmp.Or(sys.Interfaces(p.Port)...), p.Interface), sys.DefaultTOS(p.Port)
			}
			if d.Transport == verbs.InfiniBand {
				d.Ports[i].PKeys = sys.PKeys(p.Port)
			}
		}
		s.Devices = append(s.Devices, d)
	}
}

// mostPhysicalPorts is how many cables one device can have. A switchdev NIC has hundreds of further ports.
const mostPhysicalPorts = 4

// physicalLink returns the interface of an endpoint's cable, which differs from the endpoint's own for a VLAN or a bond.
func (s *Snapshot) physicalLink(e Endpoint) string {
	if _, p := s.portOf(e.Interface, e.Addr()); p != nil {
		return p.Link
	}
	return e.Interface
}

// lacksDevice reports whether a NIC should have an RDMA device of its own, and has none. The members of a bond may share one.
func (s *Snapshot) lacksDevice(nic devices.NIC) bool {
	if len(s.Devices) == 0 {
		return true
	}
	isServed := func(name string) bool {
		bond := s.Interface(name).Bond
		return slices.ContainsFunc(s.Devices, func(d Device) bool {
			return slices.ContainsFunc(d.Ports, func(p Port) bool { return p.Link == name || bond != "" && s.Interface(p.Link).Bond == bond })
		})
	}
	return !nic.HasDevice && !nic.IsSpare && !slices.ContainsFunc(nic.Interfaces, isServed)
}

// Take returns the whole snapshot. It changes nothing on the host.
func Take(set *devices.Set) Snapshot {
	links, _ := netlink.LinkList()
	s := takePorts(set, links)
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without these two, the host counts as a machine of its own.
	stack, _ := os.Readlink("/proc/self/ns/net")
	s.Machine, s.Memlock = Machine{Kernel: string(boot), Stack: stack, CPUs: runtime.NumCPU()}, memlock(set.Memlock)
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	s.Machine.Release, s.Machine.GPUs = strings.TrimSpace(string(release)), len(sysfs.GPUs())
	s.Machine.SlurmLeaf = slurmLeaf(os.Getenv("SLURM_TOPOLOGY_ADDR"), os.Getenv("SLURM_TOPOLOGY_ADDR_PATTERN"))
	for i := range s.Devices {
		s.addHealth(&s.Devices[i])
	}
	if s.Named == "" {
		s.Driverless = slices.DeleteFunc(set.NICs(), func(nic devices.NIC) bool { return !s.lacksDevice(nic) })
	}
	s.Subnets = slices.DeleteFunc(sharedSubnets(links), func(subnet SharedSubnet) bool {
		return len(s.Devices) > 0 && !slices.ContainsFunc(subnet.Members, func(m SubnetMember) bool {
			_, port := s.portOf(m.Interface, m.Addr)
			return port != nil
		})
	})
	return s
}

func (s *Snapshot) addHealth(d *Device) {
	sys := sysfs.Device(d.Name)
	d.Bridges, d.IsVirtual = sys.Bridges(), sys.IsVirtualFunction()
	if local := sys.LocalCPUs(); local != "" && !mayRunOnAny(sysfs.ParseCPUs(local)) {
		d.FarFrom = local
	}
	for i, p := range d.Ports {
		if i < mostPhysicalPorts || len(s.AddrsOf(p)) > 0 {
			d.Ports[i].LinkErrors = ReadLinkErrors(d.Name, p.Port, d.Transport, p.Link)
		}
	}
}

// AddrsOf returns the addresses of a port, without those of IPv6 that are link-local. If the kernel has given the port
// none, as happens when their GIDs are missing, it returns those of the port's interface that no other port has.
func (s *Snapshot) AddrsOf(p Port) []netip.Addr {
	addrs := slices.DeleteFunc(slices.Clone(p.Addrs), func(addr netip.Addr) bool { return !isTestable(addr) })
	if len(addrs) > 0 {
		return addrs
	}
	for _, own := range s.Interface(p.Interface).Addrs {
		if _, owner := s.portOf("", own.Addr()); owner == nil {
			addrs = append(addrs, own.Addr())
		}
	}
	return addrs
}

// Narrow returns only the facts that concern one address of the host, which are all that a stranger is told.
// The address may be the GID of an InfiniBand port. If no port has it, each device keeps its first port, with one address.
func (s *Snapshot) Narrow(addr netip.Addr) Snapshot {
	n := Snapshot{Name: s.Name, Named: s.Named, SoftwareTransport: s.SoftwareTransport, Memlock: s.Memlock, Classes: s.Classes}
	link := s.interfaceOf(addr)
	if link.Name != "" {
		n.Interfaces = []Interface{{Name: link.Name, MTU: link.MTU, IsDisabled: link.IsDisabled, Addrs: []netip.Prefix{link.prefixOf(addr)}}}
	}
	if d, p := s.portOf(link.Name, addr); p != nil && link.Name != "" {
		n.Devices = []Device{d.narrow(*p, []netip.Addr{addr})}
	} else if p != nil {
		n.Devices = []Device{d.narrow(*p, nil)}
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
	i := slices.IndexFunc(s.Driverless, func(nic devices.NIC) bool { return slices.Contains(nic.Interfaces, link.Name) })
	if i >= 0 || len(s.Devices) == 0 && len(s.Driverless) > 0 {
		n.Driverless = s.Driverless[max(i, 0):][:1]
	}
	return n
}

func (link Interface) prefixOf(addr netip.Addr) netip.Prefix {
	if i := slices.IndexFunc(link.Addrs, func(own netip.Prefix) bool { return own.Addr() == addr }); i >= 0 {
		return link.Addrs[i]
	}
	return netip.PrefixFrom(addr, addr.BitLen())
}

// narrow keeps one port, and the GIDs that a test of the given address needs. It drops the other facts that identify the hardware.
func (d Device) narrow(p Port, addrs []netip.Addr) Device {
	p.Addrs = addrs
	if d.Transport == verbs.InfiniBand {
		p.GIDs = p.GIDs[:min(len(p.GIDs), 1)]
	} else {
		p.GIDs = slices.DeleteFunc(slices.Clone(p.GIDs), func(gid GID) bool { return !slices.ContainsFunc(addrs, gid.IsOf) })
	}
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

func memlock(limit uint64) *uint64 {
	if limit == unix.RLIM_INFINITY || mayLockAnything() {
		return nil
	}
	return &limit
}

// mayLockAnything looks for CAP_IPC_LOCK, which counts only in the first user namespace.
func mayLockAnything() bool {
	var caps [2]unix.CapUserData
	users, _ := os.ReadFile("/proc/self/uid_map")
	return unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) == nil &&
		caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && slices.Equal(strings.Fields(string(users)), []string{"0", "0", "4294967295"})
}

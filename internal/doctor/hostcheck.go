package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

// toleratedErrors has the counters of the physical link, and what a sound one gathers while it comes up.
var toleratedErrors = map[string]uint64{
	"symbol_error": 0, "port_rcv_errors": 0, "link_error_recovery": 0, "local_link_integrity_errors": 0,
	"excessive_buffer_overrun_errors": 0, "link_downed": 2,
}

// enoughMemlock is less than MPI and NCCL jobs register.
const enoughMemlock = 1 << 30

const roceV2 = "RoCE v2"

func (h *hostFacts) describe(r *Report) {
	for _, d := range h.Devices {
		for i, p := range d.Ports {
			if i == 0 || len(p.Addrs) > 0 {
				r.note("%s port %d: %s", d.Name, p.Number, p.summary(d.Transport))
			}
		}
	}
	if len(h.Devices) == 0 {
		r.note("%s: looked at drivers and subnets", h.Name)
	} else {
		r.note("%s: looked at drivers, ports, addresses, GIDs, locked memory, subnets, PCIe, NUMA and error counters", h.Name)
	}
}

func (p portFacts) summary(transport verbs.Transport) string {
	parts := []string{string(transport), p.State}
	if p.Gbps > 0 {
		parts = append(parts, fmt.Sprint(p.Gbps, " Gb/s"))
	}
	if p.MTU > 0 {
		parts = append(parts, fmt.Sprint("MTU ", p.MTU))
	}
	for _, addr := range p.Addrs {
		parts = append(parts, fmt.Sprint(addr, " on ", p.Interface))
	}
	return strings.Join(parts, ", ")
}

func (h *hostFacts) find(r *Report, cause Cause, cure, format string, args ...any) {
	r.add(Finding{Cause: cause, Hosts: []string{h.Name}, Text: fmt.Sprintf(format, args...), Cure: cure})
}

// check adds the host's findings. isNamed says that the user has chosen the device.
func (h *hostFacts) check(r *Report, isNamed bool) {
	if len(h.Devices) == 0 && !isNamed {
		h.findNoDevice(r)
	}
	for _, d := range h.Devices {
		h.checkDevice(r, d)
	}
	if len(h.Devices) > 0 && h.Memlock != nil && *h.Memlock < enoughMemlock {
		h.find(r, Memlock, Cure("on "+h.Name+", then log in again. A service takes LimitMEMLOCK=infinity, and a container --ulimit memlock=-1",
			"echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf"),
			"This user may lock only %d KiB of memory on %s (ulimit -l), and a NIC locks every buffer and queue.", *h.Memlock>>10, h.Name)
	}
	for _, s := range h.Subnets {
		h.checkSubnet(r, s)
	}
}

// findNoDevice is for a host whose kernel has no RDMA device.
func (h *hostFacts) findNoDevice(r *Report) {
	if len(h.Driverless) == 0 {
		h.find(r, SoftwareOnly, Cure("on "+h.Name+", lists its NICs. To test only the network, in software, give --device roce0 or --device iwarp0",
			"lspci -k -d ::0200; lspci -k -d ::0207"),
			"%s has no RDMA device in its kernel, and no RDMA-capable NIC was found there. No RDMA was tested.", h.Name)
		return
	}
	modules, others := devices.ModulesFor(h.Driverless), ""
	if more := len(h.Driverless) - 1; more > 0 {
		others = fmt.Sprintf(", or for the host's %d other such NICs", more)
	}
	h.find(r, NoDriver, Cure("on "+h.Name+". If no device appears, RDMA may be off in the firmware of the NIC",
		"sudo modprobe -a"+strings.Repeat(" %s", len(modules)), modules...),
		"%s of %s is an RDMA NIC, but the kernel has no RDMA device for it%s.", h.Driverless[0].Name, h.Name, others)
}

// cureFor returns the cure for a kernel device that cannot be opened.
func (h *hostFacts) cureFor(obstacle ibverbs.Obstacle) string {
	on := "on " + h.Name
	switch obstacle {
	case ibverbs.NotBuilt:
		return Cure(on+". Replace this krpingd with one that lists the provider ibverbs, such as that of the .deb or the .rpm", "krpingd --version")
	case ibverbs.NoConnections:
		return Cure(on+". krpingd cannot test this kind of NIC, so name another with --device", "krpingd devices")
	case ibverbs.NoModules:
		return Cure(on+". A container needs --device /dev/infiniband", "sudo modprobe -a ib_uverbs rdma_ucm")
	case ibverbs.NotGranted:
		return Cure(on+". Give the container this device too, or name another with --device", "ls -l /dev/infiniband")
	case ibverbs.NoPermission:
		return Cure(on, "sudo chmod 666 /dev/infiniband/uverbs* /dev/infiniband/rdma_cm")
	case ibverbs.NoProvider:
		return Cure(on+". On RPM systems the package is libibverbs", "sudo apt-get install ibverbs-providers")
	}
	return Cure(on+", shows what the driver has logged", "sudo dmesg | tail")
}

func (p portFacts) isUsable() bool { return p.State == "active" && len(p.Addrs) > 0 }

func (d deviceFacts) isUsable() bool { return slices.ContainsFunc(d.Ports, portFacts.isUsable) }

func (h *hostFacts) checkDevice(r *Report, d deviceFacts) {
	if d.Error != "" {
		h.find(r, NoDriver, h.cureFor(d.Obstacle), "On %s: %s.", h.Name, d.Error)
		return
	}
	othersWork := slices.ContainsFunc(h.Devices, deviceFacts.isUsable)
	for i, p := range d.Ports {
		// A port with no address is in use only if it is the best that there is, or an Ethernet uplink with a cable.
		isSpare := othersWork && (p.State != "active" || d.Transport == verbs.InfiniBand)
		if len(p.Addrs) > 0 || i == 0 && !d.isUsable() && !isSpare {
			h.checkPort(r, d, p)
		}
	}
	h.checkPCIe(r, d)
	if d.FarFrom != "" {
		h.find(r, FarNUMA, Cure("on "+h.Name+", starts a shell on the near CPUs", `taskset -c %s "$SHELL"`, d.FarFrom),
			"%s of %s is attached to CPUs %s, and this process may run on none of them. That adds latency and can cap bandwidth.", d.Name, h.Name, d.FarFrom)
	}
}

func (h *hostFacts) checkPort(r *Report, d deviceFacts, p portFacts) {
	port, netdev := fmt.Sprintf("Port %d of %s on %s", p.Number, d.Name, h.Name), cmp.Or(p.Interface, "INTERFACE")
	switch {
	case p.State == "down" && d.Transport == verbs.InfiniBand:
		h.find(r, PortDown, Cure("on "+h.Name+". Check the cable and the switch port", "ibstat %s %s", d.Name, strconv.Itoa(p.Number)), "%s is down.", port)
	case p.State == "down":
		h.find(r, PortDown, Cure("on "+h.Name+". If it stays down, check the cable and the switch port", "sudo ip link set dev %s up", netdev), "%s is down.", port)
	case p.State != "active":
		h.find(r, PortDown, Cure("on one host of the fabric", "sudo systemctl start opensm"), "%s has a link, but stays in the state %s: no subnet manager has set it up.", port, p.State)
	case len(p.Addrs) == 0 && d.Transport == verbs.InfiniBand:
		h.find(r, NoAddress, Cure("on "+h.Name+", with an address of the fabric", "sudo modprobe ib_ipoib; sudo ip addr add ADDRESS/BITS dev %s", netdev),
			"%s is active, but has no IPoIB address, by which connections are made.", port)
	case len(p.Addrs) == 0:
		h.find(r, NoAddress, Cure("on "+h.Name+", with an address of the fabric", "sudo ip addr add ADDRESS/BITS dev %s", netdev),
			"%s is active, but has no IP address, by which connections are made.", port)
	case d.Transport == verbs.RoCE && len(p.GIDs) > 0:
		h.checkGIDs(r, p, port)
	}
	var risen []string
	for _, name := range slices.Sorted(maps.Keys(p.Errors)) {
		if p.Errors[name] > toleratedErrors[name] {
			risen = append(risen, fmt.Sprint(name, " ", p.Errors[name]))
		}
	}
	if risen != nil {
		h.find(r, LinkErrors, Cure("on "+h.Name+". If they go on rising, reseat or replace the cable or the optics", "grep -r . /sys/class/infiniband/%s/ports/%s/counters", d.Name, strconv.Itoa(p.Number)),
			"%s has counted errors of the physical link since its driver was loaded: %s.", port, strings.Join(risen, ", "))
	}
}

// gidTypes lists those that a port has for an address. A driver that does not say is taken for v2.
func (p portFacts) gidTypes(addr netip.Addr) (types []string) {
	for _, gid := range p.GIDs {
		if isGIDOf(gid, addr) {
			types = append(types, cmp.Or(gid.Type, roceV2))
		}
	}
	return types
}

func isGIDOf(gid devices.GID, addr netip.Addr) bool { return gid.Addr.Unmap() == addr.WithZone("") }

func (h *hostFacts) checkGIDs(r *Report, p portFacts, port string) {
	for _, addr := range p.Addrs {
		types := p.gidTypes(addr)
		if !slices.Contains(types, roceV2) {
			h.find(r, GIDMismatch, Cure("on "+h.Name+", fills the GID table anew. RoCE v2 may also be off in the firmware", "sudo ip link set dev %[1]s down; sudo ip link set dev %[1]s up", p.Interface),
				"%s has no RoCE v2 GID for its address %v, and so cannot reach a v2 peer. Its GIDs for it: %s.", port, addr, cmp.Or(strings.Join(types, ", "), "none"))
		}
	}
}

// lanesGbps is what a link carries each way, less its line code.
func lanesGbps(speed float64, width int) float64 {
	if speed <= 5 {
		return speed * float64(width) * 8 / 10
	}
	return speed * float64(width) * 128 / 130
}

func (h *hostFacts) checkPCIe(r *Report, d deviceFacts) {
	own, narrowest := d.PCIe, d.PCIe
	for _, bridge := range d.Bridges {
		if gbps := lanesGbps(bridge.Speed, bridge.Width); gbps > 0 && gbps < lanesGbps(narrowest.Speed, narrowest.Width) {
			narrowest = bridge
		}
	}
	if own.Speed == 0 || own.Width == 0 || narrowest == own && own.Speed >= own.MaxSpeed && own.Width >= own.MaxWidth {
		return
	}
	which := "The PCIe link of"
	if narrowest != own {
		which = "The PCIe bridge " + narrowest.Address + " above"
	}
	h.find(r, PCIeDegraded, Cure("on "+h.Name+". Reseat the card, or move it to a faster slot", "sudo lspci -vv -s %s | grep Lnk", cmp.Or(narrowest.Address, "ADDRESS")),
		"%s %s on %s runs at %s, which carries %.0f Gb/s at most. The NIC can do %s.",
		which, d.Name, h.Name, describeLanes(narrowest), lanesGbps(narrowest.Speed, narrowest.Width), describeLanes(sysfs.PCIe{Speed: own.MaxSpeed, Width: own.MaxWidth}))
}

func describeLanes(p sysfs.PCIe) string { return fmt.Sprintf("%g GT/s x%d", p.Speed, p.Width) }

func (h *hostFacts) checkSubnet(r *Report, s sharedSubnet) {
	var names, risks []string
	for _, m := range s.Members {
		names = append(names, m.Interface)
		isRouted := m.RouteBy == m.Interface
		if m.ARPIgnore == 0 && (m.ARPFilter == 0 || !isRouted) {
			risks = append(risks, m.Interface+" answers ARP for the others (arp_ignore is 0)")
		}
		if !isRouted {
			risks = append(risks, fmt.Sprintf("%v of %s sends by %s", m.Addr, m.Interface, cmp.Or(m.RouteBy, "no route")))
		}
		if !isRouted && m.RPFilter == 1 {
			risks = append(risks, m.Interface+" drops what it receives (rp_filter is 1)")
		}
	}
	if risks != nil {
		commands, words := s.commands()
		h.find(r, SameSubnet, Cure("on "+h.Name+forgetNeighbours, strings.Join(commands, "; "), words...),
			"%s of %s are in one subnet, %v, so a test of one may use another: %s.",
			strings.Join(names, " and "), h.Name, s.Prefix, strings.Join(risks, "; "))
	}
}

const forgetNeighbours = ". Then on its peers: sudo ip neigh flush all"

// commands have each interface answer ARP for its own address alone, and give each address its own routing table.
func (s sharedSubnet) commands() (commands, names []string) {
	const firstTable = 101
	commands = []string{"sudo sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2"}
	for i, m := range s.Members {
		if m.RouteBy != m.Interface {
			table := strconv.Itoa(firstTable + i)
			commands = append(commands, "sudo ip route add %s dev %s table %s", "sudo ip rule add from %s table %s")
			names = append(names, s.Prefix.String(), m.Interface, table, m.Addr.String(), table)
		}
	}
	return commands, names
}

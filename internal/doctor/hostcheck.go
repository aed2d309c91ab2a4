package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

const (
	// toleratedLinkDowns is how often a healthy link goes down while its host boots.
	toleratedLinkDowns = 2
	// enoughMemlock is less than MPI and NCCL jobs register.
	enoughMemlock = 1 << 30
)

// Host returns the report on one host.
func Host(s host.Snapshot) *Report {
	var checks []string
	for _, d := range s.Devices {
		for i, p := range d.Ports {
			if i == 0 || len(s.AddrsOf(p)) > 0 {
				checks = append(checks, fmt.Sprintf("%s port %d: %s", d.Name, p.Port, summarizePort(&s, d, p)))
			}
		}
	}
	looked := "drivers, ports, addresses, GIDs, locked memory, subnets, PCIe, NUMA and error counters"
	if len(s.Devices) == 0 {
		looked = "drivers and subnets"
	}
	return newReport(CheckHost(s), append(checks, s.Name+": looked at "+looked))
}

func summarizePort(s *host.Snapshot, d host.Device, p host.Port) string {
	parts := []string{string(d.Transport), p.State}
	if p.Gbps > 0 {
		parts = append(parts, fmt.Sprint(p.Gbps, " Gb/s"))
	}
	if p.MTU > 0 {
		parts = append(parts, fmt.Sprint("MTU ", p.MTU))
	}
	for _, addr := range s.AddrsOf(p) {
		parts = append(parts, fmt.Sprint(addr, " on ", p.Interface))
	}
	return strings.Join(parts, ", ")
}

// A hostCheck collects the findings of one snapshot.
type hostCheck struct {
	host.Snapshot
	found finding.List
}

// CheckHost returns what a snapshot shows to be wrong. It does no I/O.
func CheckHost(s host.Snapshot) finding.List {
	h := &hostCheck{Snapshot: s}
	if len(h.Devices) == 0 && h.SoftwareTransport == "" {
		h.findNoDevice()
	}
	for _, d := range h.Devices {
		h.checkDevice(d)
	}
	if len(h.Devices) > 0 && h.Memlock != nil && *h.Memlock < enoughMemlock {
		cure := h.cure("Then log in again. A service takes LimitMEMLOCK=infinity, and a container --ulimit memlock=-1",
			"echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf")
		h.find(finding.Memlock, cure, "This user may lock only %d KiB of memory on %s (ulimit -l), and a NIC locks every buffer and queue.",
			*h.Memlock>>10, h.Name)
	}
	for _, subnet := range h.Subnets {
		h.checkSubnet(subnet)
	}
	return h.found
}

func (h *hostCheck) cure(note, command string, names ...string) finding.Cure {
	return finding.NewCure(h.Name, note, command, names...)
}

func (h *hostCheck) find(cause finding.Cause, cure finding.Cure, format string, args ...any) {
	h.found.Add(finding.New(cause, []string{h.Name}, cure, fmt.Sprintf(format, args...)))
}

func (h *hostCheck) findNoDevice() {
	switch {
	case h.Named != "":
		h.find(finding.NoDriver, h.cure("It lists the devices that the host has", "krpingd devices"), "%s has no device %s.", h.Name, h.Named)
	case len(h.Driverless) == 0:
		cure := h.cure("It lists the NICs. To test only the network, in software, give --device roce0 or --device iwarp0",
			"lspci -k -d ::0200; lspci -k -d ::0207")
		h.find(finding.SoftwareOnly, cure, "%s has no RDMA device in its kernel, and no RDMA-capable NIC was found there. No RDMA was tested.",
			h.Name)
	default:
		modules, others := devices.ModulesFor(h.Driverless), ""
		if more := len(h.Driverless) - 1; more > 0 {
			others = fmt.Sprintf(", or for the host's %d other such NICs", more)
		}
		cure := h.cure("If no device appears, RDMA may be off in the firmware of the NIC",
			"sudo modprobe -a"+strings.Repeat(" %s", len(modules)), modules...)
		h.find(finding.NoDriver, cure, "%s of %s is an RDMA NIC, but the kernel has no RDMA device for it%s.", h.Driverless[0].Name, h.Name,
			others)
	}
}

// cureFor returns the cure for a kernel device that cannot be opened.
func (h *hostCheck) cureFor(obstacle ibverbs.Obstacle) finding.Cure {
	switch obstacle {
	case ibverbs.NotBuilt:
		return h.cure("Replace this krpingd with one that lists the provider ibverbs, such as that of the .deb or the .rpm", "krpingd --version")
	case ibverbs.NoConnections:
		return h.cure("krpingd cannot test this kind of NIC, so name another with --device", "krpingd devices")
	case ibverbs.NoModules:
		return h.cure("A container needs --device /dev/infiniband", "sudo modprobe -a ib_uverbs rdma_ucm")
	case ibverbs.NotGranted:
		return h.cure("Give the container this device too, or name another with --device", "ls -l /dev/infiniband")
	case ibverbs.NoPermission:
		return h.cure("", "sudo chmod 666 /dev/infiniband/uverbs* /dev/infiniband/rdma_cm")
	case ibverbs.NoProvider:
		return h.cure("On RPM systems the package is libibverbs", "sudo apt-get install ibverbs-providers")
	}
	return h.cure("It shows what the driver has logged", "sudo dmesg | tail")
}

func (h *hostCheck) isUsable(d host.Device) bool {
	return slices.ContainsFunc(d.Ports, func(p host.Port) bool { return p.IsActive() && len(h.AddrsOf(p)) > 0 })
}

func (h *hostCheck) checkDevice(d host.Device) {
	if d.Error != "" {
		h.find(finding.NoDriver, h.cureFor(d.Obstacle), "On %s: %s.", h.Name, d.Error)
		return
	}
	othersWork := slices.ContainsFunc(h.Devices, h.isUsable)
	for i, p := range d.Ports {
		// A port with no address is in use only if no other port works, or if it is an Ethernet port that has a link.
		isSpare := othersWork && (!p.IsActive() || d.Transport == verbs.InfiniBand)
		if len(h.AddrsOf(p)) > 0 || i == 0 && !h.isUsable(d) && !isSpare {
			name := fmt.Sprintf("Port %d of %s on %s", p.Port, d.Name, h.Name)
			h.checkPort(d, p, name)
			h.checkLinkErrors(d, p, name)
		}
	}
	h.checkPCIe(d)
	if d.FarFrom != "" {
		h.find(finding.FarNUMA, h.cure("It starts a shell on the near CPUs", `taskset -c %s "$SHELL"`, d.FarFrom),
			"%s of %s is attached to CPUs %s, and this process may run on none of them. That adds latency and can cap bandwidth.",
			d.Name, h.Name, d.FarFrom)
	}
}

func (h *hostCheck) checkPort(d host.Device, p host.Port, name string) {
	const useFabricAddress = "Give an address of the fabric"
	switch netdev, hasAddr := cmp.Or(p.Interface, "INTERFACE"), len(h.AddrsOf(p)) > 0; {
	case p.State == "down" && d.Transport == verbs.InfiniBand:
		h.find(finding.PortDown, h.cure("Check the cable and the switch port", "ibstat %s %s", d.Name, strconv.Itoa(p.Port)), "%s is down.", name)
	case p.State == "down":
		h.find(finding.PortDown, h.cure("If it stays down, check the cable and the switch port", "sudo ip link set dev %s up", netdev),
			"%s is down.", name)
	case !p.IsActive():
		h.find(finding.PortDown, finding.NewCure("one host of the fabric", "", "sudo systemctl start opensm"),
			"%s has a link, but stays in the state %s: no subnet manager has set it up.", name, p.State)
	case !hasAddr && d.Transport == verbs.InfiniBand:
		h.find(finding.NoAddress, h.cure(useFabricAddress, "sudo modprobe ib_ipoib; sudo ip addr add ADDRESS/BITS dev %s", netdev),
			"%s is active, but has no IPoIB address, by which connections are made.", name)
	case !hasAddr:
		h.find(finding.NoAddress, h.cure(useFabricAddress, "sudo ip addr add ADDRESS/BITS dev %s", netdev),
			"%s is active, but has no IP address, by which connections are made.", name)
	case d.Transport == verbs.RoCE && len(p.GIDs) > 0:
		h.checkGIDs(p, name)
	}
}

func (h *hostCheck) checkLinkErrors(d host.Device, p host.Port, name string) {
	var risen []string
	for _, counter := range slices.Sorted(maps.Keys(p.LinkErrors)) {
		if counter != host.LinkDowned || p.LinkErrors[counter] > toleratedLinkDowns {
			risen = append(risen, fmt.Sprint(counter, " ", p.LinkErrors[counter]))
		}
	}
	if risen != nil {
		cure := h.cure("If they go on rising, reseat or replace the cable or the optics",
			"grep -r . /sys/class/infiniband/%s/ports/%s/counters", d.Name, strconv.Itoa(p.Port))
		h.find(finding.LinkErrors, cure, "%s has counted errors of the physical link since its driver was loaded: %s.", name,
			strings.Join(risen, ", "))
	}
}

func (h *hostCheck) checkGIDs(p host.Port, name string) {
	for _, addr := range h.AddrsOf(p) {
		var types []string
		for _, gid := range p.GIDs {
			if gid.IsOf(addr) {
				types = append(types, cmp.Or(gid.Type, host.RoCEv2)) // A driver that does not tell the type is taken for v2.
			}
		}
		if !slices.Contains(types, host.RoCEv2) {
			cure := h.cure("It fills the GID table anew. RoCE v2 may also be off in the firmware",
				"sudo ip link set dev %[1]s down; sudo ip link set dev %[1]s up", p.Interface)
			h.find(finding.GIDMismatch, cure, "%s has no RoCE v2 GID for its address %v, and so cannot reach a v2 peer. Its GIDs for it: %s.",
				name, addr, cmp.Or(strings.Join(types, ", "), "none"))
		}
	}
}

// lanesGbps is what a PCIe link carries in each direction, after its line code.
func lanesGbps(link sysfs.PCIe) float64 {
	const fastestWith8b10b = 5 // GT/s
	if link.Speed <= fastestWith8b10b {
		return link.Speed * float64(link.Width) * 8 / 10
	}
	return link.Speed * float64(link.Width) * 128 / 130
}

func (h *hostCheck) checkPCIe(d host.Device) {
	own, narrowest := d.PCIe, d.PCIe
	for _, bridge := range d.Bridges {
		if gbps := lanesGbps(bridge); gbps > 0 && gbps < lanesGbps(narrowest) {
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
	cure := h.cure("Reseat the card, or move it to a faster slot", "sudo lspci -vv -s %s | grep Lnk", cmp.Or(narrowest.Address, "ADDRESS"))
	h.find(finding.PCIeDegraded, cure, "%s %s on %s runs at %g GT/s x%d, which carries %.0f Gb/s at most. The NIC can do %g GT/s x%d.",
		which, d.Name, h.Name, narrowest.Speed, narrowest.Width, lanesGbps(narrowest), own.MaxSpeed, own.MaxWidth)
}

func (h *hostCheck) checkSubnet(s host.SharedSubnet) {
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
		commands, words := subnetCommands(s)
		h.find(finding.SameSubnet, h.cure(forgetNeighbours, strings.Join(commands, "; "), words...),
			"%s of %s are in one subnet, %v, so a test of one may use another: %s.",
			strings.Join(names, " and "), h.Name, s.Prefix, strings.Join(risks, "; "))
	}
}

const forgetNeighbours = "Then on its peers: sudo ip neigh flush all"

// subnetCommands make each interface answer ARP for its own address alone, and give each address its own routing table.
func subnetCommands(s host.SharedSubnet) (commands, names []string) {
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

package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

const (
	// enoughMemlock is less than MPI and NCCL jobs register.
	enoughMemlock = 1 << 30
)

// Host returns the report on the settings of one host.
func Host(s host.Snapshot, inside host.Inside) *Report {
	in := newInspection(s.Name, inside, s.Scope(nil).Endpoints)
	in.checkGPUs()
	return hostReport(s, &Loopback{Findings: in.found, Checks: in.checks, LeftOut: in.leftOut})
}

// HostWithLoopback also measures the inside of the host, through an agent that runs there.
func HostWithLoopback(ctx context.Context, caller rpc.Caller, s host.Snapshot, withGPUs bool) (*Report, error) {
	usable := slices.DeleteFunc(s.Scope(nil).Endpoints, func(e host.Endpoint) bool { return RulesOutTests(CheckHost(s.Narrow(e.Addr()))) })
	measured, err := TestLoopback(ctx, caller, LoopbackPlan{Name: s.Name, Device: s.Named, Endpoints: usable, WithGPUs: withGPUs})
	if err != nil {
		return nil, err
	}
	if len(measured.Cells) == 0 && !slices.ContainsFunc(CheckHost(s), finding.Finding.IsError) {
		measured.Findings.Add(finding.New(finding.NotTested, []string{s.Name}, finding.NewCure(s.Name, "", "krpingd devices"),
			"Nothing was measured, because --loopback needs a device of the kernel that has an active port."))
	}
	r := hostReport(s, measured)
	r.Loopback, r.Coverage.GPUs = measured.Cells, measured.GPUs
	if slices.ContainsFunc(measured.Cells, func(c Cell) bool { return c.Gbps > 0 }) {
		r.Coverage.Classes = []finding.CoveredClass{Covered(host.PlannedClass{})}
	}
	return r, nil
}

func hostReport(s host.Snapshot, inside *Loopback) *Report {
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
	found, scope := slices.Concat(CheckHost(s), inside.Findings), s.Scope(nil)
	checks = append(checks, inside.Checks...)
	coverage := finding.Coverage{Ports: len(scope.Endpoints), LeftOut: inside.LeftOut}
	for _, p := range scope.Unused {
		coverage.LeftOut = append(coverage.LeftOut, finding.LeftOut{Port: p.PortName(), Hosts: s.Name, Reason: string(p.Reason)})
		// One host alone cannot tell a cable that has failed from a port that was never meant to have one.
		if p.Reason == host.Unplugged && p.Port == 1 {
			f := UnusedPortFault(s, p)
			if !slices.ContainsFunc(found, func(known finding.Finding) bool { return known.Text == f.Text }) {
				f.Text += " It has no IP address, so it may be a spare port."
				found = append(found, f.As(finding.Warning))
			}
		}
	}
	return newReport(found, append(checks, s.Name+": looked at "+looked), coverage)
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
	if d.Transport == verbs.InfiniBand && p.IsActive() && len(s.AddrsOf(p)) == 0 {
		parts = append(parts, fmt.Sprint("LID ", p.LID, " and no IP address"))
	}
	if len(p.LinkErrors) == 0 {
		parts = append(parts, "no counters of link errors to read")
	}
	return strings.Join(parts, ", ")
}

// A hostCheck collects the findings of one snapshot.
type hostCheck struct {
	host.Snapshot
	scope host.Scope
	// anyWorks says that some port is active and can be tested.
	anyWorks bool
	found    finding.List
}

// CheckHost returns what a snapshot shows to be wrong. It does no I/O.
func CheckHost(s host.Snapshot) finding.List {
	h := &hostCheck{Snapshot: s, scope: s.Scope(nil)}
	h.anyWorks = slices.ContainsFunc(h.Devices, func(d host.Device) bool {
		return slices.ContainsFunc(d.Ports, func(p host.Port) bool { return p.IsActive() && h.isInUse(d, p) })
	})
	if len(h.Devices) == 0 && h.SoftwareTransport == "" {
		h.findNoDevice()
	} else {
		h.findDriverless()
	}
	for _, d := range h.Devices {
		h.checkDevice(d)
	}
	if len(h.Devices) > 0 && h.Memlock != nil && *h.Memlock < enoughMemlock {
		cure := h.cure("Then log in again. A service takes LimitMEMLOCK=infinity, a container --ulimit memlock=-1, "+
			"and Slurm PropagateResourceLimitsExcept=MEMLOCK",
			"echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf")
		h.find(finding.Memlock, cure, "This user may lock only %d KiB of memory on %s (ulimit -l), and a NIC locks every buffer and queue.",
			*h.Memlock>>10, h.Name)
	}
	for _, subnet := range h.Subnets {
		h.checkSubnet(subnet)
	}
	return h.found
}

// RulesOutTests reports whether the findings about one port leave no hope of a connection through it.
func RulesOutTests(found finding.List) bool {
	return slices.ContainsFunc(found, func(f finding.Finding) bool { return f.IsError() && f.Cause != finding.PCIeDegraded })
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
		h.found.Add(NoDriver(h.Name, h.Driverless...))
	}
}

// NoDriver returns the error for NICs of one host that have no RDMA device.
func NoDriver(name string, nics ...devices.NIC) finding.Finding {
	modules, others := devices.ModulesFor(nics), ""
	if more := len(nics) - 1; more > 0 {
		others = fmt.Sprintf(", or for the host's %d other such NICs", more)
	}
	cure := finding.NewCure(name, "If no device appears, RDMA may be off in the firmware of the NIC",
		"sudo modprobe -a"+strings.Repeat(" %s", len(modules)), modules...)
	return finding.New(finding.NoDriver, []string{name}, cure,
		fmt.Sprintf("%s of %s is an RDMA NIC, but the kernel has no RDMA device for it%s.", nics[0].Name, name, others))
}

// findDriverless is for a host that has other RDMA devices. Many such NICs are meant only for Ethernet, so they get a warning.
func (h *hostCheck) findDriverless() {
	bySeverity := make(map[finding.Severity][]devices.NIC)
	for _, nic := range h.Driverless {
		severity := finding.Warning
		if nic.IsAlwaysRDMA || !h.anyWorks {
			severity = finding.Error
		}
		bySeverity[severity] = append(bySeverity[severity], nic)
	}
	for _, severity := range slices.Sorted(maps.Keys(bySeverity)) {
		h.found.Add(NoDriver(h.Name, bySeverity[severity]...).As(severity))
	}
}

// cureFor returns the cure for a kernel device that cannot be opened.
func (h *hostCheck) cureFor(obstacle ibverbs.Obstacle) finding.Cure {
	switch obstacle {
	case ibverbs.NotBuilt:
		return h.cure("Replace this krpingd with one that lists the provider ibverbs, as every release does", "krpingd --version")
	case ibverbs.NoLibrary:
		return h.cure("On RPM systems the packages are libibverbs and librdmacm", "sudo apt-get install libibverbs1 librdmacm1 ibverbs-providers")
	case ibverbs.NoConnections, ibverbs.KernelOnly:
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

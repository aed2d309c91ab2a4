package agent

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/doctor"
)

func describe(node doctor.Node, networks []netip.Prefix) (d Description, err error) {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without these it shares with no other host
	d.Stack, _ = os.Readlink("/proc/self/ns/net")
	d.Kernel, d.CPUs = string(boot), runtime.NumCPU()
	if name := node.Set.Default; name != "" && !node.Set.Has(name) {
		d.Findings = []doctor.Finding{{Cause: doctor.NoDriver, Hosts: []string{node.Name}, Text: fmt.Sprintf("%s has no device %s.", node.Name, name),
			Cure: doctor.Cure("on "+node.Name+", lists those that it has", "krpingd devices")}}
		return d, nil
	}
	if d.Ports, err = findPorts(node.Set, networks); err != nil {
		return d, err
	}
	if networks == nil || d.Ports == nil { // so also the NICs that have no address
		d.Findings = node.Check().Findings
	}
	for i := range d.Ports {
		report := node.CheckAddress(d.Ports[i].Addr.Addr())
		d.Ports[i].IsUnusable = report.Verdict == doctor.Failed
		for _, f := range report.Findings {
			if !slices.ContainsFunc(d.Findings, func(old doctor.Finding) bool { return old.Text == f.Text }) {
				d.Findings = append(d.Findings, f)
			}
		}
	}
	return d, nil
}

// findPorts leaves out the interfaces that have no device, unless the user has named a software device.
func findPorts(set *devices.Set, networks []netip.Prefix) (ports []Port, err error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var kernel []devices.Description
	if !set.IsSoftware(set.Default) {
		kernel = slices.DeleteFunc(set.Describe(), func(d devices.Description) bool {
			return set.IsSoftware(d.Name) || set.Default != "" && d.Name != set.Default
		})
	}
	for _, link := range links {
		p := Port{Addr: chooseAddr(link, networks), Interface: link.Name, MTU: link.MTU, Gbps: sysfs.InterfaceGbps(link.Name)}
		switch {
		case !p.Addr.IsValid():
		case set.IsSoftware(set.Default):
			p.Kind, p.Device = Named, set.Default
		default:
			p.findDevice(kernel)
		}
		if p.Kind != "" {
			ports = append(ports, p)
		}
	}
	return ports, nil
}

// chooseAddr prefers IPv4. It returns an invalid prefix if the interface has no address to test.
func chooseAddr(link net.Interface, networks []netip.Prefix) (best netip.Prefix) {
	addrs, _ := link.Addrs() // it may have gone
	for _, addr := range addrs {
		own, err := netip.ParsePrefix(addr.String())
		isWanted := networks == nil || slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Contains(own.Addr()) })
		if err == nil && isWanted && own.Addr().IsGlobalUnicast() && (!best.IsValid() || own.Addr().Is4() && !best.Addr().Is4()) {
			best = own
		}
	}
	return best
}

func (p *Port) findDevice(kernel []devices.Description) {
	for _, d := range kernel {
		for _, port := range d.Ports {
			if port.Interface != p.Interface && !slices.Contains(port.Addrs, p.Addr.Addr()) {
				continue
			}
			p.Kind, p.Device, p.Number, p.Transport, p.Firmware = Emulated, d.Name, port.Port, d.Transport, d.Firmware
			if d.PCIe != (sysfs.PCIe{}) {
				p.Kind, p.Gbps = NIC, port.Gbps
			}
			return
		}
	}
}

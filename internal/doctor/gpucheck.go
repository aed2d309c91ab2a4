package doctor

// The findings that the settings of a host show about GPUDirect, which is a NIC's direct access to the memory of a GPU.

import (
	"fmt"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

// An inspection is the check of the inside of one host.
type inspection struct {
	name string
	host.Inside
	// ports has one endpoint of each NIC that is in use.
	ports   []host.Endpoint
	found   finding.List
	checks  []string
	leftOut []finding.LeftOut
}

func newInspection(name string, inside host.Inside, endpoints []host.Endpoint) *inspection {
	in := &inspection{name: name, Inside: inside}
	for _, e := range endpoints {
		if in.NIC(e.Device) != nil && !slices.ContainsFunc(in.ports, func(other host.Endpoint) bool { return other.Device == e.Device }) {
			in.ports = append(in.ports, e)
		}
	}
	return in
}

func (in *inspection) find(cause finding.Cause, severity finding.Severity, devices []string, cure finding.Cure, format string, args ...any) {
	f := finding.New(cause, []string{in.name}, cure, fmt.Sprintf(format, args...)).As(severity)
	f.Devices = devices
	in.found.Add(f)
}

func (in *inspection) cure(note, command string, names ...string) finding.Cure {
	return finding.NewCure(in.name, note, command, names...)
}

// isTestable is false for a GPU that this process cannot see, and for one that has no GPUDirect by design.
func isTestable(g *host.GPU) bool { return g != nil && g.Info.HasGPUDirect }

// nearestOf returns the nearest GPU of a port, or nil.
func (in *inspection) nearestOf(e host.Endpoint) *host.GPU {
	if e.Kind != host.NIC {
		return nil
	}
	return in.GPUAt(in.NIC(e.Device).Nearest)
}

// checkGPUs says nothing if no NIC is in use, since GPUDirect then has no part to play.
func (in *inspection) checkGPUs() {
	if !slices.ContainsFunc(in.ports, func(e host.Endpoint) bool { return in.nearestOf(e) != nil }) {
		return
	}
	var hidden, small []string
	for _, g := range in.GPUs {
		switch {
		case g.LacksLibrary:
			in.leftOut = append(in.leftOut, finding.LeftOut{Port: "GPU " + g.Address, Hosts: in.name, Reason: g.Hidden})
		case g.Hidden != "":
			hidden = append(hidden, g.Address)
		case !g.Info.HasGPUDirect:
			in.leftOut = append(in.leftOut, finding.LeftOut{Port: "GPU " + g.Address, Hosts: in.name, Reason: "it has no GPUDirect RDMA by design"})
		default:
			in.checkGPULink(g)
			if g.BAR > 0 && g.BAR <= smallBAR && g.Info.Memory > smallBAR {
				small = append(small, g.Address)
			}
		}
	}
	if hidden != nil {
		in.find(finding.NotTested, finding.Gap, hidden, in.cure("To leave the GPUs out, give --no-gpu", listingOf(in.GPUAt(hidden[0]))),
			"GPU %s of %s could not be tested: %s.", strings.Join(hidden, ", "), in.name, in.GPUAt(hidden[0]).Hidden)
	}
	if small != nil {
		in.find(finding.NoGPUDirect, finding.Warning, small,
			in.cure("Then turn on Above 4G Decoding and Resizable BAR in the BIOS", "lspci -v -s %s | grep Memory", small[0]),
			"GPU %s of %s has a BAR1 of only %d MiB. A NIC can map no more of its memory than that, so large or many regions will fail.",
			strings.Join(small, ", "), in.name, in.GPUAt(small[0]).BAR>>20)
	}
	in.checkPairs()
}

// listingOf returns the vendor's command that shows a GPU and its jobs.
func listingOf(g *host.GPU) string {
	if g.IsNVIDIA {
		return "nvidia-smi"
	}
	return "rocm-smi"
}

// smallBAR is what a GPU gets from a BIOS that has no large BARs.
const smallBAR = 256 << 20

// checkGPULink judges only the width, because an idle GPU lowers the speed of its link.
func (in *inspection) checkGPULink(g host.GPU) {
	if g.Width > 0 && g.Width < g.MaxWidth {
		in.find(finding.PCIeDegraded, finding.Warning, []string{g.Address},
			in.cure("Reseat the GPU, or check its riser", "sudo lspci -vv -s %s | grep Lnk", g.Address),
			"The PCIe link of GPU %s on %s has %d of its %d lanes.", g.Address, in.name, g.Width, g.MaxWidth)
	}
}

// canMap reports whether the host has either way to register the GPU's memory with the NIC.
func canMap(nic *host.NICPlace, g *host.GPU) bool {
	return g.HasPeerMemory || nic.TakesDMABuf && g.Info.NoDMABuf == ""
}

// checkPairs looks at each NIC with its nearest GPU, and gives one finding for each kind of fault.
func (in *inspection) checkPairs() {
	var unmapped, translated, far, bridges []string
	isACSKnown := true
	for _, e := range in.ports {
		nic, g := in.NIC(e.Device), in.nearestOf(e)
		if !isTestable(g) {
			continue
		}
		distance := nic.DistanceTo(g.Slot)
		in.checks = append(in.checks, fmt.Sprintf("%s: its nearest GPU is %s (%s), %s", e.Device, g.Address, g.Info.Name, distanceInWords(distance)))
		if !canMap(nic, g) {
			unmapped = append(unmapped, e.Device)
		}
		if strings.HasPrefix(nic.IOMMU, "DMA") || strings.HasPrefix(g.IOMMU, "DMA") {
			translated = append(translated, e.Device)
		}
		if distance == sysfs.SameSwitch {
			bridges, isACSKnown = append(bridges, nic.Redirecting...), isACSKnown && nic.IsACSKnown
		} else if distance != sysfs.UnknownDistance {
			far = append(far, e.Device)
		}
	}
	in.findUnmapped(unmapped)
	if translated != nil {
		in.find(finding.NoGPUDirect, finding.Warning, translated, in.cure("Then add iommu=pt to the kernel's command line, and reboot", "cat /proc/cmdline"),
			"The IOMMU of %s translates the addresses of %s or of the GPUs. With peer memory, transfers may then fail or carry wrong data.",
			in.name, strings.Join(translated, ", "))
	}
	if far != nil {
		in.find(finding.FarGPU, finding.Warning, far, in.cure("It shows the PCI tree. Move the NIC to a slot below the PCIe switch of a GPU", "lspci -t"),
			"No GPU of %s shares a PCIe switch with %s. NCCL then goes through host memory, and says nothing.", in.name, strings.Join(far, ", "))
	}
	if !isACSKnown {
		in.checks = append(in.checks, in.name+": the ACS of the PCIe switches was not checked, because only root can read it")
	}
	bridges = slices.Compact(slices.Sorted(slices.Values(bridges)))
	if bridges != nil {
		in.find(finding.SlowGPUDirect, finding.Warning, bridges,
			in.cure("Unless the host runs virtual machines, then turn ACS off in the BIOS", "sudo lspci -vv -s %s | grep ACSCtl", bridges[0]),
			"ACS is on in the PCIe bridge %s of %s. Traffic between a NIC and its GPU then goes round by the CPU, which is far slower.",
			strings.Join(bridges, ", "), in.name)
	}
}

func (in *inspection) findUnmapped(nics []string) {
	if nics == nil {
		return
	}
	nic := in.NIC(nics[0])
	g, why := in.GPUAt(nic.Nearest), "the NIC's driver or rdma-core has no dma-buf"
	if nic.TakesDMABuf {
		why = "the GPU has no dma-buf: " + g.Info.NoDMABuf
	}
	severity, cure := finding.Error, in.cure("It loads only together with NVIDIA's RDMA drivers", "sudo modprobe nvidia_peermem")
	if !g.IsNVIDIA { // Not every amdgpu driver shows its peer memory in sysfs.
		severity, cure = finding.Warning, in.cure("It tries to register the memory", "krpingd doctor --loopback")
	}
	in.find(finding.NoGPUDirect, severity, nics, cure, "%s of %s cannot register the memory of a GPU. No peer-memory module is loaded, and %s.",
		strings.Join(nics, ", "), in.name, why)
}

func distanceInWords(d sysfs.Distance) string {
	return map[sysfs.Distance]string{
		sysfs.SameSwitch: "on the same PCIe switch", sysfs.SameCPU: "through the CPU", sysfs.OtherCPU: "on another NUMA node",
		sysfs.UnknownDistance: "at a distance that the PCI tree does not show",
	}[d]
}

package sysfs

// This file finds the GPUs on the PCI bus, and says how far each is from a NIC.

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// A Slot is the place of a device in the PCI tree.
type Slot struct {
	// Path has the root complex, the bridges below it, and then the device itself. It is empty for a device that is not on PCI.
	Path []string
	// Node is the NUMA node, or -1.
	Node int
}

func slotAt(link string) Slot {
	folder, _ := filepath.EvalSymlinks(link)
	s := Slot{Node: -1}
	if node, err := strconv.Atoi(read(folder + "/numa_node")); err == nil {
		s.Node = node
	}
	for ; strings.Contains(filepath.Base(folder), ":"); folder = filepath.Dir(folder) {
		s.Path = slices.Insert(s.Path, 0, filepath.Base(folder))
	}
	return s
}

// Slot returns the place of the device.
func (d Device) Slot() Slot { return slotAt(d.path("device")) }

// firstSwitch is the place in a path of the upstream port of the topmost PCIe switch, which follows the root complex and the root port.
const firstSwitch = 2

// Switch returns the address of the topmost PCIe switch above the device, or "".
func (s Slot) Switch() string {
	if len(s.Path) <= firstSwitch+1 {
		return ""
	}
	return s.Path[firstSwitch]
}

func (s Slot) shared(other Slot) (count int) {
	for count < min(len(s.Path), len(other.Path)) && s.Path[count] == other.Path[count] {
		count++
	}
	return count
}

// A Distance says what lies between two devices.
type Distance string

// The distances. A virtual machine often hides the real tree, and its distances are then unknown.
const (
	SameSwitch      Distance = "switch"
	UnknownDistance Distance = "unknown"
	SameCPU         Distance = "cpu"
	OtherCPU        Distance = "far"
)

// Rank is lower for a shorter distance.
func (d Distance) Rank() int {
	return slices.Index([]Distance{SameSwitch, UnknownDistance, SameCPU, OtherCPU}, d)
}

// DistanceTo returns the distance of another device.
func (s Slot) DistanceTo(other Slot) Distance {
	switch {
	case s.shared(other) > firstSwitch:
		return SameSwitch
	case s.Node != other.Node && min(s.Node, other.Node) >= 0:
		return OtherCPU
	case min(len(s.Path), len(other.Path)) <= firstSwitch:
		return UnknownDistance
	}
	return SameCPU
}

// A GPU is one of NVIDIA's or AMD's.
type GPU struct {
	PCIe
	Slot
	IsNVIDIA bool
	// BAR is the size of its largest memory window, or 0 if that is not known.
	BAR uint64
	// IOMMU is the type of its IOMMU domain, or is empty.
	IOMMU string
}

const pciDevices = "/sys/bus/pci/devices/"

// GPUs lists them in the order of their addresses. It loads no library.
func GPUs() (all []GPU) {
	const nvidia, amd, display, accelerator = 0x10de, 0x1002, "0x03", "0x12"
	slots, _ := os.ReadDir(pciDevices) // A machine need not have a PCI bus.
	for _, slot := range slots {
		folder := pciDevices + slot.Name()
		vendor := readID(folder + "/vendor")
		if vendor != nvidia && vendor != amd {
			continue
		}
		if class := read(folder + "/class"); strings.HasPrefix(class, display) || vendor == amd && strings.HasPrefix(class, accelerator) {
			all = append(all, GPU{
				PCIe: pcieAt(folder), Slot: slotAt(folder), IsNVIDIA: vendor == nvidia, BAR: largestBAR(folder), IOMMU: read(folder + "/iommu_group/type"),
			})
		}
	}
	return all
}

func largestBAR(folder string) (size uint64) {
	const bars = 6
	lines := strings.Split(read(folder+"/resource"), "\n")
	for _, line := range lines[:min(len(lines), bars)] {
		var first, last uint64
		if _, err := fmt.Sscan(line, &first, &last); err == nil && last > first {
			size = max(size, last-first+1)
		}
	}
	return size
}

// IOMMU returns the type of the device's IOMMU domain, or "".
func (d Device) IOMMU() string { return read(d.path("device/iommu_group/type")) }

// PCIAddress returns an address as sysfs writes it. It takes the forms of nvidia-smi and of lspci, and returns "" for any other text.
func PCIAddress(text string) string {
	var domain, bus, device, function uint
	if strings.Count(text, ":") == 1 {
		text = "0:" + text
	}
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	if _, err := fmt.Sscanf(text+"\n", "%x:%x:%x.%x\n", &domain, &bus, &device, &function); err != nil {
		return ""
	}
	return fmt.Sprintf("%04x:%02x:%02x.%x", domain, bus, device, function)
}

// nearest returns the GPUs that share the most bridges with a slot or, failing that, its NUMA node.
func (s Slot) nearest(gpus []GPU) []GPU {
	nearness := func(g GPU) int {
		if s.DistanceTo(g.Slot) == OtherCPU {
			return -1
		}
		return s.shared(g.Slot)
	}
	best := nearness(slices.MaxFunc(gpus, func(a, b GPU) int { return cmp.Compare(nearness(a), nearness(b)) }))
	return slices.DeleteFunc(slices.Clone(gpus), func(g GPU) bool { return nearness(g) < best })
}

// NearestGPU needs at least one GPU. NICs that have the same nearest GPUs take those in turn, as they do in NCCL.
func (d Device) NearestGPU(gpus []GPU) GPU {
	own, turn := d.Slot(), 0
	nearest := own.nearest(gpus)
	for _, name := range Devices() {
		other := Device(name).Slot()
		if len(other.Path) > 0 && slices.Compare(other.Path, own.Path) < 0 && other.nearest(gpus)[0].Address == nearest[0].Address {
			turn++
		}
	}
	return nearest[turn%len(nearest)]
}

// HasPeerMemory reports whether the module is loaded that lets a NIC register a GPU's memory by its address.
func (g GPU) HasPeerMemory() bool {
	const peers = "/sys/kernel/mm/memory_peers/"
	if !g.IsNVIDIA {
		return exists(peers + "amdkfd")
	}
	return exists("/sys/module/nvidia_peermem/version") || exists(peers+"nv_mem") || exists(peers+"nv_mem_nc")
}

// RedirectingBridges returns the bridges below the switch of two devices whose ACS sends their traffic round by the CPU.
// isKnown is false if some bridge's settings cannot be read, which only root may do.
func (s Slot) RedirectingBridges(other Slot) (bridges []string, isKnown bool) {
	shared, isKnown := s.shared(other), true
	for _, path := range [][]string{s.Path, other.Path} {
		for _, bridge := range path[min(shared, len(path)-1) : len(path)-1] {
			config, _ := os.ReadFile(pciDevices + bridge + "/config")
			isKnown = isKnown && len(config) >= firstExtendedCapability
			if redirects(config) {
				bridges = append(bridges, bridge)
			}
		}
	}
	return bridges, isKnown
}

const firstExtendedCapability = 0x100

// redirects follows the list of a device's extended capabilities to that of ACS.
func redirects(config []byte) bool {
	const acsID, controlAt, requestsAndCompletions, mostCapabilities = 0x000d, 6, 1<<2 | 1<<3, 256
	at := firstExtendedCapability
	for range mostCapabilities {
		if at < firstExtendedCapability || at+controlAt+2 > len(config) {
			break
		}
		header := binary.LittleEndian.Uint32(config[at:])
		if uint16(header) == acsID {
			return binary.LittleEndian.Uint16(config[at+controlAt:])&requestsAndCompletions != 0
		}
		at = int(header >> 20)
	}
	return false
}

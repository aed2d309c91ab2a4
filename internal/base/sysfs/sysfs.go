// Package sysfs reads what Linux tells of an RDMA device only in /sys. What a device does not have is left out.
package sysfs

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const class = "/sys/class/infiniband"

// A Device is the name of a kernel RDMA device.
type Device string

// Devices lists them, whether or not user space can reach them.
func Devices() (names []string) {
	entries, _ := os.ReadDir(class) // absent until a driver loads
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func read(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}

func (d Device) path(below string) string { return filepath.Join(class, string(d), below) }

func (d Device) portPath(port int, below string) string {
	return filepath.Join(class, string(d), "ports", strconv.Itoa(port), below)
}

// NUMANode returns the node to which the device is attached.
func (d Device) NUMANode() (node int, known bool) {
	node, err := strconv.Atoi(read(d.path("device/numa_node")))
	return node, err == nil && node >= 0
}

// LocalCPUs lists the CPUs of that node, as in "0-15,32-47", or is empty.
func (d Device) LocalCPUs() string {
	node, known := d.NUMANode()
	if !known {
		return ""
	}
	return cmp.Or(read(d.path("device/local_cpulist")), NodeCPUs(node))
}

// NodeCPUs lists the CPUs of a NUMA node in the same form.
func NodeCPUs(node int) string {
	return read(fmt.Sprintf("/sys/devices/system/node/node%d/cpulist", node))
}

// ParseCPUs reads a list as LocalCPUs gives it.
func ParseCPUs(list string) (set unix.CPUSet) {
	for part := range strings.SplitSeq(list, ",") {
		from, to, _ := strings.Cut(part, "-")
		first, err := strconv.Atoi(from)
		last, _ := strconv.Atoi(cmp.Or(to, from))
		for cpu := first; err == nil && cpu <= min(last, 1<<16); cpu++ {
			set.Set(cpu)
		}
	}
	return set
}

// PCIe is the slot of a device. A speed is in GT/s, and a width in lanes.
type PCIe struct {
	Address  string  `json:"address,omitempty"`
	Speed    float64 `json:"speed_gts,omitempty"`
	Width    int     `json:"width,omitempty"`
	MaxSpeed float64 `json:"max_speed_gts,omitempty"`
	MaxWidth int     `json:"max_width,omitempty"`
}

// Gbps returns what the link carries in each direction, after its line code.
func (p PCIe) Gbps() float64 {
	const fastestWith8b10b = 5 // GT/s
	if p.Speed <= fastestWith8b10b {
		return p.Speed * float64(p.Width) * 8 / 10
	}
	return p.Speed * float64(p.Width) * 128 / 130
}

// PCIe is zero for a device that has no such link.
func (d Device) PCIe() PCIe {
	folder, _ := filepath.EvalSymlinks(d.path("device"))
	return pcieAt(cmp.Or(folder, d.path("device")))
}

func pcieAt(folder string) (p PCIe) {
	_, _ = fmt.Sscan(read(folder+"/current_link_speed"), &p.Speed)
	_, _ = fmt.Sscan(read(folder+"/current_link_width"), &p.Width)
	_, _ = fmt.Sscan(read(folder+"/max_link_speed"), &p.MaxSpeed)
	_, _ = fmt.Sscan(read(folder+"/max_link_width"), &p.MaxWidth)
	if strings.Contains(filepath.Base(folder), ":") {
		p.Address = filepath.Base(folder)
	}
	return p
}

// Bridges lists the PCIe links between the device's own and the CPU, the nearest first.
func (d Device) Bridges() (bridges []PCIe) {
	folder, _ := filepath.EvalSymlinks(d.path("device"))
	for folder = filepath.Dir(folder); strings.Contains(filepath.Base(folder), ":"); folder = filepath.Dir(folder) {
		if bridge := pcieAt(folder); bridge.Speed > 0 {
			bridges = append(bridges, bridge)
		}
	}
	return bridges
}

// Node returns the name of the device's file in /dev/infiniband, or "".
func (d Device) Node() string {
	owners, _ := filepath.Glob("/sys/class/infiniband_verbs/*/ibdev")
	for _, owner := range owners {
		if read(owner) == string(d) {
			return filepath.Base(filepath.Dir(owner))
		}
	}
	return ""
}

// HasNodes reports whether any device has a file in /dev/infiniband.
func HasNodes() bool {
	owners, _ := filepath.Glob("/sys/class/infiniband_verbs/*/ibdev")
	return len(owners) > 0
}

// IsVirtualFunction reports whether the device shares its port with other functions. A guest cannot see the physical
// function, but it has no PCIe link of its own either.
func (d Device) IsVirtualFunction() bool {
	_, err := os.Lstat(d.path("device/physfn"))
	p := d.PCIe()
	return err == nil || p.Address != "" && p.Gbps() == 0
}

// PKeys returns the partition keys of a port by their index, up to the first entry that is not in use.
func (d Device) PKeys(port int) (keys []uint16) {
	const mostKeys = 256
	for index := range mostKeys {
		key := readID(d.portPath(port, "pkeys/"+strconv.Itoa(index)))
		if key == 0 {
			break
		}
		keys = append(keys, key)
	}
	return keys
}

// DefaultTOS returns the type of service that the administrator has set for the connections of a RoCE port, or 0.
func (d Device) DefaultTOS(port int) uint8 {
	tos, _ := strconv.ParseUint(read(fmt.Sprintf("/sys/kernel/config/rdma_cm/%s/ports/%d/default_roce_tos", d, port)), 10, 8)
	return uint8(tos)
}

// Gbps is the rate of a port, or 0.
func (d Device) Gbps(port int) (rate float64) {
	_, _ = fmt.Sscan(read(d.portPath(port, "rate")), &rate)
	return rate
}

// GIDAttributes returns the type of an entry of a port's GID table, as "IB/RoCE v1" or "RoCE v2", and its interface.
func (d Device) GIDAttributes(port, index int) (kind, netdev string) {
	return read(d.portPath(port, "gid_attrs/types/"+strconv.Itoa(index))), read(d.portPath(port, "gid_attrs/ndevs/"+strconv.Itoa(index)))
}

// Interfaces lists the network interfaces of a port, whether or not they have an address.
func (d Device) Interfaces(port int) (names []string) {
	entries, _ := os.ReadDir(d.path("device/net"))
	for _, entry := range entries {
		if read(d.path("device/net/"+entry.Name()+"/dev_port")) == strconv.Itoa(port-1) {
			names = append(names, entry.Name())
		}
	}
	return names
}

// Counters reads those of a port, by name. On some NICs each takes a command to the firmware.
func (d Device) Counters(port int) map[string]uint64 {
	counters := make(map[string]uint64)
	for _, folder := range []string{"counters", "hw_counters"} {
		entries, _ := os.ReadDir(d.portPath(port, folder))
		for _, entry := range entries {
			value, err := strconv.ParseUint(read(d.portPath(port, folder+"/"+entry.Name())), 10, 64)
			if err == nil && entry.Name() != "lifespan" { // which is a setting
				counters[entry.Name()] = value
			}
		}
	}
	return counters
}

// NamedCounters is Counters for those of some names that the port has.
func (d Device) NamedCounters(port int, names ...string) map[string]uint64 {
	counters := make(map[string]uint64)
	for _, name := range names {
		text := cmp.Or(read(d.portPath(port, "counters/"+name)), read(d.portPath(port, "hw_counters/"+name)))
		if value, err := strconv.ParseUint(text, 10, 64); err == nil {
			counters[name] = value
		}
	}
	return counters
}

// InterfaceGbps is the rate of a network interface that is hardware, or 0.
func InterfaceGbps(name string) float64 {
	mbps, err := strconv.Atoi(read("/sys/class/net/" + name + "/speed"))
	if err != nil || mbps < 0 || driverAt("/sys/class/net/"+name+"/device") == "" {
		return 0
	}
	return float64(mbps) / 1000
}

// InterfacePKey returns the partition key of an IPoIB interface, or 0.
func InterfacePKey(name string) uint16 { return readID("/sys/class/net/" + name + "/pkey") }

// InterfaceCounters returns those of the named counters that a network interface has.
func InterfaceCounters(link string, names ...string) map[string]uint64 {
	counters := make(map[string]uint64)
	for _, name := range names {
		text := cmp.Or(read("/sys/class/net/"+link+"/statistics/"+name), read("/sys/class/net/"+link+"/"+name))
		if value, err := strconv.ParseUint(text, 10, 64); err == nil {
			counters[name] = value
		}
	}
	return counters
}

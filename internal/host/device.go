package host

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

// A Device is all that a host can tell about one of its RDMA devices. Its JSON is the output of krpingd devices.
type Device struct {
	Name string `json:"name"`
	// Error says why it is unusable.
	Error     string           `json:"error,omitempty"`
	Obstacle  ibverbs.Obstacle `json:"obstacle,omitempty"`
	Transport verbs.Transport  `json:"transport,omitempty"`
	Provider  string           `json:"provider,omitempty"`
	Firmware  string           `json:"firmware,omitempty"`
	GUID      string           `json:"guid,omitempty"`
	PCIe      sysfs.PCIe       `json:"pcie,omitzero"`
	NUMANode  *int             `json:"numa_node,omitempty"`
	Features  []string         `json:"features,omitempty"`
	Ports     []Port           `json:"ports"`

	// Only [Take] fills in the fields below.

	// Bridges has the PCIe links above the device's own.
	Bridges []sysfs.PCIe `json:"bridges,omitempty"`
	// FarFrom lists the CPUs of the device's NUMA node, if this process may run on none of them.
	FarFrom string `json:"far_from,omitempty"`
	// IsVirtual says that the device is a virtual function, whose share of the port may be limited.
	IsVirtual bool `json:"virtual,omitempty"`
}

// Narrowest returns the slowest PCIe link between the device and the CPU.
func (d Device) Narrowest() sysfs.PCIe {
	narrowest := d.PCIe
	for _, bridge := range d.Bridges {
		if gbps := bridge.Gbps(); gbps > 0 && gbps < narrowest.Gbps() {
			narrowest = bridge
		}
	}
	return narrowest
}

// A Port is a [verbs.Port], with its network interface.
type Port struct {
	Port      int               `json:"port"`
	State     string            `json:"state"`
	Gbps      float64           `json:"rate_gbps,omitempty"`
	MTU       int               `json:"mtu,omitempty"`
	LID       int               `json:"lid,omitempty"`
	Interface string            `json:"interface,omitempty"`
	Addrs     []netip.Addr      `json:"addrs,omitempty"`
	GIDs      []GID             `json:"gids,omitempty"`
	Drops     map[string]uint64 `json:"drops,omitempty"`

	// Only a snapshot has the fields below.

	// Link is the interface of the port's own cable, where Interface may be a bond or a VLAN.
	Link string `json:"link,omitempty"`
	// DefaultTOS is the class of the connections that ask for none.
	DefaultTOS uint8    `json:"default_tos,omitempty"`
	PKeys      []uint16 `json:"pkeys,omitempty"`
	// LinkErrors is empty if the port has no such counters. Only [Take] fills it in.
	LinkErrors LinkErrors `json:"link_errors,omitempty"`

	drops *verbs.Drops
}

// IsActive reports whether the port can carry traffic.
func (p Port) IsActive() bool { return p.State == "active" }

// RoCEv2 is the type of a GID that can be routed.
const RoCEv2 = "RoCE v2"

// IsOf reports whether the GID is made from an address.
func (g GID) IsOf(addr netip.Addr) bool { return g.Addr.Unmap() == addr.WithZone("") }

// A GID is a [verbs.GID].
type GID struct {
	Index     int        `json:"index"`
	Addr      netip.Addr `json:"gid"`
	Type      string     `json:"type,omitempty"`
	Interface string     `json:"interface,omitempty"`
}

// Devices describes every device of a set, with the software devices first.
func Devices(set *devices.Set) (all []Device) {
	for _, entry := range set.Entries() {
		all = append(all, describe(entry))
	}
	return all
}

func describe(entry ibverbs.Entry) Device {
	d, sys := Device{Name: entry.Name, Ports: []Port{}}, sysfs.Device(entry.Name)
	d.PCIe = sys.PCIe()
	if node, known := sys.NUMANode(); known {
		d.NUMANode = &node
	}
	var ports []verbs.Port
	err := entry.Err
	if err == nil {
		ports, err = entry.Device.Ports()
	}
	if err != nil {
		d.Error, d.Obstacle = err.Error(), entry.Obstacle
		return d
	}
	info := entry.Device.Info()
	d.Transport, d.Provider, d.Firmware = info.Transport, info.Provider, info.Firmware
	d.Features = strings.FieldsFunc(info.Features.String(), func(r rune) bool { return r == ',' })
	if id := info.GUID; id != 0 {
		d.GUID = FormatGUID(id)
	}
	for _, port := range ports {
		d.Ports = append(d.Ports, describePort(port, sys))
	}
	return d
}

func describePort(port verbs.Port, sys sysfs.Device) Port {
	p := Port{Port: port.Number, State: port.State, Gbps: port.Gbps, MTU: port.MTU, LID: port.LID, Addrs: port.Addrs, drops: port.Drops}
	for _, gid := range port.GIDs {
		p.GIDs, p.Interface = append(p.GIDs, GID(gid)), cmp.Or(p.Interface, gid.Interface)
	}
	if i := slices.IndexFunc(port.Addrs, isTestable); i >= 0 && p.Interface == "" {
		p.Interface = cmp.Or(route.Owners(port.Addrs[i])...)
	}
	p.Interface = cmp.Or(p.Interface, cmp.Or(sys.Interfaces(port.Number)...))
	if port.Drops != nil {
		p.Drops = make(map[string]uint64)
		for _, c := range stats.EachDrop(port.Drops) {
			p.Drops[c.Name] = *c.Value
		}
	}
	return p
}

// FormatGUID writes a GUID as sysfs does.
func FormatGUID(id uint64) string {
	return fmt.Sprintf("%04x:%04x:%04x:%04x", id>>48, uint16(id>>32), uint16(id>>16), uint16(id))
}

package host

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
)

// Kind says what does the RDMA of an endpoint.
type Kind string

// The kinds of endpoint.
const (
	NIC      Kind = "nic"
	Emulated Kind = "emulated" // a kernel device that is software: rxe or siw
	Software Kind = "software" // iwarp0 or roce0
)

// An Endpoint is a network interface, with the device and the port through which it is tested.
// An InfiniBand port that has no IP address is an endpoint too.
type Endpoint struct {
	// Addrs is in the order of [Interface.Addrs], and is never empty. If ByLID is set, it has only the port's GID.
	Addrs     []netip.Prefix
	Interface string
	MTU       int
	Gbps      float64
	// Gateways has the first few routers to which the interface sends.
	Gateways []netip.Addr `json:",omitempty"`

	Kind      Kind
	Device    string
	Transport verbs.Transport
	Firmware  string
	// GUID and PCI identify the device, for a report that goes to its vendor.
	GUID, PCI string `json:",omitempty"`
	// Link is the interface of the port's own cable, as in [Port]. It is empty for a software device.
	Link string `json:",omitempty"`
	// Port and PathMTU are 0 for a software device. PathMTU is also 0 on iWARP.
	Port, PathMTU int
	// LimitGbps is the most payload that the port and its PCIe link can carry, or 0 if that is not known.
	LimitGbps float64 `json:",omitempty"`
	IsVirtual bool    `json:",omitempty"`

	// Local is the path for a QP that is connected by hand. DefaultTOS is the class that the connection manager would give it.
	Local      verbs.LocalPath
	DefaultTOS uint8 `json:",omitempty"`
	LID        int   `json:",omitempty"`
	// ByLID says that connections are made without IP addresses, and so without the kernel's connection manager.
	ByLID bool `json:",omitempty"`
}

// Addr returns the address at which the endpoint is tested, unless a peer needs another.
func (e Endpoint) Addr() netip.Addr { return e.Addrs[0].Addr() }

// Cable returns the interface that counts the errors of the physical link.
func (e Endpoint) Cable() string { return cmp.Or(e.Link, e.Interface) }

// PortName is what the same port is called on a host of the same build.
func (e Endpoint) PortName() string { return portName(e.Device, e.Port, e.Interface) }

func portName(device string, port int, link string) string {
	if port == 0 {
		return link
	}
	return fmt.Sprintf("%s port %d", device, port)
}

// FollowsRoutes reports whether the host's routes choose the interface by which the endpoint's RDMA packets leave.
// That is so if the packets go through ordinary sockets. A NIC and rxe always send by their own interface.
func (e Endpoint) FollowsRoutes() bool {
	return e.Kind == Software || e.Kind == Emulated && e.Transport == verbs.IWARP
}

// BoundTo returns the interface that a socket must be bound to, so that it sends as the endpoint's device does. It may be empty.
func (e Endpoint) BoundTo() string {
	if e.FollowsRoutes() {
		return ""
	}
	return e.Interface
}

// WithoutIP returns an InfiniBand endpoint as it is tested by its LID.
func (e Endpoint) WithoutIP() Endpoint {
	gid := e.Local.GID.Addr
	if !gid.IsValid() { // A port that has never been up may have no GID.
		gid = netip.IPv6Unspecified()
	}
	e.Addrs, e.Gateways, e.MTU, e.ByLID = []netip.Prefix{netip.PrefixFrom(gid, gid.BitLen())}, nil, e.PathMTU, true
	e.Interface = cmp.Or(e.Interface, fmt.Sprintf("%s:%d", e.Device, e.Port))
	return e
}

// EndpointAt returns the endpoint that has one address of the host. That may also be a loopback or link-local address,
// or the GID of an InfiniBand port.
func (s *Snapshot) EndpointAt(addr netip.Addr) (e Endpoint, hasDevice bool) {
	link := s.interfaceOf(addr)
	link.Addrs = []netip.Prefix{link.prefixOf(addr)}
	e, hasDevice = s.endpointOn(link)
	if link.Name == "" && e.Transport == verbs.InfiniBand {
		e = e.WithoutIP()
	}
	return e, hasDevice
}

func (s *Snapshot) endpointOn(link Interface) (e Endpoint, hasDevice bool) {
	addr := link.Addrs[0].Addr()
	if s.SoftwareTransport != "" {
		e = link.endpoint()
		e.Kind, e.Device, e.Transport = Software, s.Named, s.SoftwareTransport
		e.Local = verbs.LocalPath{Port: 1, GID: verbs.GID{Addr: addr}}
		return e, true
	}
	d, p := s.portOf(link.Name, addr)
	if p == nil {
		return Endpoint{}, false
	}
	return d.endpoint(*p, link), true
}

func (link Interface) endpoint() Endpoint {
	return Endpoint{Addrs: link.Addrs, Interface: link.Name, MTU: link.MTU, Gbps: link.Gbps, Gateways: link.Gateways}
}

func (d Device) endpoint(p Port, link Interface) Endpoint {
	e := link.endpoint()
	e.Kind, e.Device, e.Transport, e.Firmware, e.Port = Emulated, d.Name, d.Transport, d.Firmware, p.Port
	e.Interface, e.PathMTU, e.LID, e.DefaultTOS = cmp.Or(link.Name, p.Interface), p.MTU, p.LID, p.DefaultTOS
	e.GUID, e.PCI, e.Link = d.GUID, d.PCIe.Address, p.Link
	if d.PCIe != (sysfs.PCIe{}) {
		e.Kind, e.Gbps, e.IsVirtual, e.LimitGbps = NIC, p.Gbps, d.IsVirtual, d.payloadLimit(p, link.MTU)
	}
	e.Local = verbs.LocalPath{Port: p.Port, PKeyIndex: p.pkeyIndex(link.PKey)}
	// On InfiniBand every packet gets a GRH. Virtual functions need one, and it does no harm elsewhere.
	for _, gid := range p.GIDs {
		isFirst := !e.Local.GID.Addr.IsValid()
		if d.Transport == verbs.InfiniBand && isFirst || d.Transport == verbs.RoCE && gid.IsOf(e.Addr()) && (isFirst || gid.Type == RoCEv2) {
			e.Local.GID = verbs.GID(gid)
		}
	}
	return e
}

// pkeyIndex returns the place of an interface's partition in the port's table. If wanted is 0, it takes the first
// partition of which the port is a full member, because two limited members cannot talk to each other.
func (p Port) pkeyIndex(wanted uint16) int {
	const fullMember = 0x8000
	index := slices.IndexFunc(p.PKeys, func(key uint16) bool { return key&fullMember != 0 && (wanted == 0 || key == wanted|fullMember) })
	if index < 0 {
		index = slices.Index(p.PKeys, wanted&^fullMember)
	}
	return max(index, 0)
}

// DataGbps returns the rate of a port after its line code. InfiniBand up to QDR reports its rate before the 8b/10b code.
func (d Device) DataGbps(p Port) float64 {
	const fastestWith8b10b = 40
	if d.Transport == verbs.InfiniBand && p.Gbps <= fastestWith8b10b {
		return p.Gbps * 8 / 10
	}
	return p.Gbps
}

// payloadLimit takes the headers of the network and of PCIe off the rates of a port and of its slot.
func (d Device) payloadLimit(p Port, linkMTU int) float64 {
	const (
		// packetOverhead is the bytes around the payload of a RoCEv2 packet, with the gap between frames. The other transports are close.
		packetOverhead = 82
		// pcieEfficiency is for the smallest usual payload of a transaction, which is 128 bytes.
		pcieEfficiency = 0.84
	)
	payload := float64(cmp.Or(p.MTU, linkMTU))
	limit := d.DataGbps(p) * payload / (payload + packetOverhead)
	if slot := d.Narrowest().Gbps(); slot > 0 {
		limit = min(limit, pcieEfficiency*slot)
	}
	return limit
}

// portOf prefers the port to which the kernel has given the address, because several devices can share one interface.
func (s *Snapshot) portOf(link string, addr netip.Addr) (*Device, *Port) {
	for _, matches := range []func(Port) bool{
		func(p Port) bool { return slices.Contains(p.Addrs, addr) },
		func(p Port) bool {
			return link == "" && len(p.GIDs) > 0 && p.GIDs[0].Type == "IB" && p.GIDs[0].Addr == addr
		},
		func(p Port) bool { return link != "" && p.Interface == link },
	} {
		for i := range s.Devices {
			if j := slices.IndexFunc(s.Devices[i].Ports, matches); j >= 0 {
				return &s.Devices[i], &s.Devices[i].Ports[j]
			}
		}
	}
	return nil, nil
}

// OwnAddress returns the address at which a test reaches a server that listens on all of this host's devices.
// On a software device that is loopback, which the caller gives in the family that it wants.
// A NIC has no loopback address, so the result is then the NIC's own address of the same family.
func OwnAddress(s *devices.Set, name string, loopback netip.Addr) (netip.Addr, error) {
	name = cmp.Or(name, s.Default)
	if s.IsSoftware(name) || name == "" && s.MayFallBack(netip.IPv4Unspecified()) {
		return loopback, nil
	}
	err := s.CheckKernel()
	if name != "" {
		_, err = s.Named(name)
	}
	if err != nil {
		return netip.Addr{}, err
	}
	var unusable error
	isWanted := func(addr netip.Addr) bool { return addr.Is4() == loopback.Is4() }
	for _, d := range Devices(s) {
		if s.IsSoftware(d.Name) || name != "" && d.Name != name {
			continue
		}
		for _, port := range d.Ports {
			if i := slices.IndexFunc(port.Addrs, isWanted); i >= 0 && port.IsActive() {
				return port.Addrs[i], nil
			}
		}
		if d.Error != "" && unusable == nil {
			unusable = errno.New(unix.ENODEV, d.Error)
		}
	}
	none := errno.Errorf(unix.ENODEV, "no active RDMA port has an address of the family of %v", loopback)
	return netip.Addr{}, devices.NoNIC(cmp.Or(unusable, none))
}

package host

// This file has the one rule by which the doctor, fabric and the mesh choose what to test:
//
//   - If the user has named a software device, every interface that has an address is an endpoint of that device.
//   - Otherwise an interface is an endpoint only if it belongs to a port of a kernel device. If the user has named a
//     kernel device, only the ports of that device count.
//   - If the user has given networks, only the addresses in those networks count.

import (
	"cmp"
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
type Endpoint struct {
	// Addrs has the IPv4 addresses first, and is never empty.
	Addrs     []netip.Prefix
	Interface string
	MTU       int
	Gbps      float64

	Kind      Kind
	Device    string
	Transport verbs.Transport
	Firmware  string
	// Port is 0 for a software device.
	Port int
}

// Addr returns the address at which the endpoint is tested, unless a peer needs another.
func (e Endpoint) Addr() netip.Addr { return e.Addrs[0].Addr() }

// FollowsRoutes reports whether the host's routes choose the interface by which the endpoint's RDMA packets leave.
// That is so if the packets go through ordinary sockets. A NIC and rxe always send by their own interface.
func (e Endpoint) FollowsRoutes() bool {
	return e.Kind == Software || e.Kind == Emulated && e.Transport == verbs.IWARP
}

// Endpoints returns what is to be tested on the host. networks may be nil.
func (s *Snapshot) Endpoints(networks []netip.Prefix) (endpoints []Endpoint) {
	isLeftOut := func(own netip.Prefix) bool {
		return networks != nil && !slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Contains(own.Addr()) })
	}
	for _, link := range s.Interfaces {
		link.Addrs = slices.DeleteFunc(slices.Clone(link.Addrs), isLeftOut)
		if len(link.Addrs) == 0 {
			continue
		}
		if e, hasDevice := s.endpointOn(link); hasDevice {
			endpoints = append(endpoints, e)
		}
	}
	return endpoints
}

// EndpointAt returns the endpoint that has one address of the host, which may also be a loopback or link-local address.
func (s *Snapshot) EndpointAt(addr netip.Addr) (e Endpoint, hasDevice bool) {
	link := s.interfaceOf(addr)
	link.Addrs = []netip.Prefix{netip.PrefixFrom(addr, addr.BitLen())}
	return s.endpointOn(link)
}

func (s *Snapshot) interfaceOf(addr netip.Addr) Interface {
	for _, link := range s.Interfaces {
		if link.Name == addr.Zone() || slices.ContainsFunc(link.Addrs, func(own netip.Prefix) bool { return own.Addr() == addr }) {
			return link
		}
	}
	return Interface{Name: addr.Zone()}
}

func (s *Snapshot) endpointOn(link Interface) (e Endpoint, hasDevice bool) {
	e = Endpoint{Addrs: link.Addrs, Interface: link.Name, MTU: link.MTU, Gbps: link.Gbps}
	if s.SoftwareTransport != "" {
		e.Kind, e.Device, e.Transport = Software, s.Named, s.SoftwareTransport
		return e, true
	}
	d, p := s.portOf(link.Name, e.Addr())
	if p == nil {
		return Endpoint{}, false
	}
	e.Kind, e.Device, e.Transport, e.Firmware, e.Port = Emulated, d.Name, d.Transport, d.Firmware, p.Port
	if d.PCIe != (sysfs.PCIe{}) {
		e.Kind, e.Gbps = NIC, p.Gbps
	}
	return e, true
}

// portOf prefers the port to which the kernel has given the address, because several devices can share one interface.
func (s *Snapshot) portOf(link string, addr netip.Addr) (*Device, *Port) {
	for _, matches := range []func(Port) bool{
		func(p Port) bool { return slices.Contains(p.Addrs, addr) },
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

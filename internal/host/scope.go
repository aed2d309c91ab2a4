package host

// This file has the one rule by which the doctor, fabric and the mesh choose what to test:
//
//   - If the user has named a software device, every interface that has an address is an endpoint of that device,
//     unless it only serves the host's own containers.
//   - Otherwise an interface is an endpoint only if it belongs to a port of a kernel device. An InfiniBand port that
//     has a link needs no interface. If the user has named a kernel device, only the ports of that device count.
//   - A bond that has the default route is the management network, and is left out if there is any other endpoint.
//   - If the user has given networks, exactly the addresses in those networks count.

import (
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

// A Reason says why a port is not tested. Reports show these words.
type Reason string

// The reasons.
const (
	LacksAddress   Reason = "it has no IP address"
	Unplugged      Reason = "it is down and has no IP address"
	Standby        Reason = "its bond uses another port"
	ManagementBond Reason = "it is the management bond"
	ForContainers  Reason = "it serves the host's own containers"
	NotGranted     Reason = "this process was not given the device"
	NoConnections  Reason = "the device has no reliable connections"
)

// An UnusedPort is a port, a whole device, or an interface of a software device, that is not an endpoint.
type UnusedPort struct {
	Device    string
	Port      int
	Interface string
	Transport verbs.Transport
	Reason    Reason
}

// PortName is as for an [Endpoint].
func (p UnusedPort) PortName() string { return portName(p.Device, p.Port, p.Interface) }

// A Scope is what is to be tested on a host, and what is not.
type Scope struct {
	Endpoints []Endpoint
	// Unused is empty if the user has given networks.
	Unused []UnusedPort
}

// Endpoints returns what is to be tested on the host. networks may be nil.
func (s *Snapshot) Endpoints(networks []netip.Prefix) []Endpoint { return s.Scope(networks).Endpoints }

// Scope sorts the ports of the host. networks may be nil.
func (s *Snapshot) Scope(networks []netip.Prefix) (scope Scope) {
	isLeftOut := func(own netip.Prefix) bool {
		return networks != nil && !slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Contains(own.Addr()) })
	}
	for _, link := range s.Interfaces {
		link.Addrs = slices.DeleteFunc(slices.Clone(link.Addrs), isLeftOut)
		if len(link.Addrs) > 0 {
			if e, hasDevice := s.endpointOn(link); hasDevice {
				scope.Endpoints = append(scope.Endpoints, e)
			}
		} else if s.SoftwareTransport != "" && networks == nil && link.IsUp && link.Bond == "" {
			scope.Unused = append(scope.Unused, UnusedPort{Interface: link.Name, Reason: LacksAddress})
		}
	}
	if networks != nil {
		return scope
	}
	for _, d := range s.Devices {
		s.addPortsWithoutAddress(&scope, d)
	}
	scope.leaveOut(ForContainers, func(e Endpoint) bool { return e.Kind == Software && isForContainers(e.Interface) })
	scope.leaveOut(ManagementBond, func(e Endpoint) bool {
		link := s.Interface(e.Interface)
		return link.Bond != "" && link.HasDefaultRoute
	})
	return scope
}

// leaveOut moves the endpoints that match to the unused ports, unless no endpoint would be left.
func (s *Scope) leaveOut(reason Reason, matches func(Endpoint) bool) {
	kept := slices.DeleteFunc(slices.Clone(s.Endpoints), matches)
	if len(kept) == 0 {
		return
	}
	for _, e := range s.Endpoints {
		if matches(e) {
			s.Unused = append(s.Unused, UnusedPort{Device: e.Device, Port: e.Port, Interface: e.Interface, Transport: e.Transport, Reason: reason})
		}
	}
	s.Endpoints = kept
}

func (s *Snapshot) addPortsWithoutAddress(scope *Scope, d Device) {
	reasons := map[ibverbs.Obstacle]Reason{
		ibverbs.NotGranted: NotGranted, ibverbs.KernelOnly: NotGranted, ibverbs.NoModules: NotGranted, ibverbs.NoConnections: NoConnections,
	}
	if reason := reasons[d.Obstacle]; reason != "" {
		scope.Unused = append(scope.Unused, UnusedPort{Device: d.Name, Port: 1, Reason: reason})
	}
	for i, p := range d.Ports {
		unused := UnusedPort{Device: d.Name, Port: p.Port, Interface: p.Interface, Transport: d.Transport}
		switch {
		case len(s.AddrsOf(p)) > 0 || i > 0 && len(d.Ports) > mostPhysicalPorts:
			continue
		case d.Transport == verbs.InfiniBand && p.State != "down": // A standby port of an IPoIB bond still carries RDMA.
			scope.Endpoints = append(scope.Endpoints, d.endpoint(p, Interface{}).WithoutIP())
			continue
		case s.isStandby(p):
			unused.Reason = Standby
		case p.IsActive():
			unused.Reason = LacksAddress
		default:
			unused.Reason = Unplugged
		}
		scope.Unused = append(scope.Unused, unused)
	}
}

// isStandby reports whether the addresses of a port's interface or bond belong to another port. The port itself has none.
func (s *Snapshot) isStandby(p Port) bool {
	bond := s.Interface(p.Link).Bond
	return slices.ContainsFunc(s.Interfaces, func(link Interface) bool {
		return len(link.Addrs) > 0 && (link.Name == p.Interface || bond != "" && link.Bond == bond)
	})
}

// InfiniBandPorts returns every InfiniBand port as it is tested by its LID, whether or not it has a link or an address.
func (s *Snapshot) InfiniBandPorts() (ports []Endpoint) {
	for _, d := range s.Devices {
		for _, p := range d.Ports {
			if d.Transport == verbs.InfiniBand {
				ports = append(ports, d.endpoint(p, Interface{}).WithoutIP())
			}
		}
	}
	return ports
}

package mesh

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
)

// labelOf returns the label device of an endpoint's series.
func labelOf(e host.Endpoint) string {
	if e.Port > 1 {
		return fmt.Sprintf("%s:%d", e.Device, e.Port)
	}
	return e.Device
}

// snapshotEvery is how many refreshes share one snapshot, because a snapshot costs more than the probes do.
const snapshotEvery = 5

// ports has the endpoints that this node probes from. It never forgets one of a NIC, so a NIC that goes away shows as down.
type ports struct {
	// snapshot is the latest. If it names a software device, the routes choose the endpoints.
	snapshot host.Snapshot
	// lack says why there is no endpoint to probe from. The mesh then waits for one.
	lack error
	// inUse has the ports of NICs by their label, and the endpoints of a software device by their interface.
	inUse     map[string]host.Endpoint
	refreshes int
}

func (all *ports) list() []host.Endpoint {
	return slices.SortedFunc(maps.Values(all.inUse), func(a, b host.Endpoint) int {
		return cmp.Or(cmp.Compare(labelOf(a), labelOf(b)), cmp.Compare(a.Interface, b.Interface))
	})
}

func (all *ports) refresh(set *devices.Set, networks []netip.Prefix, peers []peer) {
	all.refreshes++
	if all.refreshes%snapshotEvery != 1 && all.lack == nil {
		return
	}
	all.snapshot = host.TakePorts(set)
	if all.snapshot.SoftwareTransport != "" {
		all.followRoutes(peers)
		return
	}
	all.addKernelPorts(networks)
	all.lack = nil
	if len(all.inUse) == 0 {
		all.lack = cmp.Or(devices.SuggestSoftware(set.CheckKernel(), "--device "+devices.SoftwareRoCE), whyNoPort(all.snapshot, networks))
	}
}

// addKernelPorts makes one endpoint of all interfaces of a port, such as its VLANs, because a port has one series for each peer.
func (all *ports) addKernelPorts(networks []netip.Prefix) {
	found := make(map[string]host.Endpoint)
	for _, e := range all.snapshot.Endpoints(networks) {
		if first, isKnown := found[labelOf(e)]; isKnown {
			first.Addrs = append(first.Addrs, e.Addrs...)
			e = first
		}
		found[labelOf(e)] = e
	}
	maps.Copy(all.inUse, found)
}

// followRoutes finds the interfaces by which a software device reaches the peers. It keeps an interface that is down,
// because such an interface has lost its routes, and must still show.
func (all *ports) followRoutes(peers []peer) {
	maps.DeleteFunc(all.inUse, func(name string, _ host.Endpoint) bool {
		link, exists := host.ReadInterface(name)
		return !exists || link.IsUp
	})
	for _, p := range peers {
		if len(p.addrs) == 0 {
			continue
		}
		if name := route.Interface(netip.Addr{}, p.addrs[0]); name != "" {
			all.inUse[name] = host.Endpoint{Kind: host.Software, Device: all.snapshot.Named, Interface: name}
		}
	}
}

func whyNoPort(s host.Snapshot, networks []netip.Prefix) error {
	if i := slices.IndexFunc(s.Devices, func(d host.Device) bool { return d.Error != "" }); i >= 0 {
		return errors.New(s.Devices[i].Error)
	}
	if len(networks) > 0 {
		return fmt.Errorf("no RDMA port has an address in %v", networks)
	}
	return errors.New("no RDMA port has an IP address")
}

// targets returns one target for each peer, on a software device. On NICs it returns one for each port that shares
// a subnet with the peer or, if no port does, for every port.
func (all *ports) targets(peers []peer) (targets []target) {
	list := all.list()
	for _, p := range peers {
		if all.snapshot.SoftwareTransport != "" {
			targets = append(targets, all.softwareTarget(p))
			continue
		}
		var near, far []target
		for _, from := range list {
			if t, isNear := targetFrom(from, p); isNear {
				near = append(near, t)
			} else {
				far = append(far, t)
			}
		}
		if near == nil {
			near = far
		}
		targets = append(targets, near...)
	}
	return targets
}

func (all *ports) softwareTarget(p peer) target {
	name := all.snapshot.Named
	t := target{labels: labels{p.entry, name}, deviceName: name, transport: all.snapshot.SoftwareTransport}
	if len(p.addrs) == 0 {
		t.problem = fmt.Sprint(p.err)
	} else {
		t.addr = p.addrs[0]
	}
	return t
}

func targetFrom(e host.Endpoint, to peer) (t target, isNear bool) {
	t = target{labels: labels{to.entry, labelOf(e)}, deviceName: e.Device, transport: e.Transport}
	for _, own := range e.Addrs {
		for _, addr := range to.addrs {
			if own.Contains(addr) {
				t.source, t.addr = own.Addr(), addr
				return t, true
			}
			if !t.addr.IsValid() && own.Addr().Is4() == addr.Is4() {
				t.source, t.addr = own.Addr(), addr
			}
		}
	}
	if !t.addr.IsValid() {
		t.problem = fmt.Sprint(cmp.Or(to.err, fmt.Errorf("%s has no address of the family of %s", to.entry, labelOf(e))))
	}
	return t, false
}

// ownSubnets has the subnet of each address of this node.
func ownSubnets() map[netip.Addr]netip.Prefix {
	subnets := make(map[netip.Addr]netip.Prefix)
	addrs, _ := net.InterfaceAddrs() // Without them no probe works either.
	for _, addr := range addrs {
		prefix, _ := netip.ParsePrefix(addr.String())
		subnets[prefix.Addr()] = prefix.Masked()
	}
	return subnets
}

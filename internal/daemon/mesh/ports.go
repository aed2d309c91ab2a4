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
)

// A port is one that this node probes from. That of a software device is an interface by which it reaches a peer.
type port struct {
	device, netdev string
	number         int
	isKernel       bool
	addrs          []netip.Addr
}

// label is the series' device.
func (p port) label() string {
	if p.number > 1 {
		return fmt.Sprintf("%s:%d", p.device, p.number)
	}
	return p.device
}

// ports never forgets a port of the kernel's, so a NIC that goes away shows as down.
type ports struct {
	// software is the software device that the user has named. If it is empty, the ports are the kernel's.
	software string
	// lack says why there is no port to probe from. The mesh then waits for one.
	lack      error
	byName    map[string]port
	refreshes int
}

func (all *ports) list() []port {
	return slices.SortedFunc(maps.Values(all.byName), func(a, b port) int { return cmp.Compare(a.label()+" "+a.netdev, b.label()+" "+b.netdev) })
}

// isLooking is true at one refresh in five, since asking the kernel costs more than the probes do.
func (all *ports) isLooking() bool { return all.refreshes%5 == 1 }

func (all *ports) refresh(set *devices.Set, networks []netip.Prefix) {
	all.refreshes++
	if set.IsSoftware(set.Default) {
		all.software = set.Default
		return
	}
	if !all.isLooking() && all.lack == nil {
		return
	}
	var unusable error
	for _, d := range set.Describe() {
		if set.IsSoftware(d.Name) || set.Default != "" && d.Name != set.Default {
			continue
		}
		if d.Error != "" && unusable == nil {
			unusable = errors.New(d.Error)
		}
		for _, own := range d.Ports {
			p := port{device: d.Name, netdev: own.Interface, number: own.Port, isKernel: true}
			p.addrs = within(slices.DeleteFunc(slices.Clone(own.Addrs), netip.Addr.IsLinkLocalUnicast), networks)
			if len(p.addrs) > 0 {
				all.byName[p.label()] = p
			}
		}
	}
	all.lack = nil
	if len(all.byName) == 0 {
		all.lack = cmp.Or(devices.SuggestSoftware(set.CheckKernel(), "--device "+devices.SoftwareRoCE), unusable, errNoAddress(networks))
	}
}

func errNoAddress(networks []netip.Prefix) error {
	if len(networks) > 0 {
		return fmt.Errorf("no RDMA port has an address in %v", networks)
	}
	return errors.New("no RDMA port has an IP address")
}

// targets has one for each peer in software. On NICs it has one for each port that is in a subnet with the peer or, if none is, for every port.
func (all *ports) targets(peers []peer, subnets map[netip.Addr]netip.Prefix) (targets []target) {
	if all.software != "" && all.isLooking() { // one that is down has lost its routes, and must still show
		maps.DeleteFunc(all.byName, func(name string, _ port) bool {
			link, err := net.InterfaceByName(name)
			return err != nil || link.Flags&net.FlagRunning != 0
		})
	}
	list := all.list()
	for _, p := range peers {
		if all.software != "" {
			targets = append(targets, all.softwareTarget(p))
			continue
		}
		var near, far []target
		for _, from := range list {
			t, isNear := from.target(p, subnets)
			if isNear {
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
	t := target{labels: labels{p.entry, all.software}, deviceName: all.software}
	if len(p.addrs) == 0 {
		t.problem = fmt.Sprint(p.err)
		return t
	}
	t.addr = p.addrs[0]
	if all.isLooking() {
		if netdev := route.Interface(netip.Addr{}, t.addr); netdev != "" {
			all.byName[netdev] = port{device: all.software, netdev: netdev, number: 1}
		}
	}
	return t
}

func (p port) target(to peer, subnets map[netip.Addr]netip.Prefix) (t target, isNear bool) {
	t = target{labels: labels{to.entry, p.label()}, deviceName: p.device}
	for _, source := range p.addrs {
		for _, addr := range to.addrs {
			if subnets[source].Contains(addr) {
				t.source, t.addr = source, addr
				return t, true
			}
			if !t.addr.IsValid() && source.Is4() == addr.Is4() {
				t.source, t.addr = source, addr
			}
		}
	}
	if !t.addr.IsValid() {
		t.problem = fmt.Sprint(cmp.Or(to.err, fmt.Errorf("%s has no address of the family of %s", to.entry, p.label())))
	}
	return t, false
}

// ownSubnets has that of each address of this node.
func ownSubnets() map[netip.Addr]netip.Prefix {
	subnets := make(map[netip.Addr]netip.Prefix)
	addrs, _ := net.InterfaceAddrs() // with none, no probe works either
	for _, addr := range addrs {
		prefix, _ := netip.ParsePrefix(addr.String())
		subnets[prefix.Addr()] = prefix.Masked()
	}
	return subnets
}

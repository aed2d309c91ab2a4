package mesh

import (
	"cmp"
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

// ports never forgets one of the kernel's. So a NIC that goes away shows as down, and no probe passes in software in its place.
type ports struct {
	hasKernelPorts bool
	// software is the device for a node that has none of those.
	software  string
	byName    map[string]port
	refreshes int
}

func (all *ports) list() []port {
	return slices.SortedFunc(maps.Values(all.byName), func(a, b port) int { return cmp.Compare(a.label()+" "+a.netdev, b.label()+" "+b.netdev) })
}

// isLooking is true at one refresh in five, since asking the kernel costs more than the probes do.
func (all *ports) isLooking() bool { return all.refreshes%5 == 1 }

func (all *ports) refresh(set *devices.Set, networks []netip.Prefix) {
	if all.byName == nil {
		all.byName, all.software = make(map[string]port), cmp.Or(set.Default, set.Software[0].Info().Name)
	}
	all.refreshes++
	if set.IsSoftware(set.Default) || !all.isLooking() {
		return
	}
	for _, d := range set.Describe() {
		for _, own := range d.Ports {
			p := port{device: d.Name, netdev: own.Interface, number: own.Port, isKernel: true}
			p.addrs = within(slices.DeleteFunc(slices.Clone(own.Addrs), netip.Addr.IsLinkLocalUnicast), networks)
			if set.IsSoftware(d.Name) || set.Default != "" && d.Name != set.Default || len(p.addrs) == 0 {
				continue
			}
			if !all.hasKernelPorts {
				clear(all.byName)
			}
			all.hasKernelPorts, all.byName[p.label()] = true, p
		}
	}
}

// targets has one for each peer in software. On NICs it has one for each port that is in a subnet with the peer or, if none is, for every port.
func (all *ports) targets(peers []peer, subnets map[netip.Addr]netip.Prefix) (targets []target) {
	if !all.hasKernelPorts && all.isLooking() { // one that is down has lost its routes, and must still show
		maps.DeleteFunc(all.byName, func(name string, _ port) bool {
			link, err := net.InterfaceByName(name)
			return err != nil || link.Flags&net.FlagRunning != 0
		})
	}
	list := all.list()
	for _, p := range peers {
		if !all.hasKernelPorts {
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

package fabric

// This file groups endpoints in rails. It does no I/O.

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/verbs"
)

// place makes endpoints of the ports of hosts. The user's networks are the rails, or else the subnets that most hosts are in.
func (r *model) place(hosts []*node) {
	known := len(r.endpoints)
	for _, h := range hosts {
		for _, port := range h.Ports {
			e := &endpoint{Candidate: port, id: len(r.endpoints), host: h}
			r.endpoints, h.endpoints = append(r.endpoints, e), append(h.endpoints, e)
		}
	}
	added := r.endpoints[known:]
	r.chooseAddressing(added)
	if r.rails == nil {
		r.makeRails(hosts)
	}
	for _, e := range added {
		if i := slices.IndexFunc(r.rails, func(rail *rail) bool { return rail.network.Contains(e.Addr()) }); i >= 0 {
			r.rails[i].add(e)
		}
	}
	r.placeByName(added)
	hasKernelDevices := slices.ContainsFunc(r.endpoints, func(e *endpoint) bool { return e.kernelTransport() != "" })
	inUse := r.InUse
	for _, h := range r.presentHosts() {
		inUse = host.AddClasses(inUse, h.Classes...)
	}
	for _, rail := range r.rails {
		// A host that has lost its NIC must not bring in the management network.
		rail.isLeftOut = hasKernelDevices && r.Networks == nil && rail.transport() == ""
		r.checkAddresses(rail)
		plan := host.PlanClasses(rail.transport(), r.Classes, inUse)
		if rail.results == nil {
			rail.class = plan[0]
		}
		rail.otherClasses = slices.DeleteFunc(plan, func(c host.PlannedClass) bool { return c.Class == rail.class.Class })
	}
}

// chooseAddressing tests an InfiniBand port by its LID on every host, unless most hosts have an IP address on it.
func (r *model) chooseAddressing(added []*endpoint) {
	added = slices.DeleteFunc(slices.Clone(added), func(e *endpoint) bool { return e.Transport != verbs.InfiniBand })
	lead := make(map[string]int)
	for _, e := range added {
		lead[e.PortName()] += map[bool]int{true: -1, false: 1}[e.ByLID]
	}
	for _, e := range added {
		name := e.PortName()
		if _, isDecided := r.byLID[name]; !isDecided {
			r.byLID[name] = lead[name] <= 0
		}
		if r.byLID[name] {
			e.Endpoint = e.WithoutIP()
		} else if e.ByLID && !e.IsUnusable {
			e.IsUnusable = true
			cure := finding.NewCure(e.host.name, "Give an address of the fabric",
				"sudo modprobe ib_ipoib; sudo ip addr add ADDRESS/BITS dev %s", e.Interface)
			r.find(finding.Finding{Cause: finding.NoAddress, Cure: cure,
				Text: fmt.Sprintf("%v has no IPoIB address, and most hosts have one on that port.", e)}, e)
		}
	}
}

func (r *model) makeRails(hosts []*node) {
	networks, cables := r.Networks, pairSubnets(hosts)
	if networks != nil {
		cables = slices.DeleteFunc(slices.Clone(networks), func(n netip.Prefix) bool { return !couldBeCable(portsIn(n, hosts)) })
	}
	hasCable := make(map[*node]bool)
	for _, cable := range cables {
		for _, h := range hostsIn(cable, hosts) {
			hasCable[h] = true
		}
	}
	if len(hasCable) < len(hosts) || len(hosts) == 2 {
		cables = nil
	}
	if networks == nil {
		networks = slices.Concat(commonSubnets(hosts), cables)
		slices.SortFunc(networks, netip.Prefix.Compare)
	}
	for _, network := range slices.Compact(networks) {
		r.newRail(network.String(), network).isCable = slices.Contains(cables, network)
	}
}

func hostsIn(network netip.Prefix, hosts []*node) []*node {
	return slices.DeleteFunc(slices.Clone(hosts), func(h *node) bool {
		return !slices.ContainsFunc(h.Ports, func(c Candidate) bool { return network.Contains(c.Addr()) })
	})
}

// portsIn has one port of each host that is in the network.
func portsIn(network netip.Prefix, hosts []*node) (ports []*Candidate) {
	for _, h := range hosts {
		if i := slices.IndexFunc(h.Ports, func(c Candidate) bool { return network.Contains(c.Addr()) }); i >= 0 {
			ports = append(ports, &h.Ports[i])
		}
	}
	return ports
}

// portsBySubnet has one port of each host that is in the subnet.
func portsBySubnet(hosts []*node) map[netip.Prefix][]*Candidate {
	members := make(map[netip.Prefix][]*Candidate)
	for _, h := range hosts {
		own := make(map[netip.Prefix]bool)
		for i, port := range h.Ports {
			if subnet := port.Addrs[0].Masked(); !own[subnet] && !port.ByLID {
				own[subnet], members[subnet] = true, append(members[subnet], &h.Ports[i])
			}
		}
	}
	return members
}

func commonSubnets(hosts []*node) (subnets []netip.Prefix) {
	for subnet, ports := range portsBySubnet(hosts) {
		if len(ports) > max(len(hosts)/2, 1) {
			subnets = append(subnets, subnet)
		}
	}
	return subnets
}

// pairSubnets returns the subnets that could be cables.
func pairSubnets(hosts []*node) (subnets []netip.Prefix) {
	for subnet, ports := range portsBySubnet(hosts) {
		if couldBeCable(ports) {
			subnets = append(subnets, subnet)
		}
	}
	return subnets
}

// couldBeCable takes one port of each host of a network. A cable has two hosts, and no router other than those two.
func couldBeCable(ports []*Candidate) bool {
	hasRouter := func(from, to *Candidate) bool {
		return slices.ContainsFunc(from.Gateways, func(gateway netip.Addr) bool { return gateway != to.Addr() })
	}
	return len(ports) == 2 && !hasRouter(ports[0], ports[1]) && !hasRouter(ports[1], ports[0])
}

func (r *model) hasCables() bool {
	return slices.ContainsFunc(r.rails, func(rail *rail) bool { return rail.isCable })
}

// placeByName is for InfiniBand without IP, and for routed fabrics, where each leaf or each port has a subnet of its own.
func (r *model) placeByName(endpoints []*endpoint) {
	railsOf, hasCables := make(map[string][]*rail), r.hasCables()
	for _, rail := range r.rails {
		for name, count := range rail.portNames {
			if 2*count > len(rail.endpoints) && !rail.isCable {
				railsOf[name] = append(railsOf[name], rail)
			}
		}
	}
	for _, e := range endpoints {
		if e.rail != nil {
			continue
		}
		if hasCables && !e.ByLID && e.Gateways == nil { // This is a cable whose other end is missing.
			r.newRail(e.Addrs[0].Masked().String(), netip.Prefix{}).add(e)
			e.rail.isCable = true
			continue
		}
		name := e.railName()
		i := slices.IndexFunc(railsOf[name], func(rail *rail) bool { return !rail.hosts[e.host] })
		if i < 0 {
			i, railsOf[name] = len(railsOf[name]), append(railsOf[name], r.newRail(name, netip.Prefix{}))
		}
		railsOf[name][i].add(e)
	}
	r.placeRenamed(endpoints)
}

// placeRenamed is for a host whose devices have other names than those of the rest. Its ports that have found no
// partner take, in their order, the rails that it lacks. That is done only if the numbers match.
func (r *model) placeRenamed(endpoints []*endpoint) {
	lonely := make(map[*node][]*endpoint)
	var hosts []*node
	for _, e := range endpoints {
		if len(e.rail.endpoints) == 1 && e.Port != 0 && !e.rail.isCable && !e.rail.network.IsValid() {
			if lonely[e.host] == nil {
				hosts = append(hosts, e.host)
			}
			lonely[e.host] = append(lonely[e.host], e)
		}
	}
	for _, h := range slices.Backward(hosts) {
		first := lonely[h][0]
		lacked := slices.DeleteFunc(slices.Clone(r.rails), func(rail *rail) bool {
			if len(rail.endpoints) == 0 || rail.hosts[h] || rail.isCable || rail.network.IsValid() {
				return true
			}
			hasOwn := slices.ContainsFunc(h.Unused, func(p UnusedPort) bool { return rail.portNames[p.PortName()] > 0 && p.Reason != host.Standby })
			return hasOwn || rail.endpoints[0].ByLID != first.ByLID || rail.transport() != first.Transport
		})
		if len(lacked) != len(lonely[h]) || len(first.rail.endpoints) > 1 {
			continue
		}
		for i, e := range lonely[h] {
			r.rails = slices.DeleteFunc(r.rails, func(rail *rail) bool { return rail == e.rail })
			lacked[i].add(e)
		}
	}
}

// checkAddresses finds those that several hosts have. If all hosts have the same address on a software device,
// each has a bridge of its own, as Docker's is.
func (r *model) checkAddresses(rail *rail) {
	owners := make(map[netip.Addr][]*endpoint)
	for _, e := range rail.endpoints {
		if !e.ByLID {
			owners[e.Addr()] = append(owners[e.Addr()], e)
		}
	}
	if len(owners) == 1 && len(rail.endpoints) > 1 && rail.transport() == "" && r.Networks == nil {
		rail.isLeftOut = true
	}
	for _, e := range rail.endpoints {
		all := owners[e.Addr()]
		if rail.isLeftOut || len(all) < 2 || e != all[0] || len(hostNames(all)) == 1 {
			continue
		}
		if !slices.ContainsFunc(all, func(e *endpoint) bool { return !e.IsUnusable }) {
			continue
		}
		for _, owner := range all {
			owner.IsUnusable = true
		}
		cure := finding.NewCure("each of them", "Then give all but one another address", "ip -br addr")
		text := fmt.Sprintf("%s have the same address, %v.", hostlist.Compress(hostNames(all)), e.Addr())
		r.find(finding.Finding{Cause: finding.DuplicateAddress, Cure: cure, Text: text}, all...)
	}
}

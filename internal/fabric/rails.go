package fabric

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/verbs"
)

// An endpoint is one port of one host.
type endpoint struct {
	Candidate
	// id is its place in model.endpoints.
	id   int
	host *node
	rail *rail
	// serverPort is 0 until its server listens.
	serverPort uint16
	// passes and failures count its pairs in the sweeps. suspicion is higher the more of its pairs are not clean.
	passes, failures, suspicion int
	// group is nil while the endpoint works with most of its rail.
	group *faultyGroup
}

// A faultyGroup is endpoints that have been found at fault together. They work with each other, and not with the rest.
type faultyGroup struct{ size int }

// kernelTransport is empty for a software device.
func (e *endpoint) kernelTransport() verbs.Transport {
	if e.Kind == host.Software {
		return ""
	}
	return e.Transport
}

func (e *endpoint) String() string {
	return fmt.Sprintf("%s (%v on %s)", e.host.name, e.Addr(), e.Interface)
}

func (e *endpoint) isUp() bool { return e.serverPort != 0 && e.host.lost == nil && !e.IsUnusable }

// portName is what the same port is called on a host of the same build.
func (e *endpoint) portName() string {
	name := e.Interface
	if e.Port != 0 {
		name = fmt.Sprintf("%s port %d", e.Device, e.Port)
	}
	if e.Addr().Is6() {
		return name + ", IPv6"
	}
	return name
}

// A rail is endpoints that should all reach each other.
type rail struct {
	name string
	// network is invalid for a rail that goes by the names of its ports.
	network   netip.Prefix
	endpoints []*endpoint
	hosts     map[*node]bool
	portNames map[string]int
	// isLeftOut is set for one that is no part of the fabric.
	isLeftOut bool
	results   []*result
	usual     usual
}

func (r *rail) isTestable() bool { return len(r.hosts) > 1 && !r.isLeftOut }

// transport is that of its kernel devices, if it has any.
func (r *rail) transport() verbs.Transport {
	transport, _ := commonest(r.endpoints, (*endpoint).kernelTransport)
	return transport
}

func (r *rail) add(e *endpoint) {
	e.rail, r.endpoints, r.hosts[e.host] = r, append(r.endpoints, e), true
	r.portNames[e.portName()]++
}

func (r *model) newRail(name string, network netip.Prefix) *rail {
	added := &rail{name: name, network: network, hosts: make(map[*node]bool), portNames: make(map[string]int)}
	r.rails = append(r.rails, added)
	return added
}

// place makes endpoints of the ports of hosts. The user's networks are the rails, or else the subnets that most hosts are in.
func (r *model) place(hosts []*node) {
	known := len(r.endpoints)
	for _, h := range hosts {
		for _, port := range h.Ports {
			e := &endpoint{Candidate: port, id: len(r.endpoints), host: h}
			r.endpoints, h.endpoints = append(r.endpoints, e), append(h.endpoints, e)
		}
	}
	if r.rails == nil {
		networks := r.Networks
		if networks == nil {
			networks = commonSubnets(hosts)
		}
		for _, network := range networks {
			r.newRail(network.String(), network)
		}
	}
	added := r.endpoints[known:]
	for _, e := range added {
		if i := slices.IndexFunc(r.rails, func(rail *rail) bool { return rail.network.Contains(e.Addr()) }); i >= 0 {
			r.rails[i].add(e)
		}
	}
	r.placeByName(added)
	hasKernelDevices := slices.ContainsFunc(r.endpoints, func(e *endpoint) bool { return e.kernelTransport() != "" })
	for _, rail := range r.rails {
		// A host that has lost its NIC must not bring in the management network.
		rail.isLeftOut = hasKernelDevices && r.Networks == nil && rail.transport() == ""
		r.checkAddresses(rail)
	}
}

// placeByName is for routed fabrics, where each leaf or each port has a subnet of its own.
func (r *model) placeByName(endpoints []*endpoint) {
	railsOf := make(map[string][]*rail)
	for _, rail := range r.rails {
		for name, count := range rail.portNames {
			if 2*count > len(rail.endpoints) {
				railsOf[name] = append(railsOf[name], rail)
			}
		}
	}
	for _, e := range endpoints {
		if e.rail != nil {
			continue
		}
		name := e.portName()
		i := slices.IndexFunc(railsOf[name], func(rail *rail) bool { return !rail.hosts[e.host] })
		if i < 0 {
			i, railsOf[name] = len(railsOf[name]), append(railsOf[name], r.newRail(name, netip.Prefix{}))
		}
		railsOf[name][i].add(e)
	}
}

func commonSubnets(hosts []*node) (subnets []netip.Prefix) {
	members := make(map[netip.Prefix]int)
	for _, h := range hosts {
		own := make(map[netip.Prefix]bool)
		for _, port := range h.Ports {
			own[port.Addrs[0].Masked()] = true
		}
		for subnet := range own {
			members[subnet]++
		}
	}
	for subnet, count := range members {
		if count > max(len(hosts)/2, 1) {
			subnets = append(subnets, subnet)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return subnets
}

// checkAddresses finds those that several hosts have. Where all have the same one it is a bridge of their own, as Docker's is.
func (r *model) checkAddresses(rail *rail) {
	owners := make(map[netip.Addr][]*endpoint)
	for _, e := range rail.endpoints {
		owners[e.Addr()] = append(owners[e.Addr()], e)
	}
	if len(owners) == 1 {
		rail.isLeftOut = true
	}
	for _, e := range rail.endpoints {
		all := owners[e.Addr()]
		if rail.isLeftOut || e != all[0] || len(hostNames(all)) == 1 || !slices.ContainsFunc(all, func(e *endpoint) bool { return !e.IsUnusable }) {
			continue
		}
		for _, owner := range all {
			owner.IsUnusable = true
		}
		r.find(finding.Finding{Cause: finding.DuplicateAddress, Cure: finding.NewCure("each of them",
			"Then give all but one another address", "ip -br addr"),
			Text: fmt.Sprintf("%s have the same address, %v.", hostlist.Compress(hostNames(all)), e.Addr())}, all...)
	}
}

// hostNames has each once, in the user's order.
func hostNames(endpoints []*endpoint) (names []string) {
	for _, e := range slices.SortedFunc(slices.Values(endpoints), func(a, b *endpoint) int { return a.host.index - b.host.index }) {
		names = append(names, e.host.name)
	}
	return slices.Compact(names)
}

// commonest returns the value that most have, and how many. It passes over zero, and of two takes the larger.
func commonest[T any, V cmp.Ordered](all []T, valueOf func(T) V) (value V, count int) {
	var zero V
	counts := make(map[V]int)
	for _, one := range all {
		v := valueOf(one)
		counts[v]++
		if v != zero && (counts[v] > count || counts[v] == count && v > value) {
			value, count = v, counts[v]
		}
	}
	return value, count
}

package fabric

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/verbs"
)

// An endpoint is one port of one host.
type endpoint struct {
	agent.Port
	// id is its place in run.endpoints.
	id     int
	host   *host
	rail   *rail
	server agent.Server
	// passes and failures count its pairs in the sweeps. doubts counts those that are not clean.
	passes, failures, doubts int
	// part is nil while it belongs with most of its rail.
	part *part
}

// A part is endpoints that have been found at fault together. They work with each other, and not with the rest.
type part struct{ size int }

func (e *endpoint) addr() netip.Addr { return e.Addr.Addr() }

func (e *endpoint) String() string {
	return fmt.Sprintf("%s (%v on %s)", e.host.name, e.addr(), e.Interface)
}

func (e *endpoint) isUp() bool { return e.server.Port != 0 && e.host.lost == nil && !e.IsUnusable }

// portName is what the same port is called on a host of the same build.
func (e *endpoint) portName() string {
	name := e.Interface
	if e.Number != 0 {
		name = fmt.Sprintf("%s port %d", e.Device, e.Number)
	}
	if e.addr().Is6() {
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
	hosts     map[*host]bool
	portNames map[string]int
	// isLeftOut is set for one that is no part of the fabric.
	isLeftOut bool
	results   []*result
	usual     usual
}

func (r *rail) isTestable() bool { return len(r.hosts) > 1 && !r.isLeftOut }

// transport is that of its kernel devices, if it has any.
func (r *rail) transport() verbs.Transport {
	transport, _ := commonest(r.endpoints, func(e *endpoint) verbs.Transport { return e.Transport })
	return transport
}

func (r *rail) add(e *endpoint) {
	e.rail, r.endpoints, r.hosts[e.host] = r, append(r.endpoints, e), true
	r.portNames[e.portName()]++
}

func (r *run) newRail(name string, network netip.Prefix) *rail {
	added := &rail{name: name, network: network, hosts: make(map[*host]bool), portNames: make(map[string]int)}
	r.rails = append(r.rails, added)
	return added
}

// place makes endpoints of the ports of hosts. The user's networks are the rails, or else the subnets that most hosts are in.
func (r *run) place(hosts []*host) {
	known := len(r.endpoints)
	for _, h := range hosts {
		for _, port := range h.Ports {
			e := &endpoint{Port: port, id: len(r.endpoints), host: h}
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
		if i := slices.IndexFunc(r.rails, func(rail *rail) bool { return rail.network.Contains(e.addr()) }); i >= 0 {
			r.rails[i].add(e)
		}
	}
	r.placeByName(added)
	hasKernelDevices := slices.ContainsFunc(r.endpoints, func(e *endpoint) bool { return e.Transport != "" })
	for _, rail := range r.rails {
		// A host that has lost its NIC must not bring in the management network.
		rail.isLeftOut = hasKernelDevices && r.Networks == nil && rail.transport() == ""
		r.checkAddresses(rail)
	}
}

// placeByName is for routed fabrics, where each leaf or each port has a subnet of its own.
func (r *run) placeByName(endpoints []*endpoint) {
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

func commonSubnets(hosts []*host) (subnets []netip.Prefix) {
	members := make(map[netip.Prefix]int)
	for _, h := range hosts {
		own := make(map[netip.Prefix]bool)
		for _, port := range h.Ports {
			own[port.Addr.Masked()] = true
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
func (r *run) checkAddresses(rail *rail) {
	owners := make(map[netip.Addr][]*endpoint)
	for _, e := range rail.endpoints {
		owners[e.addr()] = append(owners[e.addr()], e)
	}
	if len(owners) == 1 {
		rail.isLeftOut = true
	}
	for _, e := range rail.endpoints {
		all := owners[e.addr()]
		if rail.isLeftOut || e != all[0] || len(hostNames(all)) == 1 || !slices.ContainsFunc(all, func(e *endpoint) bool { return !e.IsUnusable }) {
			continue
		}
		for _, owner := range all {
			owner.IsUnusable = true
		}
		r.find(doctor.Finding{Cause: doctor.DuplicateAddress, Cure: doctor.Cure("on each of them. Then give all but one another address", "ip -br addr"),
			Text: fmt.Sprintf("%s have the same address, %v.", hostlist.Compress(hostNames(all)), e.addr())}, all...)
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

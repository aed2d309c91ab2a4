package mesh

// This file describes this node: to its peers, and in its own series.

import (
	"cmp"
	"os"

	"github.com/krpingd/krpingd/internal/host"
)

// nameVariable replaces the host's name. It is for a container, whose own name is not that of a node that can be drained.
const nameVariable = "KRPINGD_NODE_NAME"

func (m *Mesh) ownCard() *card {
	own := m.chooser.ring.own
	c := &card{Host: cmp.Or(os.Getenv(nameVariable), m.ports.snapshot.Name), Self: m.chooser.ring.self}
	c.Entries = own[:min(len(own), maxCardPorts)]
	for _, e := range m.ports.list() {
		if e.Kind == host.Software || len(c.Ports) == maxCardPorts {
			break
		}
		p := cardPort{Device: labelOf(e), Transport: e.Transport, ByLID: m.lidServers[labelOf(e)].contact()}
		for _, own := range e.Addrs {
			if !e.ByLID && len(p.Addrs) < maxPortAddrs {
				p.Addrs = append(p.Addrs, own.Addr())
			}
		}
		p.Entry = m.chooser.entryAt(p.Addrs)
		c.Ports = append(c.Ports, p)
	}
	return c
}

// An ownPort is an endpoint of this node.
type ownPort struct {
	host.Endpoint
	// entry and address are the labels by which the watchers know the port.
	entry, address string
	// probes counts the peers to which the port has a path in the first class.
	probes int
}

func (m *Mesh) ownPorts(own *card, targets []target) (all []ownPort) {
	for i, e := range m.ports.list() {
		p := ownPort{Endpoint: e, entry: own.Self, address: own.Self}
		if e.Kind != host.Software {
			p.address = e.Addr().String()
		} else if addrs := within(m.chooser.answers[own.Self].addrs, m.options.Networks); len(addrs) > 0 {
			p.address = addrs[0].String()
		}
		if i < len(own.Ports) {
			p.entry = cmp.Or(own.Ports[i].Entry, own.Self)
		}
		for _, t := range targets {
			if t.device == labelOf(e) && t.problem == "" {
				p.probes++
			}
		}
		all = append(all, p)
	}
	return all
}

// withoutProbe returns the labels of the NICs' ports that probe no peer. It is never nil, so that its JSON is a list.
func withoutProbe(ports []ownPort) []string {
	names := []string{}
	for _, p := range ports {
		if p.Kind != host.Software && p.probes == 0 {
			names = append(names, labelOf(p.Endpoint))
		}
	}
	return names
}

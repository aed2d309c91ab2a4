package mesh

// This file decides which port of a peer each port of this node probes, and in which classes. It does no I/O.

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// targets returns the probes of the first class. A software device has one for each peer.
func (all *ports) targets(peers []peer) (targets []target) {
	list := all.list()
	for _, p := range peers {
		if all.isSoftware() {
			targets = append(targets, all.softwareTarget(p))
		} else if paired := pairPorts(list, p); len(paired) > 0 {
			targets = append(targets, paired...)
		} else {
			targets = append(targets, guessPorts(list, p)...)
		}
	}
	// Two entries can give the same labels while the hosts have different lists.
	isTaken := make(map[labels]bool)
	return slices.DeleteFunc(targets, func(t target) bool {
		isRepeated := isTaken[t.labels]
		isTaken[t.labels] = true
		return isRepeated
	})
}

func newTarget(device string, transport verbs.Transport, to peer) target {
	return target{
		labels: labels{peer: to.entry, device: device}, link: link{deviceName: device, transport: transport},
		about: about{seat: to.entry, rank: to.rank, host: to.card.hostName(to.entry), rail: device},
	}
}

func targetOf(e host.Endpoint, to peer) target {
	t := newTarget(labelOf(e), e.Transport, to)
	t.deviceName, t.leavesBy = e.Device, e.Interface
	return t
}

func (all *ports) softwareTarget(p peer) target {
	t := newTarget(all.snapshot.Named, all.snapshot.SoftwareTransport, p)
	t.isSoftware = true
	if len(p.addrs) == 0 {
		t.problem = fmt.Sprint(p.err)
		return t
	}
	t.addr, t.leavesBy = p.addrs[0], all.routes[p.addrs[0]]
	if i := slices.IndexFunc(all.snapshot.Interface(t.leavesBy).Addrs, func(own netip.Prefix) bool { return own.Contains(t.addr) }); i >= 0 {
		t.rail = all.snapshot.Interface(t.leavesBy).Addrs[i].Masked().String()
	}
	return t
}

// aimAt chooses the addresses of a probe, and prefers two that share a subnet. It leaves the target alone if no families match.
func (t *target) aimAt(from host.Endpoint, addrs []netip.Addr) (isNear bool) {
	if from.ByLID {
		return false
	}
	for _, own := range from.Addrs {
		for _, addr := range addrs {
			if own.Contains(addr) {
				t.source, t.addr, t.rail = own.Addr(), addr, own.Masked().String()
				return true
			}
			if !t.addr.IsValid() && own.Addr().Is4() == addr.Is4() {
				t.source, t.addr = own.Addr(), addr
			}
		}
	}
	return false
}

// guessPorts is for a peer whose ports are not known. It returns a target for each port that shares a subnet with
// the peer's entry. If no port does, it returns a target for every port that has an IP address.
func guessPorts(own []host.Endpoint, to peer) []target {
	var near, far, withoutIP []target
	for _, from := range own {
		t := targetOf(from, to)
		switch isNear := t.aimAt(from, to.addrs); {
		case isNear:
			near = append(near, t)
		case from.ByLID:
			t.problem = fmt.Sprint(cmp.Or(to.err, fmt.Errorf("%s has no IP address, and %s has not told its LID", t.device, to.entry)))
			withoutIP = append(withoutIP, t)
		case !t.addr.IsValid():
			t.problem = fmt.Sprint(cmp.Or(to.err, fmt.Errorf("%s has no address of the family of %s", to.entry, t.device)))
			fallthrough
		default:
			far = append(far, t)
		}
	}
	if near != nil {
		return near
	} else if far != nil {
		return far
	}
	return withoutIP
}

// A match is the probe that one port of this node could have to one port of a peer.
type match struct {
	target
	isPossible, isNear, hasSameName bool
}

func matchOf(from host.Endpoint, to peer, port cardPort) match {
	m := match{target: targetOf(from, to), hasSameName: labelOf(from) == port.Device}
	m.peer, m.peerDevice = cmp.Or(port.Entry, to.entry), port.Device
	m.portAddr = cmp.Or(port.Addrs...)
	m.isNear = m.aimAt(from, port.Addrs)
	if !m.addr.IsValid() && from.Transport == verbs.InfiniBand && port.ByLID.Addr.IsValid() {
		path := probe.PathTo(port.ByLID, from.WithoutIP(), host.Class{})
		m.source, m.addr, m.byLID, m.isByLID = path.From, path.To.Addr(), *path.ByLID, true
	}
	m.isPossible = m.addr.IsValid() && from.Transport == port.Transport
	return m
}

// pairPorts gives each port of this node at most one port of the peer. It pairs the ports that share a subnet, and then the ports
// that have the same name. If both hosts have equally many ports, it pairs the rest in their order, because the names may differ.
func pairPorts(own []host.Endpoint, to peer) []target {
	if !to.card.hasPorts() {
		return nil
	}
	theirs := to.card.Ports
	matches := make([][]match, len(own))
	for i, from := range own {
		for _, port := range theirs {
			matches[i] = append(matches[i], matchOf(from, to, port))
		}
	}
	targets, isTaken := make([]target, len(own)), make([]bool, len(theirs))
	for _, accepts := range []func(m match, isFree bool) bool{
		func(m match, _ bool) bool { return m.isNear && m.hasSameName },
		func(m match, isFree bool) bool { return m.isNear && isFree },
		func(m match, _ bool) bool { return m.isNear },
		func(m match, isFree bool) bool { return m.hasSameName && isFree },
		func(_ match, isFree bool) bool { return len(own) == len(theirs) && isFree },
	} {
		for i := range own {
			for j, m := range matches[i] {
				if !targets[i].addr.IsValid() && m.isPossible && accepts(m, !isTaken[j]) {
					targets[i], isTaken[j] = m.target, true
				}
			}
		}
	}
	return slices.DeleteFunc(targets, func(t target) bool { return !t.addr.IsValid() })
}

// fewWatchers is how many nodes give a host long Reads, and probe it in a further class that the user has not named.
// A few are enough to find a fault of the host's own link, and they add little to the daemon's cost.
const fewWatchers = 3

// addClasses puts each target in the first planned class, and returns the targets of the further classes.
func addClasses(targets []target, named, inUse []host.Class) (further []target) {
	for i := range targets {
		t := &targets[i]
		plan := host.PlanClasses(t.transport, named, inUse)
		t.inClass = plan[0].Class
		for _, c := range plan[1:] {
			if t.problem == "" && (t.rank < fewWatchers || slices.Contains(named, c.Class)) {
				other := *t
				other.class, other.inClass, other.isOptional = classLabel(c.Class), c.Class, c.IsOptional
				further = append(further, other)
			}
		}
	}
	return further
}

// classLabel returns a text such as "tos 106".
func classLabel(c host.Class) string {
	if c.Kind == "" {
		return "default"
	}
	return fmt.Sprintf("%s %d", c.Kind, c.Value)
}

package doctor

// The findings about how a host sends to its peer: its routes, its netmask and its neighbour table. Each of them
// names the host whose setting is wrong, which may not be the host that seems to be silent.

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

// A side is one end of a link, with what is known about the other end.
type side struct {
	*agent.End
	route, peerRoute host.Route
	peer             netip.Addr
	// subnet and peerSubnet are invalid if they are not known.
	subnet, peerSubnet netip.Prefix
}

func (d *diagnosis) sides() (sides []side) {
	var subnets [2]netip.Prefix
	for dir, end := range d.ends() {
		if links := end.Host.Interfaces; len(links) > 0 && len(links[0].Addrs) > 0 {
			subnets[dir] = links[0].Addrs[0].Masked()
		}
	}
	peers := [2]netip.Addr{out: d.target.Addr, back: d.here.Addr}
	for dir, end := range d.ends() {
		sides = append(sides, side{end, d.routes[dir], d.routes[1-dir], peers[dir], subnets[dir], subnets[1-dir]})
	}
	return sides
}

// hasLongNetmask reports whether the peer takes this end for a neighbour, while this end's subnet leaves the peer out.
func (s side) hasLongNetmask() bool {
	return s.subnet.IsValid() && !s.subnet.Contains(s.peer) && s.peerSubnet.Contains(s.Addr) && !s.peerRoute.UsesRouter
}

// hasShortNetmask reports whether this end asks in vain for the MAC address of a peer that is behind a router.
func (s side) hasShortNetmask() bool {
	return s.subnet.Contains(s.peer) && !s.route.UsesRouter && s.route.PeerMAC == "" && s.peerRoute.UsesRouter
}

func (s side) hasWrongNeighbour() bool {
	return s.route.IsPinned && !s.route.UsesRouter && s.peerRoute.MAC != "" && s.route.PeerMAC != s.peerRoute.MAC
}

func (s side) describeNetmasks() string {
	return fmt.Sprintf(" Its subnet is %v, and the subnet of %v is %v.", s.subnet, s.peer, s.peerSubnet)
}

// netmaskCure adds the address a second time. To delete the first would also delete the routes that use it.
func (s side) netmaskCure() finding.Cure {
	return finding.NewCure(s.Host.Name, "Correct the netmask in the network settings of the host too",
		"sudo ip addr add %s dev %s", netip.PrefixFrom(s.Addr, s.peerSubnet.Bits()).String(), s.route.Interface)
}

func (s side) neighbourCure() finding.Cure {
	return finding.NewCure(s.Host.Name, "Remove the entry from the network settings of the host too",
		"sudo ip neigh del %s dev %s", s.peer.WithZone("").String(), cmp.Or(s.route.Detour, s.route.Interface))
}

func (d *diagnosis) checkRoutes() {
	if d.there == nil || d.here.ByLID {
		return
	}
	for _, s := range d.sides() {
		name, look := s.Host.Name, finding.NewCure(s.Host.Name, "It shows the addresses and the routes", "ip -br addr; ip route show table all")
		switch {
		case s.hasWrongNeighbour() && (d.carriesNothing() || s.peerRoute.AnswersBy != ""):
			d.blameHost(name, finding.Unreachable, s.neighbourCure(),
				"The neighbour table of %s has a permanent entry that gives %v the MAC address %s, but that port has %s.",
				name, s.peer, s.route.PeerMAC, s.peerRoute.MAC)
		case !d.carriesNothing() || s.route.LacksCarrier || s.peerRoute.LacksCarrier:
		case s.route.IsMissing && s.hasLongNetmask():
			d.blameHost(name, finding.Unreachable, s.netmaskCure(), "%s has no route from %v to %v, because its netmask is too long.%s",
				name, s.Addr, s.peer, s.describeNetmasks())
		case s.route.IsMissing && s.route.Interface == "":
			d.blameHost(name, finding.NotTested, look, "%s does not have the address %v. Check that --via names the host that has it.", name, s.Addr)
		case s.route.IsMissing:
			d.blameHost(name, finding.Unreachable, look, "%s has no route from %v to %v through %s.", name, s.Addr, s.peer, s.route.Interface)
		case s.hasShortNetmask() && s.route.Detour == "":
			d.blameHost(name, finding.Unreachable, look,
				"%s takes %v for a neighbour, but that host is behind a router: the netmask is too short.%s",
				name, s.peer, s.describeNetmasks())
		}
	}
}

func (d *diagnosis) checkInterfaces() {
	for _, s := range d.sides() {
		var signs []string
		if s.route.Detour != "" && (s.FollowsRoutes() || s.Device == "") {
			signs = append(signs, fmt.Sprintf("its packets to %v leave by %s", s.peer, s.route.Detour))
		}
		if s.route.AnswersBy != "" && !s.peerRoute.IsPinned {
			signs = append(signs, fmt.Sprintf("%v sends to the MAC address of %s", s.peer, s.route.AnswersBy))
		}
		if signs == nil {
			continue
		}
		state, cure, netmasks := "", s.routeCure(), ""
		if s.route.LacksCarrier {
			state = ", which has no link"
		}
		if s.route.Detour != "" && s.hasLongNetmask() {
			cure, netmasks = s.netmaskCure(), s.describeNetmasks()
		}
		d.blameHost(s.Host.Name, finding.WrongInterface, cure,
			"%v is an address of %s on %s%s, but %s. A test of that address does not try %[2]s.%[6]s",
			s.Addr, s.route.Interface, s.Host.Name, state, strings.Join(signs, ", and "), netmasks)
	}
}

// routeCure makes an address send by its own interface, to every peer, and makes only that interface answer for the address.
// It leaves the main table as it is, so it changes nothing for the host's other addresses.
func (s side) routeCure() finding.Cure {
	const firstTable = 1000 // The tables of subnetCommands are below it.
	var commands, names []string
	if len(s.Host.Subnets) > 0 {
		commands, names = subnetCommands(s.Host.Subnets[0])
	}
	if !s.route.IsRouted && commands != nil {
		return finding.NewCure(s.Host.Name, forgetNeighbours, strings.Join(commands, "; "), names...)
	}
	ip, table := "sudo ip", strconv.Itoa(firstTable+s.route.Index)
	if s.Addr.Is6() {
		ip += " -6"
	}
	near := cmp.Or(s.subnet, netip.PrefixFrom(s.peer.WithZone(""), s.peer.BitLen()))
	commands, names = append(commands, ip+" route replace %s dev %s table %s"), append(names, near.String(), s.route.Interface, table)
	if s.route.IsRouted {
		gateway := "GATEWAY"
		if s.route.Gateway.IsValid() {
			gateway = s.route.Gateway.String()
		}
		commands, names = append(commands, ip+" route replace default via %s dev %s table %s"), append(names, gateway, s.route.Interface, table)
	}
	commands, names = append(commands, ip+" rule add from %s table %s"), append(names, s.Addr.String(), table)
	return finding.NewCure(s.Host.Name, forgetNeighbours, strings.Join(commands, "; "), names...)
}

package doctor

// The findings for a far end that could not be examined.

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/verbs"
)

// checkContact is for a far end that could not be examined.
func (d diagnosis) checkContact() {
	addr := d.target.Addr.String()
	listen := Cure("on "+addr, "krpingd doctor --listen")
	switch silent := d.search.count(pingResult.isSilent); {
	case d.has(PortDown, NoAddress, NoDriver, SoftwareOnly) || !d.isRelayed && (d.failure != nil || d.serverPort != 0):
	case d.noRoute != nil:
		d.here.Host.find(d.Report, Unreachable, Cure("shows the interfaces and the routes", "ip -br addr; ip route get %s", addr), "%s cannot send to %s: %v.", d.here.Host.Name, addr, d.noRoute)
	case d.isVia && d.there != nil:
		d.checkDirections()
	case d.isRelayed:
		d.checkCut()
	case d.there != nil:
	case d.udpAnswers && d.here.Transport == verbs.IWARP:
		d.add(d.ofLink(Blocked, d.firewallCure(), "UDP gets to the listener at %s and back, but TCP, on which iWARP runs, does not.", addr))
	case d.udpAnswers:
		d.add(d.ofLink(Unexplained, Cure("on "+addr, "sudo %s -I INPUT -p tcp --dport %s -j ACCEPT", d.iptables(), strconv.Itoa(int(d.port))),
			"The listener at %s answers on UDP, but not on TCP port %d, which the check needs. RDMA was not examined.", addr, d.port))
	case d.isMute && d.target.Port == 0:
		d.add(Finding{Cause: NoListener, Hosts: []string{addr}, Cure: Cure("on "+addr+". Resume or end that program, or give both doctors another --port", "ss -ltnp sport = :%s", strconv.Itoa(int(d.port))),
			Text: fmt.Sprintf("Something at %s takes connections on port %d, and does not answer as a doctor: a listener that is suspended, or another program.", addr, d.port)})
	case d.isRejectedByPeer() && !d.tcpAnswers && d.search.count(pingResult.isRefused) == 0:
		d.add(d.ofLink(Blocked, d.firewallCure(), "IP gets to %s and back, but its firewall rejects RDMA, and the doctor's port %d too: %v.", addr, d.port, d.rejection))
	case silent > 0 && d.tcpAnswers && (d.here.Transport == verbs.IWARP || silent == len(d.search)):
		port := d.search[slices.IndexFunc(d.search, pingResult.isSilent)].port
		d.add(d.ofLink(Blocked, d.firewallCure(), "TCP gets to %s and back, but %d %s connection requests for port %d got no answer. A listener there would tell more.",
			addr, silent, d.here.Transport, port))
	case d.search.count(pingResult.isRefused)+silent < len(d.search):
		odd := d.search[slices.IndexFunc(d.search, func(p pingResult) bool { return !p.isRefused() && !p.isSilent() })]
		d.add(d.ofLink(Unexplained, listen, "No listener answers at %s, and a connection to port %d failed: %v.", addr, odd.port, odd.err))
	case !d.tcpAnswers && silent < len(d.search):
		d.add(Finding{Cause: NoListener, Hosts: []string{addr}, Cure: Cure("on "+addr, "sudo %s -I INPUT -p tcp --dport %s -j ACCEPT; krpingd doctor --listen", d.iptables(), strconv.Itoa(int(d.port))),
			Text: fmt.Sprintf("%s refuses RDMA connections to %s, and its TCP port %d, where a doctor would listen, gives no answer at all.", addr, d.searchedPorts(), d.port)})
	case d.tcpAnswers:
		d.add(Finding{Cause: NoListener, Hosts: []string{addr}, Cure: listen,
			Text: fmt.Sprintf("%s answers, but has no doctor on port %d, and no server for %s on %s. So RDMA was not examined.", addr, d.port, d.here.Device, d.searchedPorts())})
	default:
		d.checkSilence()
	}
}

func (d diagnosis) searchedPorts() string {
	var ports []string
	for _, p := range d.search {
		ports = append(ports, fmt.Sprint("port ", p.port))
	}
	return cmp.Or(strings.Join(slices.Compact(ports), " or "), "any port")
}

func (d diagnosis) checkSilence() {
	r, addr := d.routes[out], d.target.Addr.String()
	text := "Nothing comes back from " + addr + ": no TCP, no UDP and no RDMA. "
	fix := Cure("on "+addr+". Is the host up, with that address and a link", "ip -br link; ip -br addr")
	switch {
	case r.LacksCarrier:
		d.here.Host.find(d.Report, Unreachable, Cure("check the cable and the switch port", "ip link show dev %s", r.Interface), "%s%s of %s has no link.", text, r.Interface, d.here.Host.Name)
		return
	case r.PeerMAC != "":
		text += "It has answered from the MAC address " + r.PeerMAC + ", so suspect a firewall, or a fault in one direction."
		fix = Cure("with another address of that host, on which its listener can be asked what arrives", "krpingd doctor --via OTHER %s", addr)
	case r.IsNeighbour:
		text += "It is on the link of " + r.Interface + ", and does not even answer the request for its MAC address."
	case d.rejection != nil:
		text += fmt.Sprintf("It is behind a router, and the attempts end in %q: a router is down or has no route, or a firewall rejects them.", d.rejection)
		fix = Cure("shows how far packets get", "tracepath -n %s", addr)
	default:
		text += "It is behind a router."
	}
	d.add(Finding{Cause: Unreachable, Hosts: []string{addr}, Text: text, Cure: fix})
}

// checkDirections is for a listener that could be reached only at another address.
func (d diagnosis) checkDirections() {
	if d.ip == nil || !d.ip.isMapped {
		return
	}
	fix := filterCure()
	switch {
	case d.ip.passing[out] != 0:
		d.add(d.ofLink(OneWay, fix, "Packets pass %s, and none come back.", d.way(out)))
	case d.hearsBack && d.routes[back].Detour == "":
		d.add(d.ofLink(OneWay, fix, "Packets pass %s, and none of %d arrived %s.", d.way(back), d.ip.sent[out], d.way(out)))
	case d.routes[back].LacksCarrier:
		d.findUnplugged(d.there, d.routes[back])
	default:
		d.add(d.ofLink(Unreachable, fix, "%s is up, but none of %d packets arrived %s, and nothing came back.", d.far(), d.ip.sent[out], d.way(out)))
	}
}

func filterCure() string {
	return Cure("on both hosts. Look at the switches too", "sudo nft list ruleset; ip route; sysctl net.ipv4.conf.all.rp_filter")
}

func (d diagnosis) findUnplugged(end *endFacts, r routeFacts) {
	end.Host.find(d.Report, Unreachable, Cure("on "+end.Host.Name+". Check the cable and the switch port", "ip link show dev %s", r.Interface),
		"%s is up, but its %s has no link.", end.Host.Name, r.Interface)
}

// isCut is true if neither plain IP nor RDMA makes the round trip. A firewall may stop the first alone.
func (o *observations) isCut() bool {
	switch {
	case !o.isRelayed || o.ip == nil || !o.ip.isMapped || o.ip.passing[out] != 0 && o.ip.passing[back] != 0:
		return false
	case o.rdma != nil:
		return o.rdma.isMapped && o.rdma.good() == 0
	}
	return o.flows != nil && slices.Concat(o.flows...).count(func(p pingResult) bool { return p.isConnected }) == 0
}

// checkCut is for two ends that can tell each other what arrives, whatever the link does.
func (d diagnosis) checkCut() {
	for i, end := range d.ends() {
		if d.routes[i].isUnplugged() {
			d.findUnplugged(end, d.routes[i])
		}
	}
	if !d.isCut() || d.has(WrongInterface) {
		return
	}
	for _, dir := range directions {
		if d.ip.passing[dir] != 0 {
			d.add(d.ofLink(OneWay, filterCure(), "Packets pass %s, and none of %d arrived %s.", d.way(dir), d.ip.sent[1-dir], d.way(1-dir)))
			return
		}
	}
	d.add(d.ofLink(Unreachable, filterCure(), "Both hosts are up, but nothing passes %s, or back: neither plain UDP nor RDMA.", d.way(out)))
}

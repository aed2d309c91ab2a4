package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
)

// A diagnosis is a report in the making.
type diagnosis struct {
	*observations
	*Report
}

// diagnose takes an examination at any stage.
func (o *observations) diagnose() *Report {
	d := diagnosis{o, newReport()}
	d.summarize()
	d.checkInterfaces()
	d.checkHosts()
	d.compareEnds()
	d.checkContact()
	d.checkCorruption()
	d.checkBlocked()
	d.checkLoss()
	d.checkPaths()
	d.checkSizes()
	d.checkTheRest()
	return d.Report
}

// far is the name of the other host, as far as it is known.
func (d diagnosis) far() string {
	if d.there == nil {
		return d.target.Addr.String()
	}
	return d.there.Host.Name
}

func (d diagnosis) ends() []*endFacts {
	if d.there == nil {
		return []*endFacts{&d.here}
	}
	return []*endFacts{&d.here, d.there}
}

func (d diagnosis) way(dir direction) string {
	if dir == out {
		return fmt.Sprintf("from %v to %v", d.here.Addr, d.target.Addr)
	}
	return fmt.Sprintf("from %v to %v", d.target.Addr, d.here.Addr)
}

func (d diagnosis) ways(which [2]bool) string {
	switch {
	case which[out] && which[back]:
		return "in either direction"
	case which[out]:
		return d.way(out)
	}
	return d.way(back)
}

// ofLink returns a finding that is about both ends, or what lies between them.
func (d diagnosis) ofLink(cause Cause, cure, format string, args ...any) Finding {
	return Finding{Cause: cause, Hosts: []string{d.here.Host.Name, d.far()}, Text: fmt.Sprintf(format, args...), Cure: cure}
}

func (d diagnosis) checkInterfaces() {
	for i, end := range d.ends() {
		r, peer := d.routes[i], d.target.Addr
		if direction(i) == back {
			peer = d.here.Addr
		}
		var signs []string
		if r.Detour != "" {
			signs = append(signs, fmt.Sprintf("its packets to %v leave by %s", peer, r.Detour))
		}
		if r.AnswersBy != "" {
			signs = append(signs, fmt.Sprintf("%v sends to the MAC address of %s", peer, r.AnswersBy))
		}
		if signs == nil {
			continue
		}
		state := ""
		if r.LacksCarrier {
			state = ", which has no link"
		}
		end.Host.find(d.Report, WrongInterface, routeCure(end, r, peer), "%v is an address of %s on %s%s, but %s. A test of that address does not try %[2]s.",
			end.Addr, r.Interface, end.Host.Name, state, strings.Join(signs, ", and "))
	}
}

// routeCure has an address send, and be answered for, by its own interface.
func routeCure(end *endFacts, r routeFacts, peer netip.Addr) string {
	const firstTable = 1000
	var commands, names []string
	if len(end.Host.Subnets) > 0 {
		commands, names = end.Host.Subnets[0].commands()
	}
	if r.IsRouted || commands == nil {
		ip, via, table := "sudo ip", "", strconv.Itoa(firstTable+r.Index)
		if end.Addr.Is6() {
			ip += " -6"
		}
		names = append(names, peer.WithZone("").String())
		if r.IsRouted {
			via, names = " via %s", append(names, map[bool]string{true: r.Gateway.String(), false: "GATEWAY"}[r.Gateway.IsValid()])
		}
		commands = append(commands, ip+" route add %s"+via+" dev %s table %s", ip+" rule add from %s table %s")
		names = append(names, r.Interface, table, end.Addr.String(), table)
	}
	return cure("on "+end.Host.Name+forgetNeighbours, strings.Join(commands, "; "), names...)
}

func (d diagnosis) checkHosts() {
	for _, end := range d.ends() {
		host := end.Host
		if d.has(WrongInterface) { // which has the same cure
			host.Subnets = nil
		}
		host.check(d.Report, end.IsNamed || end != &d.here || end.Addr.IsLoopback())
		if end.Problem != "" && !d.has(NoDriver, PortDown, NoAddress, GIDMismatch) {
			host.find(d.Report, NoAddress, cure("on "+host.Name+". Test one of the addresses that it lists", "krpingd devices"), "On %s: %s.", host.Name, end.Problem)
		}
	}
}

func (d diagnosis) compareEnds() {
	if d.there == nil {
		return
	}
	here, there := d.here, *d.there
	if here.Problem+there.Problem == "" && here.Transport != there.Transport {
		d.add(d.ofLink(GIDMismatch, cure("on both hosts. Then give each --device with one of the same transport", "krpingd devices"),
			"%s of %s is %s, and %s of %s is %s. They cannot connect.", here.Device, here.Host.Name, here.Transport, there.Device, there.Host.Name, there.Transport))
	}
	near, far := d.routes[out], d.routes[back]
	smaller, host := near, here.Host.Name
	if far.MTU < near.MTU || far.MTU == near.MTU && far.PathMTU < near.PathMTU {
		smaller, host = far, there.Host.Name
	}
	switch {
	case near.MTU == 0 || far.MTU == 0 || near.Detour+far.Detour != "": // which has the MTU of another interface
	case near.MTU != far.MTU:
		d.add(d.ofLink(MTUMismatch, cure("on "+host+", if the switches carry that. Otherwise lower the other end", "sudo ip link set dev %s mtu %s", smaller.Interface, strconv.Itoa(max(near.MTU, far.MTU))),
			"%s of %s has an MTU of %d, and %s of %s has %d. A connection must use the smaller, and one that is set up by hand may not.",
			near.Interface, here.Host.Name, near.MTU, far.Interface, there.Host.Name, far.MTU))
	case near.RDMAMTU != far.RDMAMTU && near.RDMAMTU > 0 && far.RDMAMTU > 0 && near.PathMTU == far.PathMTU:
		d.add(d.ofLink(MTUMismatch, cure("on both hosts", "krpingd devices"), "%s of %s has a path MTU of %d, and %s of %s has %d. A connection must use the smaller.",
			here.Device, here.Host.Name, near.RDMAMTU, there.Device, there.Host.Name, far.RDMAMTU))
	case smaller.PathMTU < min(smaller.MTU, largestSize):
		d.add(d.ofLink(MTUMismatch, cure("shows the hop that lowers it", "tracepath -n %s", d.target.Addr.String()),
			"Both interfaces have an MTU of %d, but a route or a router on the way allows only %d.", smaller.MTU, smaller.PathMTU))
	}
}

// checkContact is for a far end that could not be examined.
func (d diagnosis) checkContact() {
	addr := d.target.Addr.String()
	listen := cure("on "+addr, "krpingd doctor --listen")
	switch silent := d.search.count(pingResult.isSilent); {
	case d.has(PortDown, NoAddress, NoDriver) || d.failure != nil || d.serverPort != 0:
	case d.noRoute != nil:
		d.here.Host.find(d.Report, Unreachable, cure("shows the interfaces and the routes", "ip -br addr; ip route get %s", addr), "%s cannot send to %s: %v.", d.here.Host.Name, addr, d.noRoute)
	case d.isVia && d.there != nil:
		d.checkDirections()
	case d.there != nil:
	case d.udpAnswers && d.here.Transport == verbs.IWARP:
		d.add(d.ofLink(Blocked, d.firewallCure(), "UDP gets to the listener at %s and back, but TCP, on which iWARP runs, does not.", addr))
	case d.udpAnswers:
		d.add(d.ofLink(Unexplained, cure("on "+addr, "sudo %s -I INPUT -p tcp --dport %s -j ACCEPT", d.iptables(), strconv.Itoa(int(d.port))),
			"The listener at %s answers on UDP, but not on TCP port %d, which the check needs. RDMA was not examined.", addr, d.port))
	case d.isMute && d.target.Port == 0:
		d.add(Finding{Cause: NoListener, Hosts: []string{addr}, Cure: cure("on "+addr+". Resume or end that program, or give both doctors another --port", "ss -ltnp sport = :%s", strconv.Itoa(int(d.port))),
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
		d.add(Finding{Cause: NoListener, Hosts: []string{addr}, Cure: cure("on "+addr, "sudo %s -I INPUT -p tcp --dport %s -j ACCEPT; krpingd doctor --listen", d.iptables(), strconv.Itoa(int(d.port))),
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
	fix := cure("on "+addr+". Is the host up, with that address and a link", "ip -br link; ip -br addr")
	switch {
	case r.LacksCarrier:
		d.here.Host.find(d.Report, Unreachable, cure("check the cable and the switch port", "ip link show dev %s", r.Interface), "%s%s of %s has no link.", text, r.Interface, d.here.Host.Name)
		return
	case r.PeerMAC != "":
		text += "It has answered from the MAC address " + r.PeerMAC + ", so suspect a firewall, or a fault in one direction."
		fix = cure("with another address of that host, on which its listener can be asked what arrives", "krpingd doctor --via OTHER %s", addr)
	case r.IsNeighbour:
		text += "It is on the link of " + r.Interface + ", and does not even answer the request for its MAC address."
	case d.rejection != nil:
		text += fmt.Sprintf("It is behind a router, and the attempts end in %q: a router is down or has no route, or a firewall rejects them.", d.rejection)
		fix = cure("shows how far packets get", "tracepath -n %s", addr)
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
	fix := cure("on both hosts. Look at the switches too", "sudo nft list ruleset; ip route; sysctl net.ipv4.conf.all.rp_filter")
	switch {
	case d.ip.passing[out] != 0:
		d.add(d.ofLink(OneWay, fix, "Packets pass %s, and none come back.", d.way(out)))
	case d.hearsBack && d.routes[back].Detour == "":
		d.add(d.ofLink(OneWay, fix, "Packets pass %s, and none of %d arrived %s.", d.way(back), d.ip.sent[out], d.way(out)))
	case d.routes[back].LacksCarrier:
		d.there.Host.find(d.Report, Unreachable, cure("on "+d.far()+". Check the cable and the switch port", "ip link show dev %s", d.routes[back].Interface),
			"%s is up, but its %s has no link.", d.far(), d.routes[back].Interface)
	default:
		d.add(d.ofLink(Unreachable, fix, "%s is up, but none of %d packets arrived %s, and nothing came back.", d.far(), d.ip.sent[out], d.way(out)))
	}
}

// checkTheRest reports what went wrong and has no finding.
func (d diagnosis) checkTheRest() {
	fix := cure("on both hosts, shows what the kernel saw", "sudo dmesg | tail")
	if d.Verdict == Failed {
		if d.failure != nil && !errors.Is(d.failure, errDamaged) {
			d.note("not all was tried: %v", d.failure)
		}
		return
	}
	if errors.Is(d.failure, errPortTaken) || errors.Is(d.failure, unix.EADDRINUSE) {
		fix = cure("on both hosts, shows who has the port. End that program for the check", "sudo ss -ulnp sport = :4791")
	}
	if d.failure != nil {
		d.add(d.ofLink(Unexplained, fix, "The check could not be finished: %v.", d.failure))
		return
	}
	failed := func(p pingResult) bool { return !p.passed() }
	for _, round := range []pingRound{d.lastFlows(), d.sizes[min(len(d.sizes), 1):]} { // the first may have met a busy moment
		i := slices.IndexFunc(round, failed)
		switch {
		case i < 0:
		case d.isPlain && round.count(pingResult.isRefused) == len(round):
			d.add(Finding{Cause: NoListener, Hosts: []string{d.far()}, Cure: cure("on "+d.far()+", or give the server persist, or rping -P", "krpingd doctor --listen"),
				Text: fmt.Sprintf("The server on port %d of %s took one client and left. The check needs one that stays.", d.serverPort, d.far())})
			return
		case d.isPlain && round[i].size > pingSize && round.count(pingResult.isSilent) == 0:
			d.note("large packets were not tried, since the server takes no ping of %d bytes (rping needs -S %[1]d): %v", burstSize, round[i].err)
		default:
			d.add(d.ofLink(Unexplained, fix, "%d of %d connections failed. The first, with pings of %d bytes: %v.", round.count(failed), len(round), round[i].size, round[i].err))
			return
		}
	}
}

func (o *observations) lastFlows() pingRound {
	if len(o.flows) == 0 {
		return nil
	}
	return o.flows[len(o.flows)-1]
}

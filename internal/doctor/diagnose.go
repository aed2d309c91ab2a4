package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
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
	return Cure("on "+end.Host.Name+forgetNeighbours, strings.Join(commands, "; "), names...)
}

func (d diagnosis) checkHosts() {
	for _, end := range d.ends() {
		host := end.Host
		if d.has(WrongInterface) { // which has the same cure
			host.Subnets = nil
		}
		host.check(d.Report, end.IsNamed)
		if end.Problem != "" && !d.has(NoDriver, SoftwareOnly, PortDown, NoAddress, GIDMismatch) {
			host.find(d.Report, NoAddress, Cure("on "+host.Name+". Test one of the addresses that it lists", "krpingd devices"), "On %s: %s.", host.Name, end.Problem)
		}
	}
}

func (d diagnosis) compareEnds() {
	if d.there == nil {
		return
	}
	here, there := d.here, *d.there
	if here.Problem+there.Problem == "" && here.Transport != there.Transport {
		d.add(d.ofLink(GIDMismatch, Cure("on both hosts. Then give each --device with one of the same transport", "krpingd devices"),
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
		d.add(d.ofLink(MTUMismatch, Cure("on "+host+", if the switches carry that. Otherwise lower the other end", "sudo ip link set dev %s mtu %s", smaller.Interface, strconv.Itoa(max(near.MTU, far.MTU))),
			"%s of %s has an MTU of %d, and %s of %s has %d. A connection must use the smaller, and one that is set up by hand may not.",
			near.Interface, here.Host.Name, near.MTU, far.Interface, there.Host.Name, far.MTU))
	case near.RDMAMTU != far.RDMAMTU && near.RDMAMTU > 0 && far.RDMAMTU > 0 && near.PathMTU == far.PathMTU:
		d.add(d.ofLink(MTUMismatch, Cure("on both hosts", "krpingd devices"), "%s of %s has a path MTU of %d, and %s of %s has %d. A connection must use the smaller.",
			here.Device, here.Host.Name, near.RDMAMTU, there.Device, there.Host.Name, far.RDMAMTU))
	case smaller.PathMTU < min(smaller.MTU, largestSize):
		d.add(d.ofLink(MTUMismatch, Cure("shows the hop that lowers it", "tracepath -n %s", d.target.Addr.String()),
			"Both interfaces have an MTU of %d, but a route or a router on the way allows only %d.", smaller.MTU, smaller.PathMTU))
	}
}

// checkTheRest reports what went wrong and has no finding.
func (d diagnosis) checkTheRest() {
	fix := Cure("on both hosts, shows what the kernel saw", "sudo dmesg | tail")
	if d.Verdict == Failed {
		if d.failure != nil && !errors.Is(d.failure, errDamaged) {
			d.note("not all was tried: %v", d.failure)
		}
		return
	}
	if errors.Is(d.failure, errPortTaken) || errors.Is(d.failure, unix.EADDRINUSE) {
		fix = Cure("on both hosts, shows who has the port. End that program for the check", "sudo ss -ulnp sport = :4791")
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
			d.add(Finding{Cause: NoListener, Hosts: []string{d.far()}, Cure: Cure("on "+d.far()+", or give the server persist, or rping -P", "krpingd doctor --listen"),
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

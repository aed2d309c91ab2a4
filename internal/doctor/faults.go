package doctor

// The faults of a link that carries something. Each is judged on its own evidence, so two give two findings.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/verbs"
)

// surveys has those that have mapped their flows both ways, RDMA's first.
func (d diagnosis) surveys() (all []namedSurvey) {
	for _, s := range []namedSurvey{{d.rdma, "RDMA"}, {d.ip, "plain IP"}} {
		if s.survey != nil && s.isMapped && !d.isVia {
			all = append(all, s)
		}
	}
	return all
}

type namedSurvey struct {
	*survey
	name string
}

func (d diagnosis) checkCorruption() {
	var signs []string
	for _, s := range d.surveys() {
		for _, dir := range directions {
			if s.damaged[dir] > 0 && (s.damagedTrains > 1 || s.damaged[dir] > 2) { // a checksum counter is everybody's
				signs = append(signs, fmt.Sprintf("%d of %d %s packets %s", s.damaged[dir], s.sent[dir], s.name, d.way(dir)))
			}
		}
	}
	if len(d.repairs) > 1 && d.repairs[1].counts[out].Damaged > 0 {
		signs = append(signs, fmt.Sprintf("%d of %d RDMA packets", d.repairs[1].counts[out].Damaged, d.repairs[1].counts[out].Sent))
	}
	all := slices.Concat(append(slices.Clone(d.flows), d.search, d.sizes)...)
	if spoiled := max(uint64(all.count(func(p pingResult) bool { return IsCorruption(p.err) })), d.spoiled); spoiled > 0 {
		signs = append(signs, fmt.Sprintf("the data of %d connections", spoiled))
	}
	if errors.Is(d.failure, errDamaged) {
		signs = append(signs, "a message between the two doctors, over TCP")
	}
	if signs != nil {
		d.add(d.ofLink(Corruption, d.countersCure("Damage that passes the CRC of the link is done inside a NIC or a switch: swap them in turn"), "Data arrived changed: %s.", strings.Join(signs, "; ")))
	}
}

func (d diagnosis) countersCure(advice string) string {
	return Cure("at both ends, and on the switch ports. "+advice, "ip -s -s link show dev %[1]s; ethtool -S %[1]s | grep -iE 'err|drop|disc|crc'", cmp.Or(d.routes[out].Interface, "INTERFACE"))
}

func (d diagnosis) firewallCure() string {
	switch d.here.Transport {
	case verbs.RoCE:
		return Cure("on both hosts. A NIC goes round the firewall of its host, so there look at the switches",
			"for chain in INPUT OUTPUT; do sudo %s -I $chain -p udp --dport 4791 -j ACCEPT; done", d.iptables())
	case verbs.IWARP:
		port := cmp.Or(d.serverPort, d.target.Port, 9999)
		return Cure("on both hosts, and likewise for the port of each test",
			"for chain in INPUT OUTPUT; do sudo %s -I $chain -p tcp -m multiport --ports %s -j ACCEPT; done", d.iptables(), strconv.Itoa(int(port)))
	case verbs.InfiniBand:
	}
	return Cure("on both hosts. They need a partition in common", "grep -v 0x0000 /sys/class/infiniband/*/ports/*/pkeys/*")
}

func (d diagnosis) iptables() string {
	if d.target.Addr.Is6() {
		return "ip6tables"
	}
	return "iptables"
}

func (d diagnosis) checkBlocked() {
	if d.isCut() {
		return
	}
	if s := d.rdma; s != nil && s.isMapped && (s.passing[out] == 0 || s.passing[back] == 0) {
		dead := [2]bool{s.passing[out] == 0, s.passing[back] == 0}
		d.add(d.ofLink(Blocked, d.firewallCure(), "IP gets through both ways, but none of %d RDMA packets arrived %s.", s.sent[out], d.ways(dead)))
	}
	isStopped := func(p pingResult) bool { return !p.isConnected && (p.isSilent() || p.isRefused()) }
	if all := slices.Concat(d.flows...); d.there != nil && len(d.flows) > 1 && all.count(isStopped) == len(all) {
		d.add(d.ofLink(Blocked, d.firewallCure(), "IP gets through both ways, but none of %d %s connection requests got to the server on port %d of %v.",
			len(all), d.here.Transport, d.serverPort, d.target.Addr))
	}
}

// confirmedLoss returns the second round, if it has lost packets as the first did.
func confirmedLoss(rounds [][2]count) (second [2]count, isConfirmed bool) {
	if len(rounds) < 2 {
		return second, false
	}
	lost := func(round [2]count) int { return round[out].lost() + round[back].lost() }
	return rounds[1], lost(rounds[0]) > 0 && lost(rounds[1]) > 1
}

func (c count) rate() float64 { return float64(c.lost()) / float64(max(c.Sent, 1)) }

func (d diagnosis) describeLoss(round [2]count, hasDirection bool) string {
	var parts []string
	for _, dir := range directions {
		c := round[dir]
		part := fmt.Sprintf("%.2g%% (%d of %d)", 100*c.rate(), c.lost(), c.Sent)
		if c.lost() == 0 {
			part = fmt.Sprintf("none of %d", c.Sent)
		}
		if !hasDirection {
			return part
		}
		parts = append(parts, part+" "+d.way(dir))
	}
	return strings.Replace(strings.Join(parts, ", and "), "1e+02%", "100%", 2)
}

func (d diagnosis) checkLoss() {
	var rounds [][2]count
	what, hasDirection := "the connections' packets", true
	for _, r := range d.repairs {
		rounds, hasDirection = append(rounds, r.counts), r.hasDirection
	}
	round, isConfirmed := confirmedLoss(rounds)
	isConfirmed = isConfirmed && !d.has(Corruption) // TCP repeats what fails its checksum
	if i := slices.IndexFunc(d.surveys(), func(s namedSurvey) bool { return s.loss != nil }); i >= 0 && !isConfirmed {
		what, hasDirection = d.surveys()[i].name+" packets", true
		round, isConfirmed = confirmedLoss(d.surveys()[i].loss)
	}
	if !isConfirmed {
		return
	}
	f := d.ofLink(Loss, d.countersCure("Where errors rise, change the cable or the optics"), "The path loses %s: %s.", what, d.describeLoss(round, hasDirection))
	f.LossRate = max(round[out].rate(), round[back].rate())
	if _, losesIP := confirmedLoss(d.ipLoss()); d.rdma != nil && losesIP {
		f.Text += " It loses plain IP too."
	} else if d.rdma != nil && d.ipLoss() != nil {
		f.Text += " It does not lose plain IP, so suspect a rule or a queue that is for RDMA."
	}
	d.add(f)
}

func (d diagnosis) ipLoss() [][2]count {
	if d.ip == nil {
		return nil
	}
	return d.ip.loss
}

func (d diagnosis) checkPaths() {
	fix := Cure("on both hosts. Then look for the bad member of a bond, or of an ECMP group in the switches", "cat /proc/net/bonding/*; ip route show match %s", d.target.Addr.WithZone("").String())
	for _, s := range d.surveys() {
		var signs []string
		for _, dir := range directions {
			if passing := s.passing[dir]; passing != 0 && passing != allFlows {
				signs = append(signs, fmt.Sprintf("%d of %d %s carry nothing", flowCount-passing.count(), flowCount, d.way(dir)))
			}
		}
		for _, dir := range directions {
			if narrow := s.narrow[dir]; narrow != 0 {
				signs = append(signs, fmt.Sprintf("%d of %d %s pass small packets and none of %d bytes, as with one link of a smaller MTU", narrow.count(), flowCount, d.way(dir), s.largest()))
			}
		}
		if signs != nil {
			d.add(d.ofLink(BadPath, fix, "Some %s flows, which differ only in a port, fail while the others work: %s.", s.name, strings.Join(signs, ", and ")))
			return
		}
	}
	// Loss, too, makes a connection late now and then.
	isMixed := func(r pingRound) bool { return r.count(pingResult.isSilent) > 0 && r.count(pingResult.passed) > 0 }
	if len(d.flows) > 1 && isMixed(d.flows[0]) && isMixed(d.flows[1]) && d.failure == nil && !d.has(Loss, Corruption) {
		all := slices.Concat(d.flows...)
		d.add(d.ofLink(BadPath, fix, "%d of %d connections, which differ only in a port, carried nothing while the others worked.", all.count(pingResult.isSilent), len(all)))
	}
}

func (d diagnosis) checkSizes() {
	var signs []string
	largest := 0
	if s := d.rdma; s != nil && s.hole != nil {
		signs = append(signs, fmt.Sprintf("RDMA packets with %d bytes of data arrive, and those with %d do not, %s.", s.hole.passes, s.hole.fails, d.ways(s.hole.swallows)))
	}
	if s := d.ip; s != nil && s.hole != nil {
		largest = s.hole.passes
		signs = append(signs, fmt.Sprintf("IP packets of %d bytes arrive, and larger ones do not, %s, though both ends allow %d.", largest, d.ways(s.hole.swallows), s.allowed))
	}
	if passes, fails := d.pingHole(); signs == nil && fails != 0 && !d.has(Corruption) {
		signs = append(signs, fmt.Sprintf("Pings of %d bytes pass, and those of %d get no answer.", passes, fails))
	}
	if signs == nil {
		return
	}
	const ethernet = 1500
	safe := min(cmp.Or(largest, ethernet), ethernet)
	f := d.ofLink(MTUBlackHole, Cure(fmt.Sprintf("on both hosts. Better, raise the MTU of each switch port on the way to %d", d.routes[out].MTU),
		"sudo ip link set dev %s mtu %s", d.routes[out].Interface, strconv.Itoa(safe)), "%s", strings.Join(signs, " "))
	f.LargestPacket = largest
	d.add(f)
}

// pingHole returns two sizes, if every ping up to the one was answered, and none from the other on.
func (d diagnosis) pingHole() (passes, fails int) {
	passes = max(d.largestPing(), pingSize)
	for _, p := range d.sizes {
		switch {
		case p.size <= passes && p.pings == 0, p.size > passes && (!p.isConnected || !p.isSilent()):
			return 0, 0
		case p.size > passes:
			fails = min(cmp.Or(fails, p.size), p.size)
		}
	}
	if len(d.sizes) < 2 {
		return 0, 0
	}
	return passes, fails
}

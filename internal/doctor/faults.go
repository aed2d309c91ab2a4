package doctor

// The findings for a link that carries something. Each fault is judged on its own evidence, so two faults give two findings.

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

// SwapParts is the advice for corruption that no link has caught.
const SwapParts = "Corruption that passes the CRC of the link happens inside a NIC or a switch: swap them in turn"

func (d *diagnosis) checkCorruption() {
	if signs := d.corruption(); signs != nil {
		d.blameLink(finding.Corruption, countersCure(d.here.Endpoint, SwapParts), "Data arrived changed: %s.", strings.Join(signs, "; "))
	}
}

func countersCure(at host.Endpoint, advice string) finding.Cure {
	if at.Transport == verbs.InfiniBand {
		return finding.NewCure(finding.BothHosts, "Check the switch ports too, with ibqueryerrors. "+advice,
			"grep . /sys/class/infiniband/%s/ports/%s/counters/*", at.Device, strconv.Itoa(at.Port))
	}
	return finding.NewCure(finding.BothHosts, "Check the switch ports too. "+advice,
		"ip -s -s link show dev %[1]s; ethtool -S %[1]s | grep -iE 'err|drop|disc|crc'", cmp.Or(at.Interface, "INTERFACE"))
}

// LossCure is the cure for a link that loses packets.
func LossCure(at host.Endpoint) finding.Cure {
	return countersCure(at, "Where errors rise, change the cable or the optics")
}

// BadPathCure is the cure for a link on which only some flows fail.
func BadPathCure(peer netip.Addr) finding.Cure {
	return finding.NewCure(finding.BothHosts, "Then look for the bad member of a bond, or of an ECMP group in the switches",
		"cat /proc/net/bonding/*; ip route show match %s", peer.WithZone("").String())
}

// listRules shows a host's firewall. No command could open every kind of firewall, or should do so unasked.
const listRules = "sudo nft list ruleset; sudo iptables-save"

func (d *diagnosis) firewallCure() finding.Cure {
	link, traffic := cmp.Or(d.routes[out].Interface, "INTERFACE"), "UDP port 4791"
	if d.here.Transport == verbs.IWARP {
		traffic = fmt.Sprintf("TCP port %d, and the port of each test", cmp.Or(d.serverPort, d.target.Port, krpingPort))
	}
	switch class := d.class(); {
	case class.Kind == host.SL:
		return finding.NewCure(finding.BothHosts, "Check that each switch port maps the service level to a virtual lane that is in use",
			"sudo smpquery -D sl2vl 0")
	case d.here.Transport == verbs.InfiniBand:
		return finding.NewCure(finding.BothHosts, "The ports must be in one subnet, and have a partition in common",
			"grep . /sys/class/infiniband/*/ports/*/sm_lid; grep -v 0x0000 /sys/class/infiniband/*/ports/*/pkeys/*")
	case class.Kind == host.TOS:
		return finding.NewCure(finding.BothHosts, "Compare it with the queues, PFC and ACLs that the switches have for that class",
			"dcb app show dev %[1]s; dcb pfc show dev %[1]s", link)
	case d.here.Kind == host.NIC:
		return finding.NewCure(finding.BothHosts, "A NIC bypasses the firewall of its host. The switches on this route must allow "+traffic,
			"ip route show dev %s", link)
	}
	return finding.NewCure(finding.BothHosts, "The firewalls and the switches must allow "+traffic, listRules)
}

func (d *diagnosis) checkBlocked() {
	if d.isCut() || d.found.Has(finding.Unreachable) {
		return
	}
	if t := d.rdma; t != nil && t.isMapped && (t.passing[out] == 0 || t.passing[back] == 0) {
		dead := [2]bool{t.passing[out] == 0, t.passing[back] == 0}
		lost := fmt.Sprintf("none of %d RDMA packets arrived %s", t.sent[out], d.describeBoth(dead))
		switch {
		case d.lastFlows().count(pingResult.Passed) > 0:
			d.blameLink(finding.NotTested, d.firewallCure(), "Connections work, but the loss could not be counted with datagrams: %s.", lost)
		case !d.here.ByLID:
			d.blameLink(finding.Blocked, d.firewallCure(), "IP works in both directions, but %s.", lost)
		case d.class().Kind == host.SL:
			d.blameLink(finding.Blocked, d.firewallCure(), "%s and its peer are both active, but %s.", d.here.PortName(), lost)
		default:
			d.blameLink(finding.Unreachable, d.firewallCure(), "%s and its peer are both active, but %s.", d.here.PortName(), lost)
		}
		return
	}
	if d.connectionsAreBlocked() {
		d.blameLink(finding.Blocked, d.firewallCure(),
			"IP works in both directions, but none of %d %s connection requests got to the server on port %d of %v.",
			len(slices.Concat(d.flows...)), d.here.Transport, d.serverPort, d.target.Addr)
	}
}

func (d *diagnosis) describeLoss(loss *lossEvidence) string {
	var parts []string
	for _, dir := range directions {
		c := loss.round[dir]
		part := fmt.Sprintf("%g%% (%d of %d)", finding.TwoDigits(100*c.lossRate()), c.lost(), c.Sent)
		if c.lost() == 0 {
			part = fmt.Sprintf("0%% (0 of %d)", c.Sent)
		}
		if !loss.hasDirection {
			return part
		}
		parts = append(parts, part+" "+d.describe(dir))
	}
	return strings.Join(parts, ", and ")
}

func (d *diagnosis) checkLoss() {
	loss := d.loss()
	if loss == nil {
		return
	}
	f := d.ofLink(finding.Loss, LossCure(d.here.Endpoint),
		"The path loses %s: %s.", loss.of, d.describeLoss(loss))
	f.LossRate = max(loss.round[out].lossRate(), loss.round[back].lossRate())
	if d.rdma != nil && isConfirmedLoss(d.ipRounds()) {
		f.Text += " It loses plain IP too."
	} else if d.rdma != nil && d.ipRounds() != nil {
		f.Text += " It does not lose plain IP, so suspect a rule or a queue that is for RDMA."
	}
	d.found.Add(f)
}

func (d *diagnosis) ipRounds() [][2]count {
	if d.ip == nil {
		return nil
	}
	return d.ip.rounds
}

func (d *diagnosis) checkPaths() {
	cure := BadPathCure(d.target.Addr)
	if text := d.badFlows(); text != "" {
		d.blameLink(finding.BadPath, cure, "%s", text)
		return
	}
	isMixed := func(r pingRound) bool { return r.count(pingResult.isSilent) > 0 && r.count(pingResult.Passed) > 0 }
	mayBeLate := d.found.Has(finding.Loss, finding.Corruption) // These faults also make a connection late now and then.
	if len(d.flows) > 1 && isMixed(d.flows[0]) && isMixed(d.flows[1]) && d.failure == nil && !mayBeLate {
		all := slices.Concat(d.flows...)
		d.blameLink(finding.BadPath, cure, "%d of %d connections, which differ only in a port, carried nothing while the others worked.",
			all.count(pingResult.isSilent), len(all))
	}
}

func (d *diagnosis) checkSizes() {
	var signs []string
	largest := 0
	if t := d.rdma; t != nil && t.hole != nil {
		signs = append(signs, fmt.Sprintf("RDMA packets with %d bytes of data arrive, and those with %d do not, %s.",
			t.hole.passes, t.hole.fails, d.describeBoth(t.hole.drops)))
	}
	if t := d.ip; t != nil && t.hole != nil {
		largest = t.hole.passes
		signs = append(signs, fmt.Sprintf("IP packets of %d bytes arrive, and larger ones do not, %s, though both ends allow %d.",
			largest, d.describeBoth(t.hole.drops), t.allowed))
	}
	if passes, fails := d.pingHole(); signs == nil && fails != 0 && !d.found.Has(finding.Corruption) {
		signs = append(signs, fmt.Sprintf("Pings of %d bytes pass, and those of %d get no answer.", passes, fails))
	}
	if signs == nil {
		return
	}
	const mostHeaders = 48 // These are the headers of IPv6 and ICMP.
	mtu, ping := cmp.Or(d.routes[out].MTU, d.routes[out].RDMAMTU), "ping -c 1 -W 1"
	if tos := d.class().Get(host.TOS); tos != nil {
		ping += fmt.Sprint(" -Q ", *tos)
	}
	cure := finding.NewCure(d.here.Host.Name, fmt.Sprintf("Raise the MTU of each switch port on the path to %d, until this ping passes", mtu),
		ping+" -M do -s %s %s", strconv.Itoa(mtu-mostHeaders), d.target.Addr.String())
	if d.here.Transport == verbs.InfiniBand {
		cure = finding.NewCure(finding.BothHosts, "Compare it with the MTU of each switch port on the path", "ibv_devinfo | grep mtu")
	}
	f := d.ofLink(finding.MTUBlackHole, cure, "%s", strings.Join(signs, " "))
	f.LargestPacket = largest
	d.found.Add(f)
}

// pingHole returns two sizes if every ping up to the first size was answered, and no ping from the second size up was.
func (d *diagnosis) pingHole() (passes, fails int) {
	passes = max(d.largestPing(), smallPing)
	for _, p := range d.sizes {
		switch {
		case p.size <= passes && p.Iterations == 0, p.size > passes && (!p.IsConnected || !p.isSilent()):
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

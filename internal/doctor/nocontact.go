package doctor

// The findings for a far end that could not be examined.

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

func explainsSilence(f finding.Finding) bool {
	causes := []finding.Cause{finding.PortDown, finding.NoAddress, finding.NoDriver, finding.SoftwareOnly, finding.Unreachable}
	return f.IsError() && slices.Contains(causes, f.Cause)
}

func (d *diagnosis) checkContact() {
	name, addr := d.here.Host.Name, d.target.Addr.String()
	switch {
	case slices.ContainsFunc(d.found, explainsSilence):
	case !d.isInCluster && (d.failure != nil || d.serverPort != 0):
	case d.here.NoRoute != "":
		d.blameHost(name, finding.Unreachable,
			finding.NewCure(name, "It shows the interfaces and the routes", "ip -br addr; ip route get %s", addr),
			"%s cannot send to %s: %s.", name, addr, d.here.NoRoute)
	case d.here.ByLID && d.there == nil && d.failure == nil:
		d.blameHost(addr, finding.NoListener, finding.NewCure(addr, "", "krpingd doctor --listen"),
			"No listener answers on TCP port %d of %s. "+
				"InfiniBand ports that have no IP address can be checked only through a listener.", d.port, addr)
	case d.isVia && d.there != nil:
		d.checkDirections()
	case d.isInCluster:
		d.checkCut()
	case d.there == nil:
		d.checkMissingListener()
	}
}

func (d *diagnosis) checkMissingListener() {
	addr, port := d.target.Addr.String(), strconv.Itoa(int(d.port))
	listen := finding.NewCure(addr, "", "krpingd doctor --listen")
	openPort := finding.NewCure(addr, "Allow TCP port "+port+" there, and run krpingd doctor --listen", listRules)
	switch silent, refused := d.search.count(pingResult.isSilent), d.search.count(pingResult.isRefused); {
	case d.search.count(pingResult.isPortTaken) > 0:
		name := d.here.Host.Name
		cure := finding.NewCure(name, "If that is a krpingd daemon, resume it or restart it", "sudo ss -lunp sport = :4791")
		d.blameHost(name, finding.NotTested, cure,
			"Another program on %s has UDP port 4791, which roce0 needs, and no listener answers at %s. RDMA was not examined.", name, addr)
	case d.udpAnswers && d.here.Transport == verbs.IWARP:
		d.blameLink(finding.Blocked, d.firewallCure(), "UDP gets to the listener at %s and back, but TCP, on which iWARP runs, does not.", addr)
	case d.udpAnswers:
		d.blameLink(finding.NotTested, openPort,
			"The listener at %s answers on UDP, but not on TCP port %s, which the check needs. RDMA was not examined.", addr, port)
	case d.isMute && d.target.Port == 0:
		cure := finding.NewCure(addr, "Resume, upgrade or end that program, or give both doctors another --port", "ss -ltnp sport = :%s", port)
		d.blameHost(addr, finding.NoListener, cure, "Something at %s takes connections on port %s, and does not answer as a doctor: "+
			"a listener that is suspended or of another version, or another program.", addr, port)
	case d.isRejectedByPeer() && !d.tcpAnswers && refused == 0:
		d.blameLink(finding.Blocked, d.firewallCure(), "IP gets to %s and back, but its firewall rejects RDMA, and the doctor's port %s too: %v.",
			addr, port, d.rejection)
	case silent > 0 && d.tcpAnswers && (d.here.Transport == verbs.IWARP || silent == len(d.search)):
		d.blameLink(finding.Blocked, d.firewallCure(),
			"TCP gets to %s and back, but %d %s connection requests for port %d got no answer. A listener there would tell more.",
			addr, silent, d.here.Transport, d.search[slices.IndexFunc(d.search, pingResult.isSilent)].port)
	case refused+silent < len(d.search):
		odd := d.search[slices.IndexFunc(d.search, func(p pingResult) bool { return !p.isRefused() && !p.isSilent() })]
		d.blameLink(finding.Unexplained, listen, "No listener answers at %s, and a connection to port %d failed: %v.", addr, odd.port,
			odd.Failure)
	case !d.tcpAnswers && silent < len(d.search):
		d.blameHost(addr, finding.NoListener, openPort,
			"%s refuses RDMA connections to %s, and its TCP port %s, where a doctor would listen, gives no answer at all.", addr,
			d.searchedPorts(), port)
	case d.tcpAnswers:
		d.blameHost(addr, finding.NoListener, listen,
			"%s answers, but has no doctor on port %s, and no server for %s on %s. So RDMA was not examined.",
			addr, port, d.here.Device, d.searchedPorts())
	default:
		d.checkSilence()
	}
}

func (d *diagnosis) searchedPorts() string {
	var ports []string
	for _, p := range d.search {
		ports = append(ports, fmt.Sprint("port ", p.port))
	}
	return cmp.Or(strings.Join(slices.Compact(ports), " or "), "any port")
}

func cableCure(name string, r host.Route) finding.Cure {
	return finding.NewCure(name, "Check the cable and the switch port", "ip link show dev %s", r.Interface)
}

func (d *diagnosis) checkSilence() {
	r, name, addr := d.routes[out], d.here.Host.Name, d.target.Addr.String()
	text := "Nothing comes back from " + addr + ": no TCP, no UDP and no RDMA. "
	cure := finding.NewCure(addr, "Check that the host is up, with that address and a link", "ip -br link; ip -br addr")
	switch {
	case r.LacksCarrier:
		d.blameHost(name, finding.Unreachable, cableCure(name, r), "%s%s of %s has no link.", text, r.Interface, name)
		return
	case r.IsPinned:
		d.blameLink(finding.Unreachable, d.sides()[out].neighbourCure(),
			"%sThe neighbour table of %s has a permanent entry for it, with the MAC address %s, which may be wrong.", text, name, r.PeerMAC)
		return
	case r.PeerMAC != "":
		text += "It has answered from the MAC address " + r.PeerMAC + ", so suspect a firewall, or a fault in one direction."
		cure = finding.NewCure(name, "Give another address of that host, at which its listener can be asked what arrives",
			"krpingd doctor --via OTHER %s", addr)
	case r.IsNeighbour:
		text += "It is on the link of " + r.Interface + ", and does not even answer the request for its MAC address."
	case d.rejection != nil:
		text += fmt.Sprintf("It is behind a router, and the attempts end in %q: a router is down or has no route, or a firewall rejects them.",
			d.rejection)
		cure = finding.NewCure(name, "It shows how far packets get", "tracepath -n %s", addr)
	default:
		text += "It is behind a router."
	}
	d.blameHost(addr, finding.Unreachable, cure, "%s", text)
}

// checkDirections is for a listener that could be reached only at another address.
func (d *diagnosis) checkDirections() {
	switch {
	case d.ip == nil || !d.ip.isMapped:
	case d.ip.passing[out] != 0:
		d.blameLink(finding.OneWay, filterCure(), "Packets pass %s, and none come back.", d.describe(out))
	case d.hearsBack && d.routes[back].Detour == "":
		d.findOneWay(back)
	case d.routes[back].LacksCarrier:
		d.findUnplugged(d.there, d.routes[back])
	default:
		d.blameLink(finding.Unreachable, filterCure(), "%s is up, but none of %d packets arrived %s, and nothing came back.",
			d.far(), d.ip.sent[out], d.describe(out))
	}
}

func filterCure() finding.Cure {
	return finding.NewCure(finding.BothHosts, "Look at the switches too",
		"sudo nft list ruleset; ip route; sysctl net.ipv4.conf.all.rp_filter")
}

func (d *diagnosis) findOneWay(passing direction) {
	d.blameLink(finding.OneWay, filterCure(), "Packets pass %s, and none of %d arrived %s.",
		d.describe(passing), d.ip.sent[passing.reverse()], d.describe(passing.reverse()))
}

func (d *diagnosis) findUnplugged(end *agent.End, r host.Route) {
	name := end.Host.Name
	d.blameHost(name, finding.Unreachable, cableCure(name, r), "%s is up, but its %s has no link.", name, r.Interface)
}

// checkCut is for two ends that can report what arrives, whatever the link does.
func (d *diagnosis) checkCut() {
	for dir, end := range d.ends() {
		if d.routes[dir].IsUnplugged() {
			d.findUnplugged(end, d.routes[dir])
		}
	}
	if !d.isCut() || d.found.Has(finding.WrongInterface) {
		return
	}
	for _, dir := range directions {
		if d.ip.passing[dir] != 0 {
			d.findOneWay(dir)
			return
		}
	}
	d.blameLink(finding.Unreachable, filterCure(), "Both hosts are up, but nothing passes %s, or back: neither plain UDP nor RDMA.",
		d.describe(out))
}

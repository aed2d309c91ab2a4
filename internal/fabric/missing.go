package fabric

// The findings for a port that a host should have, and lacks.

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

func (r *model) findAliases() {
	for _, name := range r.Hosts {
		if h := r.hosts[name]; h.aliasOf != nil {
			cure := finding.NewCure(finding.Here, "It shows where the two names lead",
				"getent hosts %s %s", h.machineName(), h.aliasOf.machineName())
			r.find(finding.Finding{Cause: finding.Differs, Hosts: []string{name}, Cure: cure, Text: fmt.Sprintf(
				"The name %s leads to the same host as %s. If another host was meant, that host was not tested.", name, h.aliasOf.name)})
		}
	}
}

// isExpected reports whether every host should be in a rail: the user has named it, or half of the hosts are in it.
func (r *model) isExpected(rail *rail, present int) bool {
	if rail.isCable || rail.isLeftOut || rail.endpoints == nil {
		return false
	}
	return r.Networks != nil || 2*len(rail.hosts) >= present && (len(rail.hosts) > 1 || rail.transport() != "")
}

// A lack is a rail in which a host has too few ports.
type lack struct {
	*rail
	has, usual int
}

func (r *model) lacksOf(hosts []*node) map[*node][]lack {
	lacks := make(map[*node][]lack)
	for _, rail := range r.rails {
		if !r.isExpected(rail, len(hosts)) {
			continue
		}
		counts := make(map[*node]int)
		for _, e := range rail.endpoints {
			counts[e.host]++
		}
		usual, having := commonest(hosts, func(h *node) int { return counts[h] })
		if 2*having <= len(hosts) {
			usual = 1
		}
		for _, h := range hosts {
			if counts[h] < usual {
				lacks[h] = append(lacks[h], lack{rail, counts[h], usual})
			}
		}
	}
	return lacks
}

// findUnknownDevice reports whether no host has the device that the user has named. That is more likely a mistake in the command
// than a fault of every host, so the error names no host, and a script drains none.
func (r *model) findUnknownDevice(hosts []*node) bool {
	if len(hosts) == 0 || slices.ContainsFunc(hosts, func(h *node) bool { return !h.lacksDeviceForNoReason() }) {
		return false
	}
	cure := finding.NewCure(hosts[0].name, "It lists the names that --device can take", "krpingd devices")
	r.find(finding.New(finding.NoDriver, nil, cure, fmt.Sprintf("No host has a device named %s.", r.Device)))
	return true
}

// findUnknownNetworks does the same for each of the user's networks. It leaves out the hosts whose own errors explain the lack.
func (r *model) findUnknownNetworks(hosts []*node) {
	first := slices.IndexFunc(hosts, func(h *node) bool { return !h.hasReasonForNoPort() })
	for _, rail := range r.rails {
		if first >= 0 && r.Networks != nil && rail.endpoints == nil {
			cure := finding.NewCure(hosts[first].name, "Compare its addresses with --network", "ip -br addr; krpingd devices")
			f := finding.New(finding.NoAddress, nil, cure, fmt.Sprintf("No host has a port with an address in %s.", rail.name))
			if r.Device != "" {
				f.Text = fmt.Sprintf("No host has an address in %s on the device %s.", rail.name, r.Device)
			}
			r.findings = append(r.findings, located{Finding: f, rail: rail})
		}
	}
}

// lacksDeviceForNoReason is false of a host that has a NIC with no driver, which may be the device that the user has named.
func (h *node) lacksDeviceForNoReason() bool { return h.LacksNamedDevice && h.Driverless == nil }

func (h *node) hasReasonForNoPort() bool {
	return h.endpoints == nil && h.hasError(finding.NoDriver, finding.SoftwareOnly, finding.NoAddress, finding.PortDown)
}

// findMissingPorts comes before the hosts' own findings are added, because it can make an error of one of their warnings.
func (r *model) findMissingPorts(hosts []*node) {
	r.findUnknownNetworks(hosts)
	if r.Networks != nil && r.endpoints == nil {
		return
	}
	lacks, alike := r.lacksOf(hosts), make(map[string][]located)
	mostLackPorts := isTrueOfMost(hosts, func(h *node) bool { return h.endpoints == nil })
	for _, h := range hosts {
		if h.hasReasonForNoPort() {
			continue
		}
		if h.endpoints == nil && h.Unused == nil {
			lacks[h] = nil
		}
		var found finding.List
		for _, l := range lacks[h] {
			for _, f := range r.explainLack(h, l, len(hosts)) {
				before := len(found)
				found.Add(f)
				if len(found) > before {
					key := fmt.Sprint(f.Cause, l.name, f.IsShared)
					alike[key] = append(alike[key], located{Finding: f})
				}
			}
		}
		if what := r.otherLackOf(h); lacks[h] == nil && what != "" {
			f := hasNoPort(h, what)
			if r.Networks != nil && h.endpoints == nil && mostLackPorts {
				doubtFlag(&f, "--network")
			}
			alike[""] = append(alike[""], located{Finding: f})
		}
	}
	for _, key := range slices.Sorted(maps.Keys(alike)) {
		r.findAlike(alike[key], len(hosts))
	}
}

func isTrueOfMost(hosts []*node, is func(*node) bool) bool {
	return 2*len(slices.DeleteFunc(slices.Clone(hosts), is)) < len(hosts)
}

// doubtFlag is for a host that lacks what a flag names, as most hosts do. It keeps the host out of the list of bad hosts.
func doubtFlag(f *finding.Finding, flag string) {
	f.IsShared = true
	f.Text += fmt.Sprintf(" Most hosts do not match %s, so that flag may be wrong.", flag)
}

func hasNoPort(h *node, what string) finding.Finding {
	cure := finding.NewCure(h.name, "If that is meant, choose the rails with --network", "ip -br addr; krpingd devices")
	return finding.New(finding.NoAddress, []string{h.name}, cure, h.name+" has no port "+what+".")
}

// explainLack looks for the port that should have been in the rail, because its own state tells what to repair.
func (r *model) explainLack(h *node, l lack, present int) (found []finding.Finding) {
	for i, p := range h.Unused {
		if l.portNames[p.PortName()]+l.portNames[p.PortName()+", IPv6"] > 0 && p.Fault.Cause != "" {
			p.Fault.Text += fmt.Sprintf(" Other hosts use that port in the rail %s.", l.name)
			found, h.Unused[i].Reason = append(found, p.Fault), ""
		}
	}
	isOwn := func(e *endpoint) bool {
		return slices.ContainsFunc(e.Addrs, func(own netip.Prefix) bool { return l.network.Contains(own.Addr()) }) && e.rail != l.rail
	}
	switch {
	case found != nil:
		return found
	case slices.ContainsFunc(h.endpoints, isOwn):
		cure := r.rerun("Give that network a run of its own", "--network", l.name)
		return []finding.Finding{finding.New(finding.NotTested, []string{h.name}, cure,
			fmt.Sprintf("%s was not tested in %s, because an interface is tested at only one of its addresses.", h.name, l.name))}
	case h.hasError(finding.NoDriver):
		return nil
	case h.Driverless != nil && l.transport() != "":
		h.Findings = slices.DeleteFunc(h.Findings, func(f finding.Finding) bool { return f.Cause == finding.NoDriver })
		f := doctor.NoDriver(h.name, h.Driverless...)
		f.Text += " Most hosts have an RDMA device that this host lacks."
		return []finding.Finding{f}
	}
	f := hasNoPort(h, fmt.Sprintf("in the rail %s, where %d of the %d hosts have one", l.name, len(l.hosts), present))
	if r.Networks != nil && 2*len(l.hosts) < present {
		doubtFlag(&f, "--network")
	}
	if len(l.endpoints) > 0 && l.endpoints[0].ByLID {
		f.Cause, f.Cure = finding.NoDriver, finding.NewCure(h.name, "Look for a NIC that has gone from the bus, or has no driver",
			"krpingd devices; lspci | grep -i infiniband")
	}
	if l.has > 0 {
		f.Text = fmt.Sprintf("%s has %s in %s, where most hosts have %d.", h.name, finding.Count(l.has, "port"), l.name, l.usual)
	}
	// A software device also has the networks that just happen to be there.
	if r.Networks == nil && l.transport() == "" && 2*len(l.hosts) <= present {
		f.Cause, f.Severity = finding.Differs, finding.Warning
	}
	return []finding.Finding{f}
}

// otherLackOf says what a host lacks that is in every rail in which it is expected, or returns "".
func (r *model) otherLackOf(h *node) string {
	rails := r.testableRails()
	switch {
	case h.endpoints == nil && r.Networks != nil:
		return fmt.Sprint("with an address in ", r.Networks)
	case h.endpoints == nil:
		return "with an address"
	case len(rails) > 0 && !slices.ContainsFunc(rails, func(rail *rail) bool { return rail.hosts[h] }) && h.endpoints[0].Kind == host.Software:
		return "in a rail with another host"
	}
	for _, earlier := range r.baseline.portsOf[h.name] {
		isThere := func(e *endpoint) bool { return e.Interface == earlier.Interface || e.Addr() == earlier.Addr }
		if r.selects(earlier) && !slices.ContainsFunc(h.endpoints, isThere) {
			return fmt.Sprintf("in %s, where it had %s in the baseline", earlier.Rail, earlier.Interface)
		}
	}
	return ""
}

// selects reports whether the user's flags take in an endpoint of the baseline.
func (r *model) selects(e *report.Endpoint) bool {
	isIn := func(network netip.Prefix) bool { return network.Contains(e.Addr) }
	return (r.Device == "" || r.Device == e.Device) && (r.Networks == nil || slices.ContainsFunc(r.Networks, isIn))
}

package fabric

// The findings for what should have been tested and is not there: hosts, ports and whole rails.

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
)

func (r *model) findLostHosts() {
	for _, name := range r.Hosts {
		h := r.hosts[name]
		if h.lost == nil {
			continue
		}
		cure := finding.NewCure(finding.Here, "Check that the host is up, and that the launcher reaches it without a password", "ping -c 1 %s",
			name)
		if h.lost.NeedsProgram {
			cure = finding.NewCure(name, "Install the version of this host there", "krpingd --version")
		}
		r.find(finding.Finding{Cause: finding.Unreachable, Hosts: []string{name}, Cure: cure,
			Text: fmt.Sprintf("%s could not be tested: %s.", name, h.lost.Reason)}, h.endpoints...)
	}
}

func (r *model) findAliases() {
	for _, name := range r.Hosts {
		if first := r.hosts[name].aliasOf; first != nil {
			r.find(finding.Finding{Cause: finding.Differs, Hosts: []string{name},
				Cure: finding.NewCure(finding.Here, "It shows where the two names lead",
					"getent hosts %s %s", name, first.name),
				Text: fmt.Sprintf("The name %s leads to the same host as %s. If another host was meant, that one was not tested.", name, first.name)})
		}
	}
}

// findMissingRails is for the user's networks that too few hosts are in to say which of them lack a port.
func (r *model) findMissingRails(present int) {
	for _, own := range r.rails[:min(len(r.Networks), len(r.rails))] {
		f := finding.Finding{Cause: finding.Differs, Cure: finding.NewCure("each host",
			"An interface is tested at one address, so give each family a run of its own", "ip -br addr"),
			Text: fmt.Sprintf("%d of the %d hosts have a port that is tested in %s.", len(own.hosts), present, own.name)}
		if !own.isTestable() {
			f.Cause = finding.NoAddress
		}
		if 2*len(own.hosts) < present && slices.ContainsFunc(r.rails, (*rail).isTestable) {
			r.find(f)
		}
	}
}

// findMissingPorts is for hosts that are in no rail, or not in one that half are in.
func (r *model) findMissingPorts(hosts []*node) {
	rails := slices.DeleteFunc(slices.Clone(r.rails), func(rail *rail) bool { return !rail.isTestable() })
	known, byCause := r.causesByHost(), make(map[finding.Cause][]located)
	r.findMissingRails(len(hosts))
	for _, h := range hosts {
		if slices.ContainsFunc(known[h.name], func(c finding.Cause) bool {
			return c == finding.NoDriver || c == finding.SoftwareOnly || c == finding.NoAddress || c == finding.PortDown
		}) {
			continue
		}
		if cause, lack := r.lackOf(h, rails, len(hosts)); cause != "" {
			byCause[cause] = append(byCause[cause],
				located{Finding: finding.Finding{Cause: cause, Hosts: []string{h.name}, Text: h.name + " has no port " + lack + ".",
					Cure: finding.NewCure(h.name, "If that is meant, choose the rails with --network", "ip -br addr; krpingd devices")}})
		}
	}
	for _, cause := range slices.Sorted(maps.Keys(byCause)) {
		r.findAlike(byCause[cause], len(hosts))
	}
}

func (r *model) lackOf(h *node, rails []*rail, present int) (cause finding.Cause, lack string) {
	switch {
	case h.endpoints == nil && r.Networks != nil:
		return finding.NoAddress, fmt.Sprint("with an address in ", r.Networks)
	case h.endpoints == nil:
		return finding.NoAddress, "with an address"
	case len(rails) > 0 && !slices.ContainsFunc(rails, func(rail *rail) bool { return rail.hosts[h] }):
		return finding.NoAddress, "in a rail with another host"
	}
	for _, rail := range r.rails {
		if rail.hosts[h] || 2*len(rail.hosts) < present || r.Networks == nil && !rail.isTestable() {
			continue
		}
		cause, lack = finding.Differs, fmt.Sprintf("in %s, as %d other hosts have", rail.name, len(rail.hosts))
		if r.Networks != nil || rail.transport() != "" { // and so it is no network that just happens to be there
			return finding.NoAddress, lack
		}
	}
	for _, earlier := range r.baseline.portsOf[h.name] {
		isThere := func(e *endpoint) bool { return e.Interface == earlier.Interface || e.Addr() == earlier.Addr }
		if r.selects(earlier) && !slices.ContainsFunc(h.endpoints, isThere) {
			return finding.NoAddress, fmt.Sprintf("in %s, where it had %s in the baseline", earlier.Rail, earlier.Interface)
		}
	}
	return cause, lack
}

// selects reports whether the user's flags take in an endpoint of the baseline.
func (r *model) selects(e *report.Endpoint) bool {
	isIn := func(network netip.Prefix) bool { return network.Contains(e.Addr) }
	return (r.Device == "" || r.Device == e.Device) && (r.Networks == nil || slices.ContainsFunc(r.Networks, isIn))
}

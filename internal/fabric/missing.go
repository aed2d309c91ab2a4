package fabric

// The findings for what should have been tested and is not there: hosts, ports and whole rails.

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
)

func (r *run) findLostHosts() {
	for _, name := range r.Hosts {
		h := r.hosts[name]
		if h.lost == nil {
			continue
		}
		cure := doctor.Cure("Is the host up, and does the launcher reach it without a password", "ping -c 1 %s", name)
		if h.lost.NeedsProgram {
			cure = doctor.Cure("here, and on "+name+". Install this version there", "krpingd --version")
		}
		r.find(doctor.Finding{Cause: doctor.Unreachable, Hosts: []string{name}, Cure: cure, Text: fmt.Sprintf("%s could not be tested: %s.", name, h.lost.Reason)}, h.endpoints...)
	}
}

func (r *run) findAliases() {
	for _, name := range r.Hosts {
		if first := r.hosts[name].aliasOf; first != nil {
			r.find(doctor.Finding{Cause: doctor.Differs, Hosts: []string{name}, Cure: doctor.Cure("shows where the two names lead", "getent hosts %s %s", name, first.name),
				Text: fmt.Sprintf("The name %s leads to the same host as %s. If another host was meant, that one was not tested.", name, first.name)})
		}
	}
}

// findMissingRails is for the user's networks that too few hosts are in to say which of them lack a port.
func (r *run) findMissingRails(present int) {
	for _, own := range r.rails[:min(len(r.Networks), len(r.rails))] {
		f := doctor.Finding{Cause: doctor.Differs, Cure: doctor.Cure("on the hosts. An interface is tested at one address, so give each family a run of its own", "ip -br addr"),
			Text: fmt.Sprintf("%d of the %d hosts have a port that is tested in %s.", len(own.hosts), present, own.name)}
		if !own.isTestable() {
			f.Cause = doctor.NoAddress
		}
		if 2*len(own.hosts) < present && slices.ContainsFunc(r.rails, (*rail).isTestable) {
			r.find(f)
		}
	}
}

// findMissingPorts is for hosts that are in no rail, or not in one that half are in.
func (r *run) findMissingPorts(hosts []*host) {
	rails := slices.DeleteFunc(slices.Clone(r.rails), func(rail *rail) bool { return !rail.isTestable() })
	known, byCause := r.causesByHost(), make(map[doctor.Cause][]finding)
	r.findMissingRails(len(hosts))
	for _, h := range hosts {
		if slices.ContainsFunc(known[h.name], func(c doctor.Cause) bool {
			return c == doctor.NoDriver || c == doctor.SoftwareOnly || c == doctor.NoAddress || c == doctor.PortDown
		}) {
			continue
		}
		if cause, lack := r.lackOf(h, rails, len(hosts)); cause != "" {
			byCause[cause] = append(byCause[cause], finding{Finding: doctor.Finding{Cause: cause, Hosts: []string{h.name}, Text: h.name + " has no port " + lack + ".",
				Cure: doctor.Cure("on "+h.name+". If that is meant, choose the rails with --network", "ip -br addr; krpingd devices")}})
		}
	}
	for _, cause := range slices.Sorted(maps.Keys(byCause)) {
		r.findAlike(byCause[cause], len(hosts))
	}
}

func (r *run) lackOf(h *host, rails []*rail, present int) (cause doctor.Cause, lack string) {
	switch {
	case h.endpoints == nil && r.Networks != nil:
		return doctor.NoAddress, fmt.Sprint("with an address in ", r.Networks)
	case h.endpoints == nil:
		return doctor.NoAddress, "with an address"
	case len(rails) > 0 && !slices.ContainsFunc(rails, func(rail *rail) bool { return rail.hosts[h] }):
		return doctor.NoAddress, "in a rail with another host"
	}
	for _, rail := range r.rails {
		if rail.hosts[h] || 2*len(rail.hosts) < present || r.Networks == nil && !rail.isTestable() {
			continue
		}
		cause, lack = doctor.Differs, fmt.Sprintf("in %s, as %d other hosts have", rail.name, len(rail.hosts))
		if r.Networks != nil || rail.transport() != "" { // and so it is no network that just happens to be there
			return doctor.NoAddress, lack
		}
	}
	for _, earlier := range r.baseline.portsOf[h.name] {
		isThere := func(e *endpoint) bool { return e.Interface == earlier.Interface || e.addr() == earlier.Addr }
		if r.selects(earlier) && !slices.ContainsFunc(h.endpoints, isThere) {
			return doctor.NoAddress, fmt.Sprintf("in %s, where it had %s in the baseline", earlier.Rail, earlier.Interface)
		}
	}
	return cause, lack
}

// selects reports whether the user's flags take in an endpoint of the baseline.
func (r *run) selects(e *report.Endpoint) bool {
	isIn := func(network netip.Prefix) bool { return network.Contains(e.Addr) }
	return (r.Device == "" || r.Device == e.Device) && (r.Networks == nil || slices.ContainsFunc(r.Networks, isIn))
}

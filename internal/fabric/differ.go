package fabric

// The findings that need no test: hosts that are missing, what their own checks say, and how they differ from the rest.

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/hostlist"
)

// presentHosts are those that have described themselves, and are still there.
func (r *run) presentHosts() (hosts []*host) {
	for _, name := range r.Hosts {
		if h := r.hosts[name]; h.lost == nil && !h.isAlias {
			hosts = append(hosts, h)
		}
	}
	return hosts
}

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

// findAlike takes findings of one cause, each about one host. More than a few are one finding, and so are those of every host.
func (r *run) findAlike(alike []finding, present int) {
	const few = 3
	var hosts []string
	var endpoints []*endpoint
	for _, f := range alike {
		hosts, endpoints = append(hosts, f.Hosts...), append(endpoints, f.endpoints...)
	}
	hosts = slices.Compact(hosts)
	if len(hosts) < 2 || len(hosts) <= few && len(hosts) < present {
		r.findings = append(r.findings, alike...)
		return
	}
	f := finding{alike[0].Finding, endpoints}
	f.Hosts, f.Text = hosts, fmt.Sprintf("%s Likewise %s.", f.Text, hostlist.Compress(hosts[1:]))
	r.findings = append(r.findings, f)
}

// causesByHost has those of the findings so far.
func (r *run) causesByHost() map[string][]doctor.Cause {
	causes := make(map[string][]doctor.Cause)
	for _, f := range r.findings {
		for _, name := range f.Hosts {
			causes[name] = append(causes[name], f.Cause)
		}
	}
	return causes
}

func (r *run) addOwnChecks(hosts []*host) {
	known, byCause := r.causesByHost(), make(map[doctor.Cause][]finding)
	for _, h := range hosts {
		for _, own := range h.Findings {
			if own.Cause == doctor.SameSubnet && slices.Contains(known[h.name], doctor.WrongInterface) { // which has the same cure
				continue
			}
			f := finding{Finding: own}
			f.Hosts = []string{h.name}
			if own.Cause.Severity() == doctor.Error {
				f.endpoints = slices.DeleteFunc(slices.Clone(h.endpoints), func(e *endpoint) bool { return !e.IsUnusable })
			}
			byCause[own.Cause] = append(byCause[own.Cause], f)
		}
	}
	for _, cause := range slices.Sorted(maps.Keys(byCause)) {
		r.findAlike(byCause[cause], len(hosts))
	}
}

// findMissingPorts is for hosts that are in no rail, or not in one that most are in.
func (r *run) findMissingPorts(hosts []*host) {
	rails := slices.DeleteFunc(slices.Clone(r.rails), func(rail *rail) bool { return !rail.isTestable() })
	known, byCause := r.causesByHost(), make(map[doctor.Cause][]finding)
	for _, h := range hosts {
		if slices.ContainsFunc(known[h.name], func(c doctor.Cause) bool {
			return c == doctor.NoDriver || c == doctor.NoAddress || c == doctor.PortDown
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
	for _, rail := range rails {
		if rail.hosts[h] || 2*len(rail.hosts) <= present {
			continue
		}
		cause, lack = doctor.Differs, fmt.Sprintf("in %s, as %d other hosts have", rail.name, len(rail.hosts))
		if r.Networks != nil || rail.transport() != "" { // and so it is no network that just happens to be there
			return doctor.NoAddress, lack
		}
	}
	for _, rail := range r.rails {
		for _, earlier := range r.baseline.railsOf[h.name] {
			if earlier == rail.name && !rail.hosts[h] {
				return doctor.NoAddress, "in " + rail.name + ", as it had in the baseline"
			}
		}
	}
	return cause, lack
}

// A trait is something that should be the same all over a rail.
type trait struct {
	cause doctor.Cause
	// of returns it in words, or "" if it is not known. Of two that are as common, the one that sorts last is usual.
	of   func(e *endpoint) string
	cure func(e *endpoint) string
}

func listDevices(e *endpoint) string {
	return doctor.Cure("on "+e.host.name+", and on one of the others", "krpingd devices")
}

func traits() []trait {
	known := func(is bool, format string, args ...any) string {
		if !is {
			return ""
		}
		return fmt.Sprintf(format, args...)
	}
	return []trait{
		{doctor.MTUMismatch, func(e *endpoint) string { return known(e.MTU > 0, "an MTU of %5d", e.MTU) }, func(e *endpoint) string {
			return doctor.Cure("on "+e.host.name+", if its switch port carries that", "sudo ip link set dev %s mtu %s", e.Interface, strconv.Itoa(e.rail.usual.mtu))
		}},
		{doctor.Differs, func(e *endpoint) string { return known(e.Gbps > 0, "a rate of %6g Gb/s", e.Gbps) }, listDevices},
		{doctor.Differs, func(e *endpoint) string {
			return known(e.Firmware != "" && e.Kind == agent.NIC, "the firmware %s", e.Firmware)
		}, listDevices},
	}
}

func (r *run) compareEndpoints(rail *rail, present int) {
	// A port that is unplugged has whatever settings were left on it.
	isOff := make(map[*endpoint]bool)
	for _, f := range r.findings {
		for _, e := range f.endpoints {
			isOff[e] = isOff[e] || f.Cause == doctor.WrongInterface || f.Cause == doctor.Unreachable
		}
	}
	endpoints := slices.DeleteFunc(slices.Clone(rail.endpoints), func(e *endpoint) bool { return !e.isUp() || isOff[e] })
	for _, t := range traits() {
		usual, count := commonest(endpoints, t.of)
		byValue := make(map[string][]finding)
		for _, e := range endpoints {
			if own := t.of(e); own != "" && own != usual {
				text := strings.Join(strings.Fields(fmt.Sprintf("%v has %s, and %d of the %d in %s have %s.", e, own, count, len(endpoints), rail.name, usual)), " ")
				byValue[own] = append(byValue[own], finding{doctor.Finding{Cause: t.cause, Hosts: []string{e.host.name}, Text: text, Cure: t.cure(e)}, []*endpoint{e}})
			}
		}
		for _, value := range slices.Sorted(maps.Keys(byValue)) {
			r.findAlike(byValue[value], present)
		}
	}
}

// compareWithBaseline finds settings that have got worse. The figures were compared as they were taken.
func (r *run) compareWithBaseline(present int) {
	if r.Baseline == nil {
		return
	}
	var lower []finding
	compared := 0
	for _, e := range r.endpoints {
		earlier := r.baseline.of(e)
		if earlier == nil || !e.isUp() {
			continue
		}
		compared++
		if e.MTU < earlier.MTU || e.Gbps > 0 && e.Gbps < earlier.RateGbps {
			lower = append(lower, finding{doctor.Finding{Cause: doctor.Differs, Hosts: []string{e.host.name}, Cure: doctor.Cure("on "+e.host.name, "ip link show dev %s; krpingd devices", e.Interface),
				Text: fmt.Sprintf("%v has %s, and in the baseline it had %s.", e, describeLink(e.MTU, e.Gbps), describeLink(earlier.MTU, earlier.RateGbps))}, []*endpoint{e}})
		}
	}
	r.findAlike(lower, present)
	r.note("baseline: %d endpoints were compared with the report of %s", compared, r.Baseline.Started.Format(time.DateTime))
	if compared == 0 && len(r.results) > 0 {
		r.find(doctor.Finding{Cause: doctor.Unexplained, Text: "The baseline has none of these endpoints with the same host, interface and device, so nothing could be compared with it.",
			Cure: doctor.Cure("lists those that it has", "jq -c '.endpoints[] | [.host, .interface, .device]' BASELINE")})
	}
}

func describeLink(mtu int, gbps float64) string {
	if gbps == 0 {
		return fmt.Sprint("an MTU of ", mtu)
	}
	return fmt.Sprintf("an MTU of %d at %g Gb/s", mtu, gbps)
}

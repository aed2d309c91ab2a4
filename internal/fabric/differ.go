package fabric

// The findings that need no test: what the hosts' own checks say, and how they differ from the rest.

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
)

// presentHosts are those that have described themselves, and are still there.
func (r *model) presentHosts() (hosts []*node) {
	for _, name := range r.Hosts {
		if h := r.hosts[name]; h.hasArrived && h.lost == nil && h.aliasOf == nil {
			hosts = append(hosts, h)
		}
	}
	return hosts
}

// findAlike takes findings of one cause, each about one host. More than a few are one finding, and so are those of every host.
func (r *model) findAlike(alike []located, present int) {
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
	f := located{Finding: alike[0].Finding, endpoints: endpoints}
	f.Hosts, f.Text = hosts, fmt.Sprintf("%s Likewise %s.", f.Text, hostlist.Compress(hosts[1:]))
	r.findings = append(r.findings, f)
}

// causesByHost has those of the findings so far.
func (r *model) causesByHost() map[string][]finding.Cause {
	causes := make(map[string][]finding.Cause)
	for _, f := range r.findings {
		for _, name := range f.Hosts {
			causes[name] = append(causes[name], f.Cause)
		}
	}
	return causes
}

func (r *model) addOwnChecks(hosts []*node) {
	known, byCause := r.causesByHost(), make(map[string][]located)
	mostLackDevice := isTrueOfMost(hosts, (*node).lacksDeviceForNoReason)
	for _, h := range hosts {
		for _, own := range h.Findings {
			// A wrong interface has the same cure. For a duplicate address, that cure would only make the mistake permanent.
			if own.Cause == finding.SameSubnet &&
				(slices.Contains(known[h.name], finding.WrongInterface) || slices.Contains(known[h.name], finding.DuplicateAddress)) {
				continue
			}
			f := located{Finding: own}
			f.Hosts = []string{h.name}
			if own.IsError() {
				f.endpoints = slices.DeleteFunc(slices.Clone(h.endpoints), func(e *endpoint) bool { return !e.IsUnusable })
			}
			if mostLackDevice && own.Cause == finding.NoDriver && h.lacksDeviceForNoReason() {
				doubtFlag(&f.Finding, "--device")
			}
			key := fmt.Sprint(own.Cause, own.Level(), f.IsShared)
			byCause[key] = append(byCause[key], f)
		}
	}
	for _, cause := range slices.Sorted(maps.Keys(byCause)) {
		r.findAlike(byCause[cause], len(hosts))
	}
}

// A trait is something that should be the same all over a rail.
type trait struct {
	cause finding.Cause
	// of returns it in words, or "" if it is not known. Of two that are as common, the one that sorts last is usual.
	of   func(e *endpoint) string
	cure func(e *endpoint) finding.Cure
}

func listDevices(e *endpoint) finding.Cure {
	return finding.NewCure(e.host.name, "Compare it with one of the other hosts", "krpingd devices")
}

func traits() []trait {
	known := func(is bool, format string, args ...any) string {
		if !is {
			return ""
		}
		return fmt.Sprintf(format, args...)
	}
	return []trait{
		{finding.MTUMismatch, func(e *endpoint) string { return known(e.MTU > 0, "an MTU of %5d", e.MTU) }, func(e *endpoint) finding.Cure {
			if e.ByLID || e.MTU > e.rail.usual.mtu { // To lower it would hide the others' fault, if theirs is the wrong one.
				return finding.NewCure(e.host.name, "Compare it with one of the other hosts", "ip link show; krpingd devices")
			}
			return finding.NewCure(e.host.name, "Check first that its switch port carries that MTU",
				"sudo ip link set dev %s mtu %s", e.Interface, strconv.Itoa(e.rail.usual.mtu))
		}},
		{finding.Differs, func(e *endpoint) string { return known(e.Gbps > 0, "a rate of %6g Gb/s", e.Gbps) }, listDevices},
		{finding.Differs, func(e *endpoint) string {
			return known(e.Firmware != "" && e.Kind == host.NIC, "the firmware %s", e.Firmware)
		}, listDevices},
	}
}

func (r *model) compareEndpoints(rail *rail, present int) {
	// A port that is unplugged has whatever settings were left on it.
	isOff := make(map[*endpoint]bool)
	for _, f := range r.findings {
		for _, e := range f.endpoints {
			isOff[e] = isOff[e] || f.Cause == finding.WrongInterface || f.Cause == finding.Unreachable
		}
	}
	endpoints := slices.DeleteFunc(slices.Clone(rail.endpoints), func(e *endpoint) bool { return !e.isUp() || isOff[e] })
	for _, t := range traits() {
		usual, count := commonest(endpoints, t.of)
		byValue := make(map[string][]located)
		for _, e := range endpoints {
			if own := t.of(e); own != "" && own != usual {
				text := strings.Join(strings.Fields(fmt.Sprintf("%v has %s, and %d of the %d in %s have %s.", e, own, count, len(endpoints), rail.name, usual)), " ")
				byValue[own] = append(byValue[own],
					located{Finding: finding.New(t.cause, []string{e.host.name}, t.cure(e), text), endpoints: []*endpoint{e}})
			}
		}
		for _, value := range slices.Sorted(maps.Keys(byValue)) {
			r.findAlike(byValue[value], present)
		}
	}
}

// compareWithBaseline finds settings that have got worse. The figures were compared as they were taken.
func (r *model) compareWithBaseline(present int) {
	if r.Baseline == nil {
		return
	}
	var lower []located
	for _, e := range r.endpoints {
		earlier := r.baseline.of(e)
		if earlier == nil || !e.isUp() {
			continue
		}
		if e.MTU < earlier.MTU || e.Gbps > 0 && e.Gbps < earlier.RateGbps {
			cure := finding.NewCure(e.host.name, "", "ip link show dev %s; krpingd devices", e.Interface)
			text := fmt.Sprintf("%v has %s, and in the baseline it had %s.", e, describeLink(e.MTU, e.Gbps),
				describeLink(earlier.MTU, earlier.RateGbps))
			lower = append(lower, located{Finding: finding.New(finding.Differs, []string{e.host.name}, cure, text), endpoints: []*endpoint{e}})
		}
	}
	r.findAlike(lower, present)
	compared := 0
	for p := range r.results {
		if r.baseline.expects(p[0], p[1]).gbps > 0 {
			compared++
		}
	}
	r.note("baseline: %d of %d pairs were compared with the report of %s", compared, len(r.results), r.Baseline.Started.Format(time.DateTime))
	if compared == 0 && len(r.results) > 0 {
		r.find(finding.Finding{Cause: finding.NotTested, Hosts: r.Hosts,
			Text: "The baseline has no figures for any of these pairs, with the same hosts, interfaces and devices. Nothing was compared with it.",
			Cure: finding.NewCure(finding.Here, "It lists the endpoints that the baseline has",
				"jq -c '.endpoints[] | [.host, .interface, .device]' BASELINE")})
	}
}

func describeLink(mtu int, gbps float64) string {
	if gbps == 0 {
		return fmt.Sprint("an MTU of ", mtu)
	}
	return fmt.Sprintf("an MTU of %d at %g Gb/s", mtu, gbps)
}

package fabric

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/hostlist"
)

func (r *model) report() *report.Report {
	present := r.presentHosts()
	r.findLostHosts()
	r.addOwnChecks(present)
	r.findMissingPorts(present)
	rails := slices.DeleteFunc(slices.Clone(r.rails), func(rail *rail) bool { return !rail.isTestable() })
	for _, rail := range rails {
		r.compareEndpoints(rail, len(present))
		r.findIntermittent(rail)
	}
	r.compareWithBaseline(len(present))
	r.findAliases()
	r.noteLeftOut()
	r.noteSharing(present)

	out := &report.Report{Format: report.Format, Version: build.Version, Started: r.Started.UTC().Truncate(time.Second),
		Seconds: report.Round(time.Since(r.Started).Seconds()), IsQuick: r.IsQuick, Bounds: r.Bounds, Endpoints: []report.Endpoint{}, Pairs: []report.Pair{}}
	names := r.endpointNames(rails)
	for _, rail := range rails {
		r.addRail(out, rail, names)
	}
	r.checkAllIsExplained(out)
	for _, name := range r.Hosts {
		out.Hosts = append(out.Hosts, report.Host{Name: name, Version: r.hosts[name].version})
	}
	for _, check := range r.checks {
		out.Checks = append(out.Checks, escape.Line(check))
	}
	out.SetFindings(mergePorts(r.findings, names))
	return out
}

// endpointNames has them by id. They are those of the hosts, unless some host has several.
func (r *model) endpointNames(rails []*rail) []string {
	names, seen, hasSeveral := make([]string, len(r.endpoints)), make(map[*node]bool), false
	for _, rail := range rails {
		for _, e := range rail.endpoints {
			hasSeveral, seen[e.host] = hasSeveral || seen[e.host], true
		}
	}
	for id, e := range r.endpoints {
		if e.rail.isTestable() {
			names[id] = e.host.name
		}
		if e.rail.isTestable() && hasSeveral {
			names[id] += "/" + escape.Line(e.Interface)
		}
	}
	return names
}

func (r *model) noteLeftOut() {
	const mostNamed = 8
	var names []string
	for _, rail := range r.rails {
		if !rail.isTestable() && len(rail.endpoints) > 0 {
			names = append(names, fmt.Sprintf("%s of %s", rail.endpoints[0].Interface, hostlist.Compress(hostNames(rail.endpoints))))
		}
	}
	if len(names) > mostNamed {
		names = append(names[:mostNamed], fmt.Sprint(len(names)-mostNamed, " more"))
	}
	if names != nil {
		r.note("not tested, for lack of a partner: %s", strings.Join(names, "; "))
	}
}

func (r *model) noteSharing(hosts []*node) {
	sharing := slices.DeleteFunc(slices.Clone(hosts), func(h *node) bool { return len(h.kernel.stacks) == 1 })
	if len(sharing) > 0 {
		r.note("%d hosts share their CPUs with others, so their figures vary with the pairs that run at once", len(sharing))
	}
}

func (r *model) addRail(out *report.Report, rail *rail, names []string) {
	first := len(out.Pairs)
	for p := range r.schedule(rail) {
		if r.results[p] == nil {
			out.Pairs = append(out.Pairs, report.Pair{From: names[p[0].id], To: names[p[1].id], State: report.Skipped},
				report.Pair{From: names[p[1].id], To: names[p[0].id], State: report.Skipped})
		}
	}
	out.Pairs = slices.Grow(out.Pairs, 2*len(rail.results))
	measured := make(map[*endpoint][]figures)
	for _, res := range rail.results {
		for i, from := range res.pair {
			p := r.describeDirection(res, i, names)
			out.Pairs = append(out.Pairs, p)
			if p.Gbps > 0 {
				measured[from], measured[res.pair[1-i]] = append(measured[from], figures{p.LatencyUS, p.Gbps}), append(measured[res.pair[1-i]], figures{p.LatencyUS, p.Gbps})
			}
		}
	}
	slices.SortFunc(out.Pairs[first:], func(a, b report.Pair) int {
		return cmp.Or(strings.Compare(a.From, b.From), strings.Compare(a.To, b.To))
	})
	for _, e := range slices.SortedStableFunc(slices.Values(rail.endpoints), func(a, b *endpoint) int { return a.host.index - b.host.index }) {
		out.Endpoints = append(out.Endpoints, describeEndpoint(e, names[e.id], measured[e]))
	}
}

func (r *model) describeDirection(res *result, i int, names []string) report.Pair {
	direction := res.directions[i]
	p := report.Pair{From: names[res.pair[i].id], To: names[res.pair[1-i].id], State: report.Passed,
		LatencyUS: report.Round(direction.LatencyUS), Gbps: report.Round(direction.Gbps), Error: escape.Line(direction.Error),
		IsRetested: res.isRetested}
	switch {
	case direction == Figures{}:
		p.State, p.IsRetested = report.Skipped, false
	case direction.Error != "":
		p.State = report.Failed
	case r.shortfallOf(res, i).standard == 0:
	case !res.isRetested && res.isInOneGroup():
		p.State = report.Unconfirmed
	default:
		p.State = report.Slow
	}
	return p
}

func describeEndpoint(e *endpoint, name string, measured []figures) report.Endpoint {
	latencies, rates := make([]float64, len(measured)), make([]float64, len(measured))
	for i, f := range measured {
		latencies[i], rates[i] = f.latencyUS, f.gbps
	}
	out := report.Endpoint{
		Name: name, Host: e.host.name, Rail: escape.Line(e.rail.name), State: report.Passed,
		Addr: e.Addr(), Interface: escape.Line(e.Interface), MTU: e.MTU, RateGbps: e.Gbps,
		Device: escape.Line(e.Device), Port: e.Port, Transport: escape.Line(string(e.Transport)), Firmware: escape.Line(e.Firmware),
		LatencyUS: quantile(latencies, median), Gbps: quantile(rates, median),
	}
	if measured == nil {
		out.State = report.Skipped
	}
	return out
}

// checkAllIsExplained keeps a run from passing with a pair that failed, or with none that passed.
func (r *model) checkAllIsExplained(out *report.Report) {
	if slices.ContainsFunc(r.findings, func(f located) bool { return f.IsError() }) {
		return
	}
	if i := slices.IndexFunc(out.Pairs, func(p report.Pair) bool { return p.State == report.Failed }); i >= 0 {
		p := out.Pairs[i]
		r.find(finding.Finding{Cause: finding.Unexplained, Cure: finding.NewCure(finding.Here, "Run it again, with the same hosts and flags",
			"krpingd fabric"),
			Text: fmt.Sprintf("The direction from %s to %s failed, and no retest shows whose fault that was: %s.", p.From, p.To, p.Error)})
	} else if len(r.results) == 0 {
		r.find(finding.Finding{Cause: finding.NoAddress, Text: "Nothing was tested, since no two hosts have a port in the same rail.",
			Cure: finding.NewCure("each host", "Then give a --network that holds an address of each", "ip -br addr")})
	}
}

// mergePorts makes one finding of those that have the same cause in several ports of the same hosts.
func mergePorts(findings []located, names []string) (merged finding.List) {
	first, others := make(map[string]int), make(map[int][]string)
	for _, f := range findings {
		var own []string
		for _, e := range f.endpoints {
			if names[e.id] != "" {
				own = append(own, names[e.id])
			}
		}
		key := string(f.Cause) + " " + strings.Join(f.Hosts, ",")
		i, isKnown := first[key]
		if isKnown && own != nil && merged[i].Endpoints != nil && !slices.Contains(merged[i].Endpoints, own[0]) {
			merged[i].Endpoints, others[i] = append(merged[i].Endpoints, own...), append(others[i], f.endpoints[0].Interface)
			continue
		}
		f.Endpoints, first[key] = own, len(merged)
		merged = append(merged, f.Finding)
	}
	for i, interfaces := range others {
		merged[i].Text += " Likewise on " + strings.Join(interfaces, ", ") + "."
	}
	return merged
}

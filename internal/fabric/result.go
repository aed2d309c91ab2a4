package fabric

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
)

func (r *model) report() *report.Report {
	present := r.presentHosts()
	rails := r.testableRails()
	r.findLostHosts()
	if !r.findUnknownDevice(present) {
		r.findMissingPorts(present)
		r.addOwnChecks(present)
	}
	for _, rail := range rails {
		r.compareEndpoints(rail, len(present))
		r.findUnresolved(rail)
		r.findIntermittent(rail)
		r.reportNarrowCore(rail)
	}
	r.compareWithBaseline(len(present))
	r.findAliases()
	coverage := r.findGaps(present)
	r.checkSomethingWasTested()
	r.noteLimits(present)

	out := &report.Report{Format: report.Format, Version: build.Version, Started: r.Started.UTC().Truncate(time.Second),
		Seconds: stats.Round(time.Since(r.Started).Seconds()), IsQuick: r.IsQuick, Bounds: r.Bounds, Coverage: coverage,
		Command: escape.Line(commandLine(r.Args)), Settings: r.settings(), Endpoints: []report.Endpoint{}, Pairs: []report.Pair{}}
	names, classFailures := r.endpointNames(rails), r.classFailures()
	for _, rail := range rails {
		r.addRail(out, rail, names, classFailures)
	}
	for _, name := range r.Hosts {
		h := r.hosts[name]
		out.Hosts = append(out.Hosts, report.Host{Name: name, Version: h.version, Kernel: escape.Line(h.Release), GPUs: h.triedGPUs()})
	}
	for _, check := range r.checks {
		out.Checks = append(out.Checks, escape.Line(check))
	}
	out.SetFindings(slices.Concat(mergePorts(r.findings, names), r.interruptedFindings()))
	if earlier := cmp.Or(r.Retested, r.Baseline); earlier != nil {
		compareFindings(out, earlier, r.Retested != nil)
	}
	return out
}

func (r *model) settings() *report.Settings {
	s := &report.Settings{Device: r.Device, Networks: r.Networks, Loads: r.Loads, Seconds: r.Duration.Seconds(), HasBaseline: r.Baseline != nil}
	s.LoadsGPUs, s.SkipsGPUs = r.LoadsGPUs, r.SkipsGPUs
	for _, class := range r.Classes {
		if class.Kind == host.TOS {
			s.TOS = append(s.TOS, int(class.Value))
		} else {
			s.SL = append(s.SL, int(class.Value))
		}
	}
	return s
}

// interruptedFindings returns what the loads of an earlier try have found, and this try has not.
func (r *model) interruptedFindings() finding.List {
	if r.interrupted == nil {
		return nil
	}
	var own finding.List
	for _, f := range r.findings {
		own = append(own, f.Finding)
	}
	known := subjectsOfAll(own)
	return slices.DeleteFunc(slices.Clone(r.interrupted.Findings), func(f finding.Finding) bool {
		return f.Time.IsZero() || f.Cause == finding.NotTested || slices.ContainsFunc(subjects(f), func(key string) bool { return known[key] })
	})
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

func (r *model) noteLimits(hosts []*node) {
	var short, uncounted []string
	for _, h := range hosts {
		nics := slices.DeleteFunc(slices.Clone(h.endpoints), func(e *endpoint) bool { return e.Kind != host.NIC || !e.isUp() })
		if h.CPUs < len(nics) {
			short = append(short, h.name)
		}
		if slices.ContainsFunc(nics, func(e *endpoint) bool { return len(e.LinkErrors) == 0 }) {
			uncounted = append(uncounted, h.name)
		}
	}
	if r.Device != "" && slices.ContainsFunc(r.endpoints, func(e *endpoint) bool { return e.Kind != host.Software }) {
		r.note("only the device %s was in scope, because --device or KRPINGD_DEVICE names it", r.Device)
	}
	if short != nil {
		r.note("%s: the agent has fewer CPUs than ports, so the ports took turns. Under Slurm, allocate with --exclusive",
			hostlist.Compress(short))
	}
	if uncounted != nil {
		r.note("%s: some ports have no counters of link errors to read", hostlist.Compress(uncounted))
	}
	if r.interrupted != nil {
		r.note("Slurm lost a host after %v under load, so the test began again. The figures are those of the last part", r.loadedFor.Round(time.Second))
	}
	sharing := slices.DeleteFunc(slices.Clone(hosts), func(h *node) bool { return len(h.kernel.stacks) == 1 })
	if len(sharing) > 0 {
		r.note("%d hosts share a machine, so their figures fall when several pairs are tested at once", len(sharing))
	}
}

func (r *model) addRail(out *report.Report, rail *rail, names []string, classFailures map[pair]string) {
	if rail.drawing != nil {
		rail.drawing.Rail = escape.Line(rail.name)
		out.Networks = append(out.Networks, *rail.drawing)
	}
	if rail.load != nil {
		rail.load.addLoads(out, names)
	}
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
			if failure := classFailures[pair{from, res.pair[1-i]}]; failure != "" && p.State != report.Failed {
				p.State, p.Error = report.Failed, escape.Line(failure)
			}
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
		LatencyUS: stats.Round(direction.LatencyUS), Gbps: stats.Round(direction.Gbps), Error: escape.Line(direction.problem()),
		IsRetested: res.isRetested, Packets: direction.survey.Sent, Lost: direction.survey.Lost}
	switch {
	case direction == Figures{}:
		p.State, p.IsRetested = report.Skipped, false
	case direction.problem() != "":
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
		Name: name, Host: e.host.name, Rail: escape.Line(e.rail.name), Leaf: e.leaf, State: report.Passed,
		Addr: e.Addr(), Interface: escape.Line(e.Interface), MTU: e.MTU, RateGbps: e.Gbps,
		Device: escape.Line(e.Device), Port: e.Port, LID: e.LID,
		Transport: escape.Line(string(e.Transport)), Firmware: escape.Line(e.Firmware), GUID: escape.Line(e.portGUID()), PCI: escape.Line(e.PCI),
		LatencyUS: quantile(latencies, median), Gbps: quantile(rates, median),
	}
	if c := e.withGPU(); c.GPU != "" {
		out.GPU, out.GPUGbps, out.HostGbps = escape.Line(c.GPU), c.Gbps, e.cell(false).Gbps
	}
	if measured == nil {
		out.State = report.Skipped
	}
	return out
}

// checkSomethingWasTested keeps a run from passing in which no two hosts had a rail in common.
func (r *model) checkSomethingWasTested() {
	if len(r.results) == 0 && !slices.ContainsFunc(r.findings, func(f located) bool { return f.Level() != finding.Warning }) {
		cure := finding.NewCure("each host", "Then give a --network that contains an address of each host", "ip -br addr")
		r.find(finding.New(finding.NotTested, r.Hosts, cure, "Nothing was tested, since no two hosts have a port in the same rail."))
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
		if f.Hosts == nil && f.rail != nil {
			f.Rail = escape.Line(f.rail.name)
		}
		key := fmt.Sprint(f.Cause, f.Level(), f.Hosts, classOf(f.Finding), f.IsShared, f.Time, f.Devices)
		i, isKnown := first[key]
		if isKnown && own != nil && merged[i].Endpoints != nil && !slices.Contains(merged[i].Endpoints, own[0]) {
			merged[i].Endpoints, others[i] = append(merged[i].Endpoints, own...), append(others[i], f.endpoints[0].Interface)
			merged[i].Links = slices.Concat(merged[i].Links, f.Links)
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

func classOf(f finding.Finding) host.Class {
	switch {
	case f.TOS != nil:
		return host.Class{Kind: host.TOS, Value: *f.TOS}
	case f.SL != nil:
		return host.Class{Kind: host.SL, Value: *f.SL}
	}
	return host.Class{}
}

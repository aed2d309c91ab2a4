package fabric

// This file chooses the hosts of a retest, and compares the findings with those of an earlier report. It does no I/O.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

// HostsToRetest returns those of the candidates that failed or were not tested in an earlier report, with some that passed.
// It returns all candidates if a fault can be seen again only in the whole cluster.
func HostsToRetest(earlier *report.Report, candidates []string) ([]string, error) {
	const leastPartners = 3
	hasPassed, needsAll := make(map[string]bool), hasCables(earlier)
	for _, h := range earlier.Hosts {
		hasPassed[h.Name] = h.State == report.Passed
	}
	for _, f := range toRetest(earlier) {
		needsAll = needsAll || f.Hosts == nil || f.Load != "" || !f.Time.IsZero()
		for _, name := range f.Hosts {
			hasPassed[name] = false
		}
	}
	passed := slices.DeleteFunc(slices.Clone(candidates), func(name string) bool { return !hasPassed[name] })
	suspects := len(candidates) - len(passed)
	if suspects == 0 && !slices.ContainsFunc(toRetest(earlier), func(f finding.Finding) bool { return f.Hosts == nil }) {
		return nil, errors.New("all of its hosts have passed, or are left out, so there is nothing to retest")
	}
	// The healthy hosts must be the majority, because a fault is what differs from most hosts.
	partners := max(suspects+1, leastPartners)
	if needsAll || partners >= len(passed) {
		return candidates, nil
	}
	for i := range partners {
		hasPassed[passed[i*len(passed)/partners]] = false
	}
	return slices.DeleteFunc(slices.Clone(candidates), func(name string) bool { return hasPassed[name] }), nil
}

// toRetest leaves out the warnings, unless the report has nothing else.
func toRetest(earlier *report.Report) finding.List {
	if earlier.Findings.Verdict() == finding.Warned {
		return earlier.Findings
	}
	return slices.DeleteFunc(slices.Clone(earlier.Findings), func(f finding.Finding) bool { return f.Level() == finding.Warning })
}

// hasCables reports whether some rail joins only two of many hosts. A sample of the hosts would then leave ports without a partner.
func hasCables(r *report.Report) bool {
	sizes := make(map[string]int)
	for _, e := range r.Endpoints {
		sizes[e.Rail]++
	}
	return slices.ContainsFunc(r.Endpoints, func(e report.Endpoint) bool { return sizes[e.Rail] == 2 })
}

// A comparison is a report and an earlier one.
type comparison struct {
	now, earlier *report.Report
	states       map[string]report.State
	// ports has the endpoints of this run by their names in the earlier one.
	ports map[string]*report.Endpoint
}

// subjects returns keys for what a finding is about. Two findings are the same if they have a key in common.
func subjects(f finding.Finding) (keys []string) {
	add := func(kind, name string) { keys = append(keys, fmt.Sprint(f.Cause, " ", kind, " ", name)) }
	for _, name := range f.Hosts {
		add("host", name)
	}
	if keys != nil {
		return keys
	}
	for _, link := range f.Links {
		add("link", link.String())
	}
	for _, name := range f.Switches {
		add("switch", name)
	}
	if keys == nil {
		add("rail", f.Rail)
	}
	return keys
}

func subjectsOfAll(findings finding.List) map[string]bool {
	all := make(map[string]bool)
	for _, f := range findings {
		for _, key := range subjects(f) {
			all[key] = true
		}
	}
	return all
}

// notRetested is the finding about an earlier error that this run could not have found.
func notRetested(cause finding.Cause, hosts []string, text string) finding.Finding {
	cure := finding.NewCure(finding.Here, "Give it the report that has that error, and no flag that narrows the test", "krpingd fabric --retest REPORT")
	f := finding.New(finding.NotTested, hosts, cure, escape.Line(text))
	f.EarlierCause = cause
	return f
}

// compareFindings sets the changes and the mended findings. In a retest, an earlier error that this run could not have
// met again is not tested, so that it cannot pass unseen.
func compareFindings(now, earlier *report.Report, isRetest bool) {
	c := &comparison{now: now, earlier: earlier, states: make(map[string]report.State), ports: make(map[string]*report.Endpoint)}
	byID := make(map[portID]*report.Endpoint)
	for _, h := range now.Hosts {
		c.states[h.Name] = h.State
	}
	for i, e := range now.Endpoints {
		byID[portID{e.Host, e.Interface}] = &now.Endpoints[i]
	}
	for _, e := range earlier.Endpoints {
		if same := byID[portID{e.Host, e.Interface}]; same != nil && (same.Device == e.Device || e.Device == "") {
			c.ports[e.Name] = same
		}
	}
	findings, present := now.Findings, subjectsOfAll(now.Findings)
	now.Mended = finding.List{}
	var undecided []string
	for _, f := range earlier.Findings {
		if f.EarlierCause != "" { // Only the report that has the error says what it takes to find that error again.
			if isRetest {
				findings = append(findings, notRetested(f.EarlierCause, f.Hosts, f.Text))
			}
			continue
		}
		gone, isGone := c.gonePart(f, present)
		if !isGone {
			if f.IsError() && !slices.ContainsFunc(subjects(f), func(key string) bool { return present[key] }) {
				undecided = append(undecided, fmt.Sprintf("%s of %s", f.Cause, report.Subject(f)))
			}
			continue
		}
		if lacking := c.lacking(gone); lacking == "" {
			gone.Change = ""
			now.Mended = append(now.Mended, gone)
		} else if isRetest && f.IsError() {
			text := fmt.Sprintf("The earlier error %s of %s was not tested again, because %s.", f.Cause, report.Subject(gone), lacking)
			findings = append(findings, notRetested(f.Cause, gone.Hosts, text))
		} else if f.IsError() {
			now.Checks = append(now.Checks, escape.Line(fmt.Sprintf("the earlier error %s of %.200s is not known to be mended, because %s",
				f.Cause, report.Subject(gone), lacking)))
		}
	}
	if undecided != nil {
		now.Checks = append(now.Checks, escape.Line(fmt.Sprintf("these earlier errors were not seen, and are not known to be mended, "+
			"because their hosts were left out or have other findings: %.1000s", strings.Join(undecided, "; "))))
	}
	known := subjectsOfAll(earlier.Findings)
	for i, f := range findings {
		findings[i].Change = finding.IsNew
		isAlike := f.EarlierCause == "" || slices.ContainsFunc(earlier.Findings, func(old finding.Finding) bool { return old.Text == f.Text })
		if isAlike && slices.ContainsFunc(subjects(f), func(key string) bool { return known[key] }) {
			findings[i].Change = finding.Remains
		}
	}
	now.SetFindings(findings)
}

// gonePart narrows an earlier finding to the hosts that have passed without it. A host that has another error may only hide the fault.
func (c *comparison) gonePart(f finding.Finding, present map[string]bool) (_ finding.Finding, isGone bool) {
	isPresent := func(part finding.Finding) bool {
		return slices.ContainsFunc(subjects(part), func(key string) bool { return present[key] })
	}
	if f.Hosts == nil {
		isHidden := slices.ContainsFunc(c.now.Findings, func(other finding.Finding) bool {
			isElsewhere := other.Place != "" && f.Place != "" && !sharesPart(f, other) || other.Rail != "" && f.Rail != "" && other.Rail != f.Rail
			return other.Hosts == nil && other.IsError() && !isElsewhere
		})
		return f, !isPresent(f) && !isHidden
	}
	passed := slices.DeleteFunc(slices.Clone(f.Hosts), func(name string) bool {
		return isPresent(finding.Finding{Cause: f.Cause, Hosts: []string{name}}) || c.states[name] != report.Passed
	})
	isWhole := len(passed) == len(f.Hosts)
	f.Hosts = passed
	return f, len(passed) > 0 && (isWhole || !f.IsShared)
}

func sharesPart(a, b finding.Finding) bool {
	b.Cause = a.Cause
	return slices.ContainsFunc(subjects(a), func(key string) bool { return slices.Contains(subjects(b), key) })
}

// lacking says why this run could not have found the fault, or returns "" if it could.
func (c *comparison) lacking(f finding.Finding) string {
	now, earlier := c.now, c.earlier
	class := classOf(f)
	if class == (host.Class{}) && earlier.Coverage != nil && len(earlier.Coverage.Classes) > 0 {
		class = classOfCovered(earlier.Coverage.Classes[0]) // A finding that has no class was seen in the first.
	}
	isClass := func(covered finding.CoveredClass) bool { return classOfCovered(covered) == class }
	isLoad := func(l report.Load) bool { return f.Load == "" || string(l.Pattern) == f.Load }
	isLooser := func(now, earlier float64) bool { return earlier > 0 && (now == 0 || now > earlier) }
	switch {
	case class != host.Class{} && !slices.ContainsFunc(now.Coverage.Classes, isClass):
		return fmt.Sprintf("this run did not test %v", class)
	case (f.Load != "" || !f.Time.IsZero()) && !slices.ContainsFunc(now.Loads, isLoad):
		return "this run did not have the same load"
	case !f.Time.IsZero() && earlier.Settings != nil && now.Settings.Seconds < earlier.Settings.Seconds:
		return "this run's --duration is shorter"
	case f.Cause == finding.Slow && (now.Bounds.MinGbps < earlier.Bounds.MinGbps || now.Bounds.MinShare < earlier.Bounds.MinShare ||
		isLooser(now.Bounds.MaxLatencyUS, earlier.Bounds.MaxLatencyUS)):
		return "this run has looser bounds"
	case f.Cause == finding.Slow && earlier.Settings != nil && earlier.Settings.HasBaseline && !now.Settings.HasBaseline:
		return "this run has no --baseline"
	case f.Devices != nil && slices.ContainsFunc(f.Hosts, c.lacksGPUs):
		return "this run did not test all the GPUs of that host"
	case f.Load != "" && earlier.Settings != nil && earlier.Settings.LoadsGPUs && !now.Settings.LoadsGPUs:
		return "this run did not test GPU memory"
	case now.IsQuick && !earlier.IsQuick && (f.Cause == finding.Loss || f.Cause == finding.BadPath || len(f.Hosts) == 2):
		return "--quick can miss it"
	}
	return cmp.Or(c.lackingPort(f), c.lackingSwitch(f))
}

// lacksGPUs reports whether this run has tested no GPU of a host, or fewer than the earlier run.
func (c *comparison) lacksGPUs(name string) bool {
	tested := func(r *report.Report) int {
		if i := slices.IndexFunc(r.Hosts, func(h report.Host) bool { return h.Name == name }); i >= 0 {
			return r.Hosts[i].GPUs
		}
		return 0
	}
	return tested(c.now) < max(tested(c.earlier), 1)
}

func classOfCovered(c finding.CoveredClass) host.Class {
	return classOf(finding.Finding{TOS: c.TOS, SL: c.SL})
}

func (c *comparison) lackingPort(f finding.Finding) string {
	for _, e := range c.earlier.Endpoints {
		isNamed := slices.Contains(f.Endpoints, e.Name) && slices.Contains(f.Hosts, e.Host)
		if now := c.ports[e.Name]; isNamed && (now == nil || now.State != report.Passed) {
			return fmt.Sprintf("this run did not test %s of %s, with the device %s", e.Interface, e.Host, cmp.Or(e.Device, "it had"))
		}
	}
	if f.Hosts != nil {
		return ""
	}
	// A fault of the network needs most of the hosts that have shown it.
	all, tested := 0, 0
	for _, e := range c.earlier.Endpoints {
		if f.Rail == "" || e.Rail == f.Rail {
			all++
			if now := c.ports[e.Name]; now != nil && now.State != report.Skipped {
				tested++
			}
		}
	}
	switch {
	case all == 0:
		return c.lackingChoice(f)
	case 2*tested <= all:
		return "this run has tested too few of its hosts"
	}
	return ""
}

// lackingChoice is for the error about a --device or a --network that no host had.
func (c *comparison) lackingChoice(f finding.Finding) string {
	isTested := func(e report.Endpoint) bool {
		if f.Rail != "" {
			return e.Rail == f.Rail && e.State != report.Skipped
		}
		return c.earlier.Settings != nil && e.Device == c.earlier.Settings.Device && e.State != report.Skipped
	}
	if slices.ContainsFunc(c.now.Endpoints, isTested) {
		return ""
	}
	return "this run did not test the device or network that no host had. If its name was mistyped, start again without the earlier report"
}

// lackingSwitch keeps a link from counting as mended that the switches have only stopped using.
func (c *comparison) lackingSwitch(f finding.Finding) string {
	for _, link := range f.Links {
		if c.earlier.HasCable(link.From, link.To) && !c.now.HasCable(link.From, link.To) {
			return "no flow of this run is known to have crossed " + link.Cable()
		}
	}
	for _, name := range f.Switches {
		if c.earlier.HasSwitch(name) && !c.now.HasSwitch(name) {
			return "no flow of this run is known to have crossed " + name
		}
	}
	return ""
}

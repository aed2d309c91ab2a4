package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/hostlist"
)

// A rail is the part of a report that one matrix shows.
type rail struct {
	Name      string
	Endpoints []Endpoint
	cells     []cell
	// Latency and Gbps are those of its pairs.
	Latency, Gbps spread
	// Errors counts the errors that are about the rail or its endpoints.
	Errors int
}

// A cell is a pair, with the places of its ends in the rail.
type cell struct {
	from, to int
	*Pair
}

// A spread is zero if nothing was measured.
type spread struct{ Min, Median, Max float64 }

func spreadOf[T cell | float64](all []T, figureOf func(T) float64) spread {
	var values []float64
	for _, one := range all {
		if figure := figureOf(one); figure > 0 {
			values = append(values, figure)
		}
	}
	if values == nil {
		return spread{}
	}
	slices.Sort(values)
	return spread{values[0], values[len(values)/2], values[len(values)-1]}
}

// figure has no exponent, and is a dash for what was not measured.
func figure(value float64) string {
	if value == 0 {
		return "-"
	}
	return strconv.FormatFloat(value, 'f', -1, 64)
}

func (r *Report) rails() (rails []*rail) {
	type place struct {
		*rail
		index int
	}
	named, places := make(map[string]*rail), make(map[string]place)
	for _, e := range r.Endpoints {
		if named[e.Rail] == nil {
			named[e.Rail] = &rail{Name: e.Rail}
			rails = append(rails, named[e.Rail])
		}
		own := named[e.Rail]
		places[e.Name], own.Endpoints = place{own, len(own.Endpoints)}, append(own.Endpoints, e)
	}
	for i := range r.Pairs {
		if from, to := places[r.Pairs[i].From], places[r.Pairs[i].To]; from.rail != nil && from.rail == to.rail {
			from.cells = append(from.cells, cell{from.index, to.index, &r.Pairs[i]})
		}
	}
	for _, f := range r.Findings {
		concerned := map[*rail]bool{named[f.Rail]: true}
		for _, name := range f.Endpoints {
			concerned[places[name].rail] = true
		}
		for own := range concerned {
			if own != nil && f.IsError() {
				own.Errors++
			}
		}
	}
	for _, rail := range rails {
		rail.Latency = spreadOf(rail.cells, func(c cell) float64 { return c.LatencyUS })
		rail.Gbps = spreadOf(rail.cells, func(c cell) float64 { return c.Gbps })
	}
	return rails
}

// Devices names those of its endpoints.
func (r *rail) Devices() string {
	const most = 4
	var names []string
	for _, e := range r.Endpoints {
		if e.Device != "" && !slices.Contains(names, e.Device) && len(names) <= most {
			names = append(names, e.Device)
		}
	}
	if len(names) > most {
		names[most] = "others"
	}
	return strings.Join(names, ", ")
}

// Tally counts its directions by their states.
func (r *rail) Tally() string {
	counts := make(map[State]int)
	for _, c := range r.cells {
		counts[c.State]++
	}
	if r.Errors > 0 && counts[Passed] == len(r.cells) { // The fault is one that comes and goes, or that only some flows meet.
		return fmt.Sprintf("%s, though no single one of its %d directions shows a fault", finding.Count(r.Errors, "error"), len(r.cells))
	}
	parts := []string{fmt.Sprintf("%d of %d directions passed", counts[Passed], len(r.cells))}
	for _, state := range []State{Failed, Slow, Unconfirmed, Skipped} {
		if counts[state] > 0 {
			parts = append(parts, fmt.Sprint(counts[state], " ", state))
		}
	}
	return strings.Join(parts, ", ")
}

// Headline is the verdict's reason, in one sentence.
func (r *Report) Headline() string {
	byState := make(map[State][]string)
	for _, h := range r.Hosts {
		byState[h.State] = append(byState[h.State], h.Name)
	}
	text := fmt.Sprintf("%d of %d hosts passed", len(byState[Passed]), len(r.Hosts))
	atFault := "at fault"
	if inNetwork := r.networkHeadline(); inNetwork != "" {
		text, atFault = inNetwork, "also at fault"
	}
	for _, part := range []struct {
		state State
		label string
	}{{Failed, atFault}, {Skipped, "not fully tested"}} {
		const longestList = 100
		names := byState[part.state]
		if list := hostlist.Compress(names); len(list) > longestList {
			text += fmt.Sprintf("; %d are %s", len(names), part.label)
		} else if names != nil {
			text += fmt.Sprintf("; %s: %s", part.label, list)
		}
	}
	if r.Mended != nil {
		changes := make(map[finding.Change]int)
		for _, f := range r.Findings {
			changes[f.Change]++
		}
		text += fmt.Sprintf("; findings: %d mended, %d remaining, %d new", len(r.Mended), changes[finding.Remains], changes[finding.IsNew])
	}
	return text
}

// Subject returns what a finding is about: its hosts, or else its part of the network.
func Subject(f finding.Finding) string {
	if f.Hosts == nil && f.Place == "" && f.Rail != "" {
		return "the rail " + f.Rail
	}
	return cmp.Or(hostlist.Compress(f.Hosts), f.Place, "the network")
}

// networkHeadline is empty unless an error names no host.
func (r *Report) networkHeadline() (text string) {
	const mostNamed = 3
	var named []string
	for _, f := range r.Findings {
		if f.IsError() && f.Hosts == nil {
			text = "a fault was found that is in no one host"
			if f.Place != "" && !slices.Contains(named, f.Place) {
				named = append(named, f.Place)
			}
		}
	}
	if len(named) > mostNamed {
		named = append(named[:mostNamed], "more")
	}
	if named != nil {
		return "the network is at fault: " + strings.Join(named, "; and ")
	}
	return text
}

// Covered returns what the verdict covers, as lines for people.
func (r *Report) Covered() []string {
	if r.Coverage == nil {
		return nil
	}
	lines := r.Coverage.Lines()
	if r.IsQuick {
		lines[len(lines)-1] += "; with --quick, only a few partners for each port"
	}
	var patterns []string
	for _, l := range r.Loads {
		if !slices.Contains(patterns, string(l.Pattern)) {
			patterns = append(patterns, string(l.Pattern))
		}
	}
	if patterns != nil {
		lines[len(lines)-1] += "; under load: " + strings.Join(patterns, ", ")
	}
	if patterns != nil && r.Settings != nil && r.Settings.LoadsGPUs {
		lines[len(lines)-1] += ", in GPU memory"
	}
	return lines
}

// HasSwitch reports whether some rail is known to have that switch.
func (r *Report) HasSwitch(name string) bool {
	return slices.ContainsFunc(r.Networks, func(n Network) bool {
		return slices.ContainsFunc(n.Switches, func(s Switch) bool { return s.Name == name })
	})
}

// HasCable reports whether some rail is known to have a cable between two switches.
func (r *Report) HasCable(a, b string) bool {
	return slices.ContainsFunc(r.Networks, func(n Network) bool {
		i := slices.IndexFunc(n.Switches, func(s Switch) bool { return s.Name == a })
		j := slices.IndexFunc(n.Switches, func(s Switch) bool { return s.Name == b })
		return slices.Contains(n.Cables, [2]int{min(i, j), max(i, j)})
	})
}

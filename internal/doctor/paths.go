package doctor

// If a routed link loses packets or has dead flows, the doctor traces some flows that fail and some that work.

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
)

// A pathComparison has the routers of some flows in one direction, by their names. A router that has not answered is silentHop.
type pathComparison struct {
	direction        direction
	failing, working [][]string
}

const silentHop = "*"

// comparePaths leaves c.paths nil if it cannot trace. The paths only add to a finding, so that is no failure.
func (c *check) comparePaths(ctx context.Context) error {
	const packetsPerFlow, traceLimit = 256, 10 * time.Second
	t := c.lossTests()[0]
	s := &survey{agents: c.agents, medium: probe.PlainIP, size: t.largest(),
		plan: SurveyPlan{Class: c.class().Class, Flows: probe.FlowCount, Packets: probe.FlowCount, IsGentle: true, Limit: 2 * time.Second}}
	if t.lossTest == c.rdma {
		s.medium = probe.RDMA
	}
	if c.badFlows() == "" {
		s.plan.Packets *= packetsPerFlow
	}
	ctx, cancel := context.WithTimeout(ctx, traceLimit)
	defer cancel()
	if counts, err := s.countEachFlow(ctx, probe.FirstChosenPort); err == nil {
		c.paths = c.traceWorstAndBest(ctx, counts)
	}
	return nil
}

func (c *check) traceWorstAndBest(ctx context.Context, counts FlowCounts) *pathComparison {
	var failing, working [2][]int
	for dir, flows := range counts.Flows {
		for flow, one := range flows {
			if one.Lost > 0 {
				failing[dir] = append(failing[dir], flow)
			} else if one.Sent > 0 {
				working[dir] = append(working[dir], flow)
			}
		}
	}
	dir := out
	if len(failing[back]) > len(failing[out]) {
		dir = back
	}
	const each = agent.MaxTracedOfLink / 2
	bad, good := failing[dir][:min(len(failing[dir]), each)], working[dir][:min(len(working[dir]), each)]
	if len(bad) == 0 {
		return nil
	}
	traced, err := call(ctx, c.agents[dir], agent.TraceFlows, slices.Concat(bad, good))
	if err != nil || len(traced.Paths) != len(bad)+len(good) || len(traced.Paths[0]) == 0 {
		return nil
	}
	names, paths := inet.Names(ctx, slices.Concat(traced.Paths...)), make([][]string, len(traced.Paths))
	for i, path := range traced.Paths {
		for _, hop := range path {
			paths[i] = append(paths[i], hopName(hop, names))
		}
	}
	return &pathComparison{direction: dir, failing: paths[:len(bad)], working: paths[len(bad):]}
}

func hopName(hop netip.Addr, names map[netip.Addr]string) string {
	if !hop.IsValid() {
		return silentHop
	}
	return cmp.Or(names[hop], hop.String())
}

// lines has one line for each different path. between names the two ends.
func (p *pathComparison) lines(between string) (lines []string) {
	for i, paths := range [][][]string{p.failing, p.working} {
		var texts []string
		for _, path := range paths {
			texts = append(texts, strings.Join(path, " > "))
		}
		slices.Sort(texts)
		for _, text := range slices.Compact(slices.Clone(texts)) {
			count := len(slices.DeleteFunc(slices.Clone(texts), func(other string) bool { return other != text }))
			flows := finding.Count(count, []string{"failing flow", "working flow"}[i])
			lines = append(lines, fmt.Sprintf("traced path of %s %s: %s", flows, between, text))
		}
	}
	return lines
}

// difference names the first hop that all failing flows share, and that some working flow avoids. It may be empty.
func (p *pathComparison) difference() string {
	const leastFailing = 3
	if len(p.failing) < leastFailing {
		return ""
	}
	for hop, shared := range p.failing[0] {
		avoids := func(path []string) bool { return hop < len(path) && path[hop] != shared && path[hop] != silentHop }
		other := slices.IndexFunc(p.working, avoids)
		if other < 0 || slices.ContainsFunc(p.failing, avoids) {
			continue
		}
		failing := "pass " + shared
		if shared == silentHop {
			if slices.ContainsFunc(p.failing, func(path []string) bool { return hop < len(path) && path[hop] != silentHop }) {
				continue
			}
			failing = "get no answer"
		}
		return fmt.Sprintf(" The paths differ at hop %d: the failing flows %s there, and a working flow passes %s.",
			hop+1, failing, p.working[other][hop])
	}
	return ""
}

// addPaths adds the comparison to the report, and to the finding that it explains.
func (d *diagnosis) addPaths() {
	if d.paths == nil {
		return
	}
	if i := slices.IndexFunc(d.found, func(f finding.Finding) bool { return f.Cause == finding.BadPath || f.Cause == finding.Loss }); i >= 0 {
		d.found[i].Text += d.paths.difference()
	}
	d.checks = append(d.checks, d.paths.lines(d.describe(d.paths.direction))...)
}

func (r *results) someFlowsFail() bool {
	tests := r.lossTests()
	return tests != nil && !tests[0].lossTooHigh && (r.badFlows() != "" || r.loss() != nil)
}

package fabric

// This file stores the findings about links and switches, and keeps the tests of pairs away from those parts.

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/topology"
)

func isHostLink(part topology.Part) bool { return part.Kind == topology.HostLink }

// blameParts makes the findings. It then divides the endpoints into groups whose pairs cannot meet any of the faults.
func (r *run) blameParts(ctx context.Context, c *chart, culprits []culprit) {
	var ofHosts []culprit
	var ofSwitches []topology.Part
	for _, one := range culprits {
		switch parts := c.candidates(one); {
		case one.example == nil || len(r.Hosts) == 2 && slices.ContainsFunc(parts, isHostLink): // The doctor can say more about two hosts.
		case len(parts) == 1 && isHostLink(parts[0]):
			ofHosts = append(ofHosts, one)
		default:
			r.findInSwitches(c.rail, c.findingFor(one, parts))
			ofSwitches = append(ofSwitches, parts...)
		}
	}
	r.blameHostLinks(ctx, c, ofHosts, ofSwitches == nil)
	c.setApart(ofSwitches)
}

func (r *model) findInSwitches(rail *rail, f finding.Finding) {
	isSame := func(old located) bool {
		return old.rail == rail && old.Cause == f.Cause && old.Hosts == nil &&
			slices.Equal(old.Links, f.Links) && slices.Equal(old.Switches, f.Switches)
	}
	if !slices.ContainsFunc(r.findings, isSame) {
		r.findings = append(r.findings, located{Finding: f, rail: rail})
	}
}

// blameHostLinks has the doctor examine a host whose flows are dead, since a setting of the host is the usual cause.
// If the switches have a fault too, only a partner at the same leaf can be trusted.
func (r *run) blameHostLinks(ctx context.Context, c *chart, culprits []culprit, areSwitchesHealthy bool) {
	ends, pairs := make([]*endpoint, len(culprits)), make([]pair, len(culprits))
	for i, one := range culprits {
		ends[i] = c.ends[c.Part(one.Part).Index]
		ends[i].group = &faultyGroup{size: 1}
	}
	for i, one := range culprits {
		e, partner := ends[i], one.example.bundle.other(ends[i])
		if !areSwitchesHealthy || partner.group != nil {
			partner = cmp.Or(goodPartners(pair{e, &endpoint{}}, 1)...)
		}
		if one.cause == finding.BadPath && partner != nil && (areSwitchesHealthy || partner.leaf == e.leaf) {
			pairs[i] = pair{e, partner}
		}
	}
	found := r.examine(ctx, slices.DeleteFunc(slices.Clone(pairs), func(p pair) bool { return p[0] == nil })...)
	for i, one := range culprits {
		e, own := ends[i], c.findingFor(one, c.candidates(one))
		cures := map[finding.Cause]finding.Cure{finding.Slow: slowCure(e), finding.Loss: doctor.LossCure(e.Endpoint)}
		own.Cure = cmp.Or(cures[one.cause], own.Cure).NarrowedTo(e.host.name)
		if all := found[pairs[i]]; all != nil {
			own.Cause, own.Cure, own.Text = all[0].Cause, all[0].Cure.NarrowedTo(e.host.name), fmt.Sprintf("%v is at fault. %s", e, all[0].Text)
		}
		r.find(own, e)
	}
}

// setApart makes a group of each leaf whose flows to other leaves can meet one of the parts.
func (c *chart) setApart(parts []topology.Part) {
	isApart, isBroken, isEnd := make(map[int]bool), make(map[int]bool), make(map[int]bool)
	areAllApart := false
	for _, part := range parts {
		switch {
		case part.Kind == topology.HostLink:
			isEnd[part.Index] = true
		case part.Kind == topology.Uplinks:
			isApart[part.Index] = true
		case part.Kind == topology.WholeSwitch && c.Switches[part.Index].Ends > 0:
			isBroken[part.Index] = true
		case part.Kind == topology.SwitchLink && c.Switches[part.Link.From].Ends > 0: // The leaves have the lowest indexes.
			isApart[part.Link.From] = true
			areAllApart = areAllApart || c.Switches[part.Link.To].Ends > 0
		default:
			areAllApart = true
		}
	}
	groups, last := make(map[int]*faultyGroup), make(map[int]*endpoint)
	for i, e := range c.ends {
		switch leaf := c.Leaves[i]; {
		case e.group != nil:
		case isBroken[leaf] || isEnd[i] || leaf == topology.Unknown && parts != nil:
			e.group = &faultyGroup{size: 1}
		case isApart[leaf] || areAllApart:
			groups[leaf] = cmp.Or(groups[leaf], &faultyGroup{size: c.Switches[leaf].Ends})
			e.group = groups[leaf]
			if neighbour := last[leaf]; neighbour != nil && neighbour.host != e.host {
				c.rail.neighbours = append(c.rail.neighbours, pair{neighbour, e})
			}
			last[leaf] = e
		}
	}
}

// pairWithinLeaves gives a quick run one pair within each leaf, with which the pairs between leaves can be compared.
func (c *chart) pairWithinLeaves() {
	first, isPaired := make(map[int]*endpoint), make(map[int]bool)
	for i, e := range c.ends {
		leaf := c.Leaves[i]
		first[leaf] = cmp.Or(first[leaf], e)
		if first[leaf].host != e.host && !isPaired[leaf] && leaf != topology.Unknown {
			isPaired[leaf], c.rail.neighbours = true, append(c.rail.neighbours, pair{first[leaf], e})
		}
	}
}

// wholeLeaves returns the names of the leaves, if some endpoints are all that those leaves have.
func wholeLeaves(members []*endpoint) (leaves []string) {
	for _, e := range members {
		if e.leaf == "" || len(members) == 1 {
			return nil
		}
		if !slices.Contains(leaves, e.leaf) {
			leaves = append(leaves, e.leaf)
		}
	}
	count := 0
	for _, e := range members[0].rail.endpoints {
		if e.isUp() && e.group == nil && slices.Contains(leaves, e.leaf) {
			count++
		}
	}
	if count > len(members) {
		return nil
	}
	return leaves
}

// findNarrowPaths is for a small MTU that no link explains, as at the port of a leaf to its hosts.
func (r *model) findNarrowPaths(c *chart) {
	for f := range flowsOf(c.bundles) {
		if router := f.bundle.narrowAt[f.direction]; router.IsValid() {
			text := fmt.Sprintf("In the rail %s, the router %v reports that full-size packets from %v to %v are too large.",
				c.rail.name, router, f.from(), f.to())
			r.findInSwitches(c.rail, finding.New(finding.MTUMismatch, nil, c.cureFor(finding.MTUBlackHole), text))
			return
		}
	}
}

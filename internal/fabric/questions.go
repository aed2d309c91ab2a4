package fabric

// This file chooses the flows whose retest would tell a suspect from its rivals.

import (
	"context"
	"slices"

	"github.com/krpingd/krpingd/internal/topology"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/locate"
)

// find takes the counts that countOf gives for each flow. It leaves out a flow that has sent nothing.
func (c *chart) find(background float64, countOf func(*flow) doctor.FlowCount) []locate.Fault {
	evidence := locate.Evidence{Costs: c.Costs(), Background: background}
	for f := range flowsOf(c.bundles) {
		if count := countOf(f); count.Sent > 0 {
			evidence.Flows = append(evidence.Flows, locate.Flow{Crossings: f.crossings, Sent: count.Sent, Lost: count.Lost})
		}
	}
	return locate.Find(evidence)
}

// A question selects the flows whose retest would tell something.
type question func(*flow) bool

// flowsPerQuestion flows, each of another bundle, are retested in each round.
const flowsPerQuestion = 3

// choose returns flows for each question. It prefers those with the lowest cost, and never takes one whose cost is negative.
func (c *chart) choose(questions []question, costOf func(*flow) int) (chosen []*flow) {
	most := flowsPerQuestion
	if c.isInfiniBand() { // A bundle has only one path there.
		most *= 4
	}
	for _, isAsked := range questions {
		var best []*flow
		for f := range flowsOf(c.bundles) {
			isFull := len(best) == most
			if isFull && costOf(best[len(best)-1]) == 0 {
				break
			}
			if costOf(f) < 0 || !isAsked(f) || slices.ContainsFunc(best, func(other *flow) bool { return other.bundle == f.bundle }) {
				continue
			}
			best = append(best, f)
			slices.SortStableFunc(best, func(a, b *flow) int { return costOf(a) - costOf(b) })
			best = best[:min(len(best), most)]
		}
		chosen = append(chosen, slices.DeleteFunc(best, func(f *flow) bool { return slices.Contains(chosen, f) })...)
	}
	return chosen
}

// questionsAbout asks for the flows that tell each fault from its rivals. It asks nothing about a rival that has the very same flows.
// The hosts behind a link that is in doubt first get new partners, because the paths to their old partners may be at fault too.
func (r *run) questionsAbout(ctx context.Context, c *chart, faults []locate.Fault) (questions []question) {
	var added []*bundle
	for _, fault := range faults {
		for _, id := range append(slices.Clone(fault.Rivals), fault.Part) {
			part := c.Part(id)
			end := slices.Index(c.Leaves, part.Link.From)
			if isHostLink(part) {
				end = part.Index
			}
			if fault.Rivals != nil && part.Kind <= topology.SwitchLink && end >= 0 {
				added = append(added, c.newPartnersNear(end)...)
			}
		}
	}
	r.addBundles(ctx, c, added)
	for _, fault := range faults {
		before := len(questions)
		for _, rival := range fault.Rivals {
			for _, parts := range [][2]locate.Part{{fault.Part, rival}, {rival, fault.Part}} {
				separates := func(f *flow) bool { return f.crosses(parts[0]) && !f.crosses(parts[1]) }
				if c.choose([]question{separates}, func(*flow) int { return 0 }) != nil {
					questions = append(questions, separates)
				}
			}
		}
		if len(questions) > before {
			questions = append(questions, func(f *flow) bool { return f.crosses(fault.Part) })
		}
	}
	return questions
}

// newPartnersNear returns a bundle for an end and one for another end at its leaf, if they can have new partners.
func (c *chart) newPartnersNear(end int) (bundles []*bundle) {
	width, ends := firstWidth, []int{end}
	if c.isInfiniBand() {
		width = 1
	}
	for step := 1; step < len(c.ends) && len(ends) == 1; step++ {
		if other := (end + step) % len(c.ends); c.Leaves[other] == c.Leaves[end] {
			ends = append(ends, other)
		}
	}
	for _, i := range ends {
		if p := (pair{c.ends[i], c.partnerFor(c.ends[i])}); p[1] != nil && c.isNew(p) {
			bundles = append(bundles, c.newBundle(p, width))
		}
	}
	return bundles
}

// withDroppedSuspects makes the suspects that were not confirmed the rivals of each fault that was no suspect.
// The retests have few flows, and may have found that fault only for lack of the right ones.
func withDroppedSuspects(faults, suspects []locate.Fault) []locate.Fault {
	isIn := func(all []locate.Fault, one locate.Fault) bool {
		return slices.ContainsFunc(all, func(other locate.Fault) bool { return other.Part == one.Part })
	}
	faults = slices.Clone(faults)
	for i, fault := range faults {
		for _, suspect := range suspects {
			if !isIn(suspects, fault) && !isIn(faults, suspect) {
				faults[i].Rivals = append(slices.Clip(faults[i].Rivals), suspect.Part)
			}
		}
	}
	return faults
}

func crossesAny(f *flow, faults []locate.Fault) bool {
	return slices.ContainsFunc(faults, func(fault locate.Fault) bool { return locate.ChanceOf(f.crossings, fault.Part) > 0 })
}

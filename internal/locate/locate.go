// Package locate finds the faulty parts of a network from the packets that its flows have lost. It does no I/O.
//
// It chooses the set of faults that makes the counts most likely, after a cost for each fault. A flow that loses nothing is
// evidence for every part on its path, so a healthy part is not blamed merely because many bad flows cross it.
package locate

import (
	"cmp"
	"math"
	"slices"
)

// A Part is an index into [Evidence.Costs]. The caller decides what the parts are.
type Part int32

// A Crossing says that a flow passes through a part. Chance is below 1 if the flow's path is not certain.
type Crossing struct {
	Part   Part
	Chance float32
}

// A Flow is packets that have all taken one path. Each part is at most once in Crossings.
type Flow struct {
	Crossings  []Crossing
	Sent, Lost int
}

// ChanceOf returns the probability that a flow with these crossings passes through a part.
func ChanceOf(crossings []Crossing, part Part) float64 {
	for _, c := range crossings {
		if c.Part == part {
			return float64(c.Chance)
		}
	}
	return 0
}

// A Cost is how much a fault must add to the log likelihood. Whole is for a fault that affects all flows through the
// part, and Partial is for a fault that affects only some of them.
type Cost struct{ Whole, Partial float64 }

// Evidence is the input of [Find].
type Evidence struct {
	Flows []Flow
	Costs []Cost
	// Background is the share of packets that a healthy path may lose. It must be above 0.
	Background float64
}

// A Fault is a part that loses packets. It affects Share of the flows that cross it, and those flows lose Rate of their packets.
type Fault struct {
	Part        Part
	Rate, Share float64
	// Rivals has the parts that could take its place, because they explain the counts nearly as well.
	Rivals []Part
}

const (
	// Margin is the log likelihood by which a fault must beat every other explanation to have no rival. That is odds of 3,000 to 1.
	Margin = 8
	// maxFaults and maxRivals bound the search.
	maxFaults, maxRivals = 128, 8
)

// Find returns the most likely faults, in the order of their parts.
func Find(e Evidence) []Fault {
	s := newSearch(e)
	s.extend(s.partsOfLosses(), nil)
	// A greedy search can take one switch for two of its links. Banning each fault in turn corrects that.
	const mostPasses = 3
	for range mostPasses {
		if !s.improve() {
			break
		}
	}
	var faults []Fault
	for _, f := range slices.Clone(s.chosen) {
		faults = append(faults, Fault{Part: f.part, Rate: f.rate, Share: f.share, Rivals: s.rivalsOf(f.part)})
	}
	slices.SortFunc(faults, func(a, b Fault) int { return cmp.Compare(a.Part, b.Part) })
	return faults
}

// A search holds a set of faults, and the score of that set.
type search struct {
	Evidence
	// through has the flows of each part. It is empty for a part whose flows have lost nothing.
	through [][]passage
	// lossy has, for each part, only the flows that have lost packets.
	lossy  [][]passage
	chosen []hypothesis
	// hits has the chosen faults on each flow's path.
	hits [][]hit
	// score is the log likelihood less the costs, compared with having no fault.
	score float64
}

type passage struct {
	flow   int32
	chance float32
}

type hypothesis struct {
	part        Part
	rate, share float64
}

func newSearch(e Evidence) *search {
	s := &search{Evidence: e, through: make([][]passage, len(e.Costs)), lossy: make([][]passage, len(e.Costs)), hits: make([][]hit, len(e.Flows))}
	for i, f := range e.Flows {
		if f.Lost > 0 {
			for _, c := range f.Crossings {
				s.lossy[c.Part] = append(s.lossy[c.Part], passage{int32(i), c.Chance})
			}
		}
	}
	for i, f := range e.Flows {
		for _, c := range f.Crossings {
			if s.lossy[c.Part] != nil {
				s.through[c.Part] = append(s.through[c.Part], passage{int32(i), c.Chance})
			}
		}
	}
	return s
}

func (s *search) partsOfLosses() (parts []Part) {
	for part, flows := range s.lossy {
		if flows != nil {
			parts = append(parts, Part(part))
		}
	}
	return parts
}

// neighboursOf returns every part that shares a lossy flow with the given part.
func (s *search) neighboursOf(part Part) (parts []Part) {
	for _, p := range s.lossy[part] {
		for _, c := range s.Flows[p.flow].Crossings {
			parts = append(parts, c.Part)
		}
	}
	slices.Sort(parts)
	return slices.Compact(parts)
}

func (s *search) has(part Part) bool {
	return slices.ContainsFunc(s.chosen, func(h hypothesis) bool { return h.part == part })
}

func (s *search) add(h hypothesis, gain float64) {
	s.chosen, s.score = append(s.chosen, h), s.score+gain
	for _, p := range s.through[h.part] {
		s.hits[p.flow] = append(s.hits[p.flow], hit{h.part, float64(p.chance) * h.share, math.Log1p(-h.rate)})
	}
}

// remove takes a chosen fault away, and returns what its part's flows look like without it.
func (s *search) remove(part Part) tally {
	i := slices.IndexFunc(s.chosen, func(h hypothesis) bool { return h.part == part })
	h := s.chosen[i]
	s.chosen = slices.Delete(s.chosen, i, i+1)
	for _, p := range s.through[part] {
		s.hits[p.flow] = slices.DeleteFunc(s.hits[p.flow], func(h hit) bool { return h.part == part })
	}
	t := s.tallyOf(part)
	s.score -= t.gain(h.rate, h.share)
	return t
}

// extend adds the best of the candidates for as long as one pays its cost. Each addition may make earlier faults needless.
func (s *search) extend(candidates, banned []Part) {
	for step := 0; step < 2*maxFaults && len(s.chosen) < maxFaults; step++ {
		best, gain := s.bestOf(candidates, banned)
		if gain <= 0 {
			return
		}
		s.add(best, gain)
		s.refitAround(best.part)
	}
}

// bestOf tries the candidates in the order of what they could gain at most, and so skips nearly all of them.
func (s *search) bestOf(candidates, banned []Part) (best hypothesis, bestGain float64) {
	type bounded struct {
		part Part
		most float64
	}
	var worthTrying []bounded
	room := make(map[int32]float64)
	for _, part := range candidates {
		most := -min(s.Costs[part].Whole, s.Costs[part].Partial)
		for _, p := range s.lossy[part] {
			if _, isKnown := room[p.flow]; !isKnown {
				room[p.flow] = s.roomOf(p.flow)
			}
			most += room[p.flow]
		}
		if most > 0 && !slices.Contains(banned, part) && !s.has(part) {
			worthTrying = append(worthTrying, bounded{part, most})
		}
	}
	slices.SortStableFunc(worthTrying, func(a, b bounded) int { return cmp.Compare(b.most, a.most) })
	for _, b := range worthTrying {
		if b.most <= bestGain {
			break
		}
		if h, gain := s.tallyOf(b.part).fit(); gain > bestGain {
			best, bestGain = h, gain
		}
	}
	return best, bestGain
}

// refitAround fits again each fault that shares a lossy flow with a part, and drops the faults that no longer pay.
func (s *search) refitAround(part Part) {
	var near []Part
	for _, p := range s.lossy[part] {
		for _, h := range s.hits[p.flow] {
			if h.part != part && !slices.Contains(near, h.part) {
				near = append(near, h.part)
			}
		}
	}
	if near != nil && s.has(part) {
		near = append(near, part)
	}
	for _, other := range near {
		if h, gain := s.remove(other).fit(); gain > 0 {
			s.add(h, gain)
		}
	}
}

// replace finds the best set of faults in which the first banned part is healthy, and the other banned parts stay so.
func (s *search) replace(banned []Part) {
	s.remove(banned[0])
	s.refitAround(banned[0])
	s.extend(s.neighboursOf(banned[0]), banned)
}

// save returns a function that brings back the present set of faults.
func (s *search) save() (restore func()) {
	chosen, score := slices.Clone(s.chosen), s.score
	return func() {
		for _, h := range slices.Clone(s.chosen) {
			if !slices.Contains(chosen, h) {
				s.remove(h.part)
			}
		}
		for _, h := range chosen {
			if !s.has(h.part) {
				s.add(h, 0)
			}
		}
		s.score = score
	}
}

func (s *search) improve() (hasImproved bool) {
	const noise = 0.1
	for _, h := range slices.Clone(s.chosen) {
		if !s.has(h.part) {
			continue
		}
		before, restore := s.score, s.save()
		s.replace([]Part{h.part})
		if s.score > before+noise {
			hasImproved = true
		} else {
			restore()
		}
	}
	return hasImproved
}

func (s *search) rivalsOf(part Part) (rivals []Part) {
	best, restore := s.score, s.save()
	isOwn := make(map[Part]bool)
	for _, h := range s.chosen {
		isOwn[h.part] = true
	}
	for found := -1; found < len(rivals) && len(rivals) < maxRivals; {
		found = len(rivals)
		s.replace(append([]Part{part}, rivals...))
		for _, h := range s.chosen {
			if s.score > best-Margin && !isOwn[h.part] {
				rivals = append(rivals, h.part)
			}
		}
		restore()
	}
	return rivals
}

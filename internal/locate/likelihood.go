package locate

// A fault affects a flow with some probability, and an affected flow loses each packet independently. The likelihood of
// a flow is therefore a mixture of binomials, with one term for each subset of the faults on its path.

import (
	"math"
	"slices"
)

// A hit is a chosen fault, as one flow meets it.
type hit struct {
	part                Part
	chance, logSurvival float64
}

// A term is one way in which the chosen faults may affect a flow.
type term struct{ logWeight, logSurvival float64 }

func (s *search) termsOf(flow int32) []term {
	const mostTerms = 16
	terms := []term{{0, math.Log1p(-s.Background)}}
	for _, h := range s.hits[flow] {
		for i, t := range slices.Clone(terms) {
			if h.chance >= 1 || len(terms) >= mostTerms {
				terms[i].logSurvival += h.chance * h.logSurvival
				continue
			}
			terms[i].logWeight += math.Log1p(-h.chance)
			terms = append(terms, term{t.logWeight + math.Log(h.chance), t.logSurvival + h.logSurvival})
		}
	}
	return terms
}

// logSum returns the logarithm of the sum of two numbers that are given as logarithms.
func logSum(a, b float64) float64 {
	if math.IsInf(min(a, b), -1) {
		return max(a, b)
	}
	return max(a, b) + math.Log1p(math.Exp(-math.Abs(a-b)))
}

// logLikelihood is that of a flow's counts if its packets must also survive a further fault. It leaves out the binomial coefficient.
func logLikelihood(terms []term, sent, lost int, furtherLogSurvival float64) float64 {
	sum := math.Inf(-1)
	for _, t := range terms {
		survival := t.logSurvival + furtherLogSurvival
		one := t.logWeight + float64(sent-lost)*survival
		if lost > 0 {
			one += float64(lost) * math.Log(-math.Expm1(survival))
		}
		sum = logSum(sum, one)
	}
	return sum
}

// roomOf returns the most that any further fault could add to the log likelihood of a flow that has lost packets.
func (s *search) roomOf(flow int32) float64 {
	f := s.Flows[flow]
	rate := float64(f.Lost) / float64(f.Sent)
	best := float64(f.Lost) * math.Log(rate)
	if f.Lost < f.Sent {
		best += float64(f.Sent-f.Lost) * math.Log1p(-rate)
	}
	return best - logLikelihood(s.termsOf(flow), f.Sent, f.Lost, 0)
}

// A tally is the flows through one part, in groups that have the same likelihood.
type tally struct {
	part   Part
	cost   Cost
	groups []group
}

type group struct {
	groupKey
	count int
	terms []term
	// without is the log likelihood of one flow if the part is healthy.
	without float64
}

type groupKey struct {
	sent, lost int
	chance     float32
	// hits is a hash of the chosen faults on the path.
	hits uint64
}

func (s *search) tallyOf(part Part) tally {
	const prime = 1099511628211
	t, index, last := tally{part: part, cost: s.Costs[part]}, make(map[groupKey]int), -1
	for _, p := range s.through[part] {
		key := groupKey{sent: s.Flows[p.flow].Sent, lost: s.Flows[p.flow].Lost, chance: p.chance}
		for _, h := range s.hits[p.flow] {
			key.hits = ((key.hits^uint64(h.part+1))*prime ^ math.Float64bits(h.chance)) * prime
		}
		if last < 0 || t.groups[last].groupKey != key { // Neighbours are usually alike.
			var isKnown bool
			last, isKnown = index[key]
			if !isKnown {
				terms := s.termsOf(p.flow)
				last, index[key] = len(t.groups), len(t.groups)
				t.groups = append(t.groups, group{groupKey: key, terms: terms, without: logLikelihood(terms, key.sent, key.lost, 0)})
			}
		}
		t.groups[last].count++
	}
	return t
}

// gain returns what a fault of the part adds to the score.
func (t tally) gain(rate, share float64) float64 {
	gain, logSurvival := -t.cost.Whole, math.Log1p(-rate)
	if share < 1 {
		gain = -t.cost.Partial
	}
	for _, g := range t.groups {
		with := logLikelihood(g.terms, g.sent, g.lost, logSurvival) - g.without
		if chance := float64(g.chance) * share; chance < 1 {
			with = logSum(math.Log1p(-chance), math.Log(chance)+with)
		}
		gain += float64(g.count) * with
	}
	return gain
}

// Rates and shares are searched as log odds. These bounds are rates of 1 in 8,000 and of all packets, and shares of 1 in 3,000 and 3 in 4.
const (
	lowestRate, highestRate   = -9, 15
	lowestShare, highestShare = -8, 1.1
	gridStep                  = 1.5
)

func fromLogOdds(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

// fit returns the fault of the part that gains the most.
func (t tally) fit() (hypothesis, float64) {
	rate, gain := maximise(lowestRate, highestRate, func(x float64) float64 { return t.gain(fromLogOdds(x), 1) })
	best := hypothesis{t.part, fromLogOdds(rate), 1}
	// The rate and the share of a partial fault are fitted in turn.
	const turns = 2
	share, partialGain := -1.0, 0.0
	for range turns {
		rate, _ = maximise(lowestRate, highestRate, func(x float64) float64 { return t.gain(fromLogOdds(x), fromLogOdds(share)) })
		share, partialGain = maximise(lowestShare, highestShare, func(x float64) float64 { return t.gain(fromLogOdds(rate), fromLogOdds(x)) })
	}
	if partialGain > gain {
		return hypothesis{t.part, fromLogOdds(rate), fromLogOdds(share)}, partialGain
	}
	return best, gain
}

// maximise searches a coarse grid, because f may have several peaks. It then halves the step around the best point.
func maximise(low, high float64, f func(float64) float64) (at, best float64) {
	const finestStep = 0.02
	best = math.Inf(-1)
	try := func(x float64) {
		if x < low || x > high {
			return
		}
		if value := f(x); value > best {
			at, best = x, value
		}
	}
	for x := high; x >= low; x -= gridStep {
		try(x)
	}
	for step := gridStep / 2; step > finestStep; step /= 2 {
		centre := at
		try(centre - step)
		try(centre + step)
	}
	return at, best
}

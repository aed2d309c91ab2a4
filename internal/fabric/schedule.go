package fabric

import (
	"fmt"
	"iter"
	"slices"
)

// A pair is two endpoints of one rail, on two hosts.
type pair [2]*endpoint

// key is the same for both orders.
func (p pair) key() pair {
	if p[0].id > p[1].id {
		return pair{p[1], p[0]}
	}
	return p
}

func (p pair) isUp() bool { return p[0].isUp() && p[1].isUp() }

func (p pair) isInOneGroup() bool { return p[0].group == p[1].group }

const (
	// The first ringRounds rounds give every endpoint a partner, and join them all. That is enough for an optional class.
	quickRounds, ringRounds = 4, 2
	// maxPairs is a little over eight rails of 1,024. Their results take about 5 GiB.
	maxPairs = 5_000_000
)

// roundsOf lists the rounds for n endpoints, which in all give each pair once. Of the quick ones, the first two
// make a ring through all, and the others reach across it.
func roundsOf(n int, isQuick bool) (rounds []int) {
	count := n - 1 + n%2
	if isQuick && count > quickRounds {
		return []int{0, 1, max(count/3, 2), max(count*3/4, 3)}
	}
	for round := range count {
		rounds = append(rounds, round)
	}
	return rounds
}

// matching gives the pairs of one round, by the circle method: all but one stand in a circle, and each meets its
// mirror image. With n odd, the one on the mirror's axis has no partner.
func matching(n, round int) iter.Seq2[int, int] {
	circle := n - 1 + n%2
	return func(yield func(int, int) bool) {
		if circle < n && !yield(round, circle) {
			return
		}
		for step := 1; step <= circle/2; step++ {
			if !yield((round+step)%circle, (round-step+circle)%circle) {
				return
			}
		}
	}
}

// schedule gives the pairs round by round, with the rails side by side.
func (r *model) schedule(rails ...*rail) iter.Seq[pair] {
	rails = slices.DeleteFunc(slices.Clone(rails), func(rail *rail) bool { return !rail.isTestable() })
	rounds, longest := make([][]int, len(rails)), 0
	for i, rail := range rails {
		rounds[i] = roundsOf(len(rail.endpoints), r.IsQuick)
		if rail.class.IsOptional {
			rounds[i] = rounds[i][:min(len(rounds[i]), ringRounds)]
		}
		longest = max(longest, len(rounds[i]))
	}
	return func(yield func(pair) bool) {
		for turn := range longest {
			for i, rail := range rails {
				if turn < len(rounds[i]) && !rail.yieldRound(rounds[i][turn], yield) {
					return
				}
			}
		}
	}
}

func (r *rail) yieldRound(round int, yield func(pair) bool) bool {
	for a, b := range matching(len(r.endpoints), round) {
		if p := (pair{r.endpoints[a], r.endpoints[b]}); p[0].host != p[1].host && !yield(p.key()) {
			return false
		}
	}
	return true
}

func (r *model) checkSize() error {
	const maxEndpoints = 1 << 16
	pairs := 0
	for _, rail := range r.rails {
		if n := len(rail.endpoints); rail.isTestable() {
			pairs += n * (n - 1) / 2
		}
	}
	switch {
	case len(r.endpoints) > maxEndpoints:
		return fmt.Errorf("there are %d endpoints, and the limit is %d: give fewer hosts, or one --network", len(r.endpoints), maxEndpoints)
	case pairs > maxPairs && !r.IsQuick:
		return fmt.Errorf("there are %d pairs, and the limit is %d: give --quick, fewer hosts or one --network", pairs, maxPairs)
	}
	return nil
}

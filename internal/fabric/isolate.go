package fabric

// The pairs that work join endpoints into components. With one component there is nobody to set apart. Otherwise
// the largest is taken to be healthy, and each of the others is one fault, however many pairs it spoils.

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
)

const (
	// Two components are apart once triesApart pairs between them have failed, or all that there are.
	triesApart = 3
	// maxIdleRounds in a row may join nothing. That tries every two of eight components.
	maxIdleRounds = 10
	// maxInTurn is how many failures are retested one after the other. Beyond it several are retested at once.
	maxInTurn = 8
	// mostPartnersTried bounds the search for a reference partner that has not been used yet.
	mostPartnersTried = 16
)

// components has the largest first. It leaves out the endpoints that are already at fault.
type components struct {
	all [][]*endpoint
	of  map[*endpoint]int
	// failed counts the bad pairs between two, the lower first.
	failed map[[2]int]int
}

func (r *model) componentsOf(rail *rail) components {
	c := r.connect(rail, func(res *result) bool { return !r.isBad(res) })
	if len(c.all) < 3 {
		return c
	}
	// Those that cannot reach the largest at all are one group if they reach each other, however slowly.
	isReached := make(map[int]bool)
	for _, res := range rail.results {
		a, b := c.of[res.pair[0]], c.of[res.pair[1]]
		if res.isUnblamed() && res.failure() == "" && min(a, b) == 0 {
			isReached[max(a, b)] = true
		}
	}
	isCutOff := func(e *endpoint) bool { return c.failed[[2]int{0, c.of[e]}] > 0 && !isReached[c.of[e]] }
	return r.connect(rail, func(res *result) bool {
		return !r.isBad(res) || res.failure() == "" && isCutOff(res.pair[0]) && isCutOff(res.pair[1])
	})
}

func (p pair) isUnblamed() bool { return p.isUp() && p[0].group == nil && p[1].group == nil }

func (r *model) connect(rail *rail, joins func(*result) bool) components {
	parent := make([]int, len(r.endpoints))
	for id := range parent {
		parent[id] = id
	}
	root := func(id int) int {
		for parent[id] != id {
			parent[id], id = parent[parent[id]], parent[id]
		}
		return id
	}
	var bad []*result
	for _, res := range rail.results {
		switch {
		case !res.isUnblamed():
		case joins(res):
			parent[root(res.pair[0].id)] = root(res.pair[1].id)
		default:
			bad = append(bad, res)
		}
	}
	members := make(map[int][]*endpoint)
	for _, e := range rail.endpoints {
		if e.isUp() && e.group == nil {
			members[root(e.id)] = append(members[root(e.id)], e)
		}
	}
	c := components{of: make(map[*endpoint]int), failed: make(map[[2]int]int)}
	c.all = slices.SortedFunc(maps.Values(members), func(a, b []*endpoint) int {
		if len(a) != len(b) {
			return len(b) - len(a)
		}
		return a[0].id - b[0].id
	})
	for i, component := range c.all {
		for _, e := range component {
			c.of[e] = i
		}
	}
	for _, res := range bad {
		a, b := c.of[res.pair[0]], c.of[res.pair[1]]
		c.failed[[2]int{min(a, b), max(a, b)}]++
	}
	return c
}

// untried looks for a pair between two components that has no result, or was slow or lossy only once.
// It begins at the given member of the first.
func (r *model) untried(c components, a, b, first int) (p pair, isFound bool) {
	const mostTries = 64
	near, far := c.all[a], c.all[b]
	for try := range min(len(near)*len(far), mostTries) {
		p = pair{far[try/len(near)], near[(first+try)%len(near)]}
		if res := r.results[p.key()]; p[0].host != p[1].host && (res == nil || res.failure() == "" && !res.isRetested) && r.gaps[p.key()] == "" {
			return p, true
		}
	}
	return p, false
}

// bridges returns one round of pairs that might join components: with the largest while it has members to spare, or else with each other.
func (r *model) bridges(c components, round int) (pairs []pair) {
	const mostCandidates = 16
	var rest []int
	for i := 1; i < len(c.all); i++ {
		p, isFound := r.untried(c, 0, i, len(pairs))
		if isFound && c.failed[[2]int{0, i}] < triesApart && len(pairs) < len(c.all[0]) {
			pairs = append(pairs, p)
		} else {
			rest = append(rest, i)
		}
	}
	if len(rest) > mostCandidates { // so that each round has other neighbours meet
		rand.New(rand.NewPCG(uint64(round), 0)).Shuffle(len(rest), func(i, j int) { rest[i], rest[j] = rest[j], rest[i] })
	}
	isTaken := make([]bool, len(rest))
	for i, a := range rest {
		for j := i + 1; j < min(len(rest), i+mostCandidates) && !isTaken[i]; j++ {
			b := rest[j]
			if p, isFound := r.untried(c, a, b, 0); isFound && !isTaken[j] && c.failed[[2]int{min(a, b), max(a, b)}] < triesApart {
				pairs, isTaken[i], isTaken[j] = append(pairs, p), true, true
			}
		}
	}
	return pairs
}

// join tests pairs between components until no more of them come together.
func (r *run) join(ctx context.Context, rail *rail) components {
	c := r.componentsOf(rail)
	for round, idle := 0, 0; idle < maxIdleRounds && ctx.Err() == nil; round++ {
		pairs := r.bridges(c, round)
		if pairs == nil {
			break
		}
		r.Progress("trying other partners in "+rail.name, 0, 0)
		r.measureAll(ctx, pairs, 0)
		before := len(c.all)
		c, idle = r.componentsOf(rail), idle+1
		if len(c.all) < before {
			idle = 0
		}
	}
	return c
}

// isolate sets apart the endpoints and the groups that do not work with the rest of their rail.
func (r *run) isolate(ctx context.Context, rail *rail) {
	c := r.join(ctx, rail)
	if len(c.all) > 1 && len(c.all[0]) == 1 {
		var pairs []pair
		for _, res := range rail.results {
			if res.isUnblamed() && len(pairs) < 2 {
				pairs = append(pairs, res.pair)
			}
		}
		if pairs != nil && len(r.confirm(ctx, pairs)) == len(pairs) && r.blamesAll(ctx, rail, pairs[0]) {
			return
		}
		c = r.join(ctx, rail)
	}
	if len(c.all) < 2 || len(c.all[0]) < 2 {
		return
	}
	r.scoreSuspicion(rail, func(p pair) bool { return p.isInOneGroup() && c.of[p[0]] == c.of[p[1]] })
	for _, e := range slices.Concat(c.all[1:]...) {
		e.suspicion += 2 * len(rail.endpoints)
	}
	referencePairs := r.confirm(ctx, r.currentSuspects(ctx, rail, &c))
	r.Progress("examining the suspects in "+rail.name, 0, 0)
	found := r.examine(ctx, referencePairs...)
	for _, p := range referencePairs {
		members := c.all[c.of[p[0]]]
		if !p.isUnblamed() || r.blamesNamedHost(p, found[p]) {
			continue
		}
		if second, isApart := r.staysApart(ctx, c, p); isApart {
			r.blameGroup(members, p, r.withoutPartnersFaults(ctx, found[p], pair{p[0], second}))
		}
	}
}

// currentSuspects returns the reference pairs. The components rest on tests from different times, so if a fault may have begun
// or ended in between, a census must agree with them. The largest component then loses the endpoints that no longer work with it.
func (r *run) currentSuspects(ctx context.Context, rail *rail, c *components) []pair {
	isOneEndpoint := len(c.all) == 2 && len(c.all[1]) == 1
	needsCensus := func(res *result) bool {
		return res.isUnblamed() && res.failure() != "" && (!isOneEndpoint || !res.has(c.all[1][0]))
	}
	if !slices.ContainsFunc(rail.results, needsCensus) {
		return r.referencePairs(*c)
	}
	working := r.takeCensus(ctx, rail)
	c.all[0] = slices.DeleteFunc(c.all[0], func(e *endpoint) bool { return !working[e] })
	if len(hostNames(c.all[0])) < 2 {
		return nil
	}
	return slices.DeleteFunc(r.referencePairs(*c), func(p pair) bool {
		members := c.all[c.of[p[0]]]
		return slices.ContainsFunc(members, func(e *endpoint) bool { return working[e] != working[p[0]] })
	})
}

// staysApart is the last check before a component is blamed, because its partner may have been the one that failed, or the
// fault may have ended. The partner must work with another good endpoint, and each member must then be bad again.
// It returns the second partner of the first member.
func (r *run) staysApart(ctx context.Context, c components, reference pair) (second *endpoint, _ bool) {
	members, seen := c.all[c.of[reference[0]]], *r.results[reference.key()]
	good := slices.DeleteFunc(slices.Clone(c.all[0]), func(e *endpoint) bool { return !e.isUp() || e.group != nil || e == reference[1] })
	slices.SortStableFunc(good, bySuspicion)
	control := slices.IndexFunc(good, func(e *endpoint) bool { return e.host != reference[1].host })
	if control < 0 {
		return nil, false
	}
	good = slices.Concat(good[control:], good[:control], reference[1:])
	var pairs []pair
	for i, e := range members {
		for try := range good {
			if partner := good[(i+try)%len(good)]; partner.host != e.host && e.isUp() {
				pairs = append(pairs, pair{e, partner})
				break
			}
		}
	}
	isUnlike := func(p pair) bool { return !seen.isLike(r.results[p.key()]) }
	for range seen.controlRounds() {
		if !r.works(ctx, pair{reference[1], good[0]}, &seen) || len(pairs) == 0 || len(r.confirm(ctx, pairs)) < len(pairs) || isUnlike(pairs[0]) {
			return nil, false
		}
	}
	// Two endpoints that each lose a few packets may have lost none in their test with each other.
	if inner := (pair{members[0], members[len(members)-1]}); seen.isFlawed() && inner[0].host != inner[1].host && r.isBadAlone(ctx, inner) {
		return nil, false
	}
	return pairs[0][1], seen.failure() == "" || !r.joinsAnother(ctx, c, reference[0])
}

// controlRounds is how often a control must pass between two failures. An outage of the whole rail that pauses for a moment
// could let one control pass.
func (res *result) controlRounds() int {
	if res.failure() == "" {
		return 1
	}
	return 2
}

// joinsAnother is for a rail whose largest component is no majority. The others may only seem to be apart because of
// an outage that has ended, so it tries a suspect with some of them again.
func (r *run) joinsAnother(ctx context.Context, c components, e *endpoint) bool {
	if 2*len(c.all[0]) > len(c.of) {
		return false
	}
	tries := 0
	for i, component := range c.all {
		other := component[0]
		if p := (pair{e, other}); i > 0 && i != c.of[e] && other.host != e.host && p.isUnblamed() && tries < triesApart {
			tries++
			if !r.isBadAlone(ctx, p) {
				return true
			}
		}
	}
	return false
}

// referencePairs pairs each component with a good partner in the largest, and with a new one if there is any.
func (r *model) referencePairs(c components) (pairs []pair) {
	good := slices.SortedStableFunc(slices.Values(c.all[0]), bySuspicion)
	good = good[:(len(good)+1)/2]
	for i, component := range c.all[1:] {
		p := pair{component[0]}
		for try := range min(len(good), mostPartnersTried) {
			partner := good[(i+try)%len(good)]
			isNew := r.results[pair{p[0], partner}.key()] == nil
			if partner.host != p[0].host && (p[1] == nil || isNew) {
				p[1] = partner
			}
			if p[1] == partner && isNew {
				break
			}
		}
		if p[1] == nil { // a component has two hosts
			p[1] = c.all[0][slices.IndexFunc(c.all[0], func(e *endpoint) bool { return e.host != p[0].host })]
		}
		pairs = append(pairs, p)
	}
	return pairs
}

// confirm retests each pair, and returns those that still fail or are still slow. A slow pair is retested with no other traffic running.
func (r *run) confirm(ctx context.Context, pairs []pair) (confirmed []pair) {
	areMany := len(pairs) > maxInTurn
	if areMany {
		r.measureAll(ctx, pairs, (len(pairs)+maxInTurn-1)/maxInTurn)
	}
	for i, p := range pairs {
		r.Progress("retesting the suspects alone", i, len(pairs))
		res := r.results[p.key()]
		if areMany && res != nil && (res.isBroken() || !r.isBad(res)) {
			if r.isBad(res) {
				confirmed = append(confirmed, p)
			}
		} else if r.isBadAlone(ctx, p) {
			confirmed = append(confirmed, p)
		}
	}
	return confirmed
}

// blamesAll is for a rail in which no pair works. It reports whether one of those pairs is still bad after the doctor has seen it.
func (r *run) blamesAll(ctx context.Context, rail *rail, p pair) bool {
	r.Progress("examining "+rail.name, 0, 0)
	found := r.examine(ctx, p)[p]
	if r.blamesNamedHost(p, found) || !r.isBadAlone(ctx, p) {
		return false
	}
	r.blameRail(slices.DeleteFunc(slices.Clone(rail.endpoints), func(e *endpoint) bool { return !e.isUp() || e.group != nil }), p, found)
	return true
}

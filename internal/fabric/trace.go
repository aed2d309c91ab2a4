package fabric

// What is left after isolate is pairs that are in doubt although both their ends have worked with somebody: a bad link,
// an endpoint that loses packets or that has failed in mid-run, or no fault at all.
//
// A fault may begin or end at any time. So nobody is blamed for one failure and an older pass: a control must pass
// between two failures.

import (
	"cmp"
	"context"
	"slices"

	"github.com/krpingd/krpingd/internal/finding"
)

// The worst are traced first, and these end the search in a rail.
const (
	// maxCleared is for pairs that are healthy when they are alone, in a row.
	maxCleared = 32
	// maxHarmless is for signs of trouble that the doctor does not confirm, in a row.
	maxHarmless = 3
	maxLinks    = 16
	// maxInconclusive is for bad pairs whose controls have failed too. The next sweep comes back to the rest.
	maxInconclusive = 3
)

const (
	// partnersForEnd good partners must all fail with an endpoint before that endpoint is blamed.
	partnersForEnd = 2
	// roundsForLink is how often both ends of a bad link must work with others between two of its failures.
	roundsForLink = 2
)

// A link is a bad pair whose ends both work with others.
type link struct {
	pair
	findings []finding.Finding
}

type tracer struct {
	*run
	rail                            *rail
	cleared, harmless, inconclusive int
	hasCensus                       bool
	// putOff has the bad pairs that the limits have left untraced.
	putOff []*result
}

func (res *result) isOpen() bool {
	return res.isUp() && res.isInOneGroup() && !res.isSettled
}

func (r *run) trace(ctx context.Context, rail *rail) {
	var failed []pair
	for _, res := range rail.results {
		if res.isOpen() && res.failure() != "" {
			failed = append(failed, res.pair)
		}
	}
	if len(failed) > maxInTurn { // After an outage, most of them work again.
		r.Progress("retesting the pairs that failed in "+rail.name, 0, 0)
		r.measureAll(ctx, failed, 0)
	}
	r.scoreSuspicion(rail, pair.isInOneGroup)
	t := &tracer{run: r, rail: rail}
	for _, res := range r.suspectPairs(rail) {
		if ctx.Err() == nil && res.isOpen() && t.inconclusive < maxInconclusive {
			r.Progress("retesting the suspect pairs in "+rail.name, 0, 0)
			t.tracePair(ctx, res)
		}
	}
	r.reportPutOff(slices.DeleteFunc(t.putOff, func(res *result) bool { return !res.isUp() || !res.isInOneGroup() }))
}

// suspectPairs has the failures first, then the pairs that lose packets, then the slow pairs, and then those that have only retransmitted.
func (r *model) suspectPairs(rail *rail) []*result {
	var failed, flawed, slow, rest []*result
	shares := make(map[*result]float64)
	for _, res := range rail.results {
		switch {
		case !res.isOpen() || r.isClean(res):
		case res.failure() != "":
			failed = append(failed, res)
		case res.isFlawed():
			flawed = append(flawed, res)
		case r.isBad(res):
			s, _ := r.shortfall(res)
			slow, shares[res] = append(slow, res), s.share()
		default:
			rest = append(rest, res)
		}
	}
	byWorseEnd := func(a, b *result) int {
		return max(b.pair[0].suspicion, b.pair[1].suspicion) - max(a.pair[0].suspicion, a.pair[1].suspicion)
	}
	slices.SortStableFunc(failed, byWorseEnd)
	slices.SortStableFunc(flawed, byWorseEnd)
	slices.SortStableFunc(slow, func(a, b *result) int { return cmp.Compare(shares[a], shares[b]) })
	slices.SortStableFunc(rest, func(a, b *result) int { return cmp.Compare(b.retransmissions(), a.retransmissions()) })
	return slices.Concat(failed, flawed, slow, rest)
}

// A suspect is a pair under investigation, with its more suspect end first.
type suspect struct {
	link
	// shows reports whether a pair has the fault now, and clears reports whether a pair is sure to be free of it.
	shows, clears func(pair) bool
	// rounds is as [result.controlRounds] returns it.
	rounds int
}

func (t *tracer) tracePair(ctx context.Context, res *result) {
	res.isSettled = true
	isBad, hadRetransmissions := t.isBad(res), res.retransmissions() > 0
	if isBad && (t.cleared >= maxCleared || len(t.rail.links) >= maxLinks) {
		t.putOff, res.isPutOff = append(t.putOff, res), true
		return
	}
	if isBad && (t.wasOnlyCrowded(ctx, res) || !t.isBadAlone(ctx, res.pair)) {
		isBad, res.isSettled = false, !t.isBad(res) // It is still bad if the retest could not be run.
		t.cleared++
	}
	if !isBad && (t.harmless >= maxHarmless || len(t.rail.links) >= maxLinks || !hadRetransmissions && t.isClean(res) || !res.isSettled) {
		return
	}
	if res.failure() != "" && !t.hasCensus {
		t.hasCensus = true
		if len(t.takeCensus(ctx, t.rail)) == 1 && res.isUnblamed() && t.blamesAll(ctx, t.rail, res.pair) {
			return
		}
	}
	s := t.investigate(ctx, res, isBad)
	if !isBad && s.findings == nil {
		t.harmless++
		return
	}
	t.cleared, t.harmless = 0, 0
	reversed := s
	reversed.pair = pair{s.pair[1], s.pair[0]}
	switch {
	case t.blamesNamedHost(s.pair, s.findings) || t.blamesEnd(ctx, s) || t.blamesEnd(ctx, reversed):
		t.rail.links = slices.DeleteFunc(t.rail.links, func(l link) bool { return !l.isInOneGroup() })
	case t.isLinkAtFault(s) && (!s.crossesLeaves() || t.isCable(t.rail)): // Two leaves have no one link between their hosts.
		t.addLink(s.link)
	default:
		res.isSettled, t.hasCensus = !t.isBad(res), false
		t.inconclusive++
	}
}

// wasOnlyCrowded spares a slow pair the thorough retest if a brief one alone is fast enough, as most are.
func (t *tracer) wasOnlyCrowded(ctx context.Context, res *result) bool {
	return !res.isBroken() && !res.isRetested && t.record(res.pair, t.measure(ctx, res.pair, brief)) != nil && !t.isBad(res)
}

// investigate has the doctor examine a pair. If the pair passes its own test, only the doctor can show its fault.
func (t *tracer) investigate(ctx context.Context, res *result, isBad bool) (s suspect) {
	s.pair = res.pair
	if s.pair[1].suspicion > s.pair[0].suspicion {
		s.pair = pair{s.pair[1], s.pair[0]}
	}
	s.findings = t.examine(ctx, s.pair)[s.pair]
	seen := *res
	s.rounds = seen.controlRounds()
	s.shows = func(p pair) bool { return t.isBadAlone(ctx, p) && seen.isLike(t.results[p.key()]) }
	s.clears = func(p pair) bool { return t.works(ctx, p, &seen) }
	if isBad && !seen.isBroken() {
		s.clears = func(p pair) bool {
			return p.isUp() && p[0].host != p[1].host && !t.isBadAlone(ctx, p) && t.results[p.key()] != nil && !t.isBad(t.results[p.key()])
		}
	}
	if !isBad {
		s.shows = func(p pair) bool { return t.examine(ctx, p)[p] != nil }
		s.clears = func(p pair) bool { return p.isUp() && p[0].host != p[1].host && !s.shows(p) }
	}
	return s
}

// isLike reports whether two bad results are bad in the same way: both fail, both lose packets, or both are slow.
func (res *result) isLike(other *result) bool {
	return (res.failure() != "") == (other.failure() != "") && res.isBroken() == other.isBroken()
}

// blamesEnd blames the first end of a pair if it has the fault with good partners, while its first partner works with one of those.
func (t *tracer) blamesEnd(ctx context.Context, s suspect) bool {
	e, partners := s.pair[0], goodPartners(s.pair, partnersForEnd)
	if partners == nil {
		return false
	}
	first, last := partners[0], partners[len(partners)-1]
	if last == first {
		last = s.pair[1]
	}
	if !s.shows(pair{e, first}) {
		return false
	}
	for range s.rounds {
		if !s.clears(pair{first, last}) && !s.clears(pair{first, s.pair[1]}) || !s.shows(pair{e, last}) {
			return false
		}
	}
	reference := pair{e, last}
	findings := s.findings
	if s.pair[1].suspicion >= e.suspicion { // The first examination may also have seen a fault of the other end.
		findings = t.examine(ctx, reference)[reference]
	}
	t.blameGroup([]*endpoint{e}, reference, t.withoutPartnersFaults(ctx, findings, pair{e, first}))
	return true
}

// isLinkAtFault reports whether a pair keeps its fault while both of its ends work with a third endpoint.
func (t *tracer) isLinkAtFault(s suspect) bool {
	partners := goodPartners(s.pair, partnersForEnd)
	worksWithBoth := func(third *endpoint) bool {
		return s.clears(pair{s.pair[0], third}) && s.clears(pair{s.pair[1], third})
	}
	for range roundsForLink {
		if partners != nil && !slices.ContainsFunc(partners, worksWithBoth) || !s.shows(s.pair) {
			return false
		}
	}
	// With no third host, the two ends cannot be told from an outage of their rail, unless they are all of it.
	return partners != nil || t.isCable(t.rail) || s.pair[0].group != nil
}

// addLink blames an endpoint that two bad links have in common.
func (t *tracer) addLink(added link) {
	if slices.ContainsFunc(t.rail.links, func(l link) bool { return l.key() == added.key() }) { // A pair can be traced twice.
		return
	}
	for _, e := range added.pair {
		if i := slices.IndexFunc(t.rail.links, func(l link) bool { return l.has(e) }); i >= 0 {
			t.blameCommonEnd(e, t.rail.links[i].pair, added)
			t.rail.links = slices.DeleteFunc(t.rail.links, func(l link) bool { return l.has(e) })
			return
		}
	}
	t.rail.links = append(t.rail.links, added)
}

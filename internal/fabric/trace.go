package fabric

// What is left after isolate is pairs that are in doubt although both their ends work with somebody: a bad link, an
// endpoint that fails only now and then or loses packets, or no fault at all.

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/finding"
)

// The worst are traced first, and these end the search in a rail.
const (
	// maxCleared is for pairs that are well when they are alone, in a row.
	maxCleared = 32
	// maxHarmless is for signs of trouble that the doctor does not confirm, in a row.
	maxHarmless = 3
	maxLinks    = 16
)

// partnersForEnd good partners must all fail with an endpoint before that endpoint is blamed.
const partnersForEnd = 2

// passesForRecovery retests in a row must pass before a pair that has failed twice is only a warning.
const passesForRecovery = 3

// linksForEnd bad links with one end in common are that end's fault.
const linksForEnd = 3

// A link is a bad pair whose ends are both well with others.
type link struct {
	pair
	findings []finding.Finding
}

type tracer struct {
	*run
	links             []link
	cleared, harmless int
	// putOff has the bad pairs that the limits have left untraced.
	putOff []*result
}

func (res *result) isOpen() bool {
	return res.isUp() && res.isInOneGroup() && !res.isSettled
}

func (r *run) trace(ctx context.Context, rail *rail) {
	r.scoreSuspicion(rail, pair.isInOneGroup)
	t := &tracer{run: r}
	for _, res := range r.suspectPairs(rail) {
		if ctx.Err() == nil && res.isOpen() {
			r.Progress("retesting the pairs in doubt in "+rail.name, 0, 0)
			t.tracePair(ctx, res)
		}
	}
	for _, l := range t.links {
		if l.isUp() {
			r.blameLink(l.pair, l.findings)
		}
	}
	r.reportPutOff(slices.DeleteFunc(t.putOff, func(res *result) bool { return !res.isUp() || !res.isInOneGroup() }))
}

// suspectPairs has the failures first, then the slow pairs, and then those that only show signs of trouble.
func (r *model) suspectPairs(rail *rail) []*result {
	var failed, slow, rest []*result
	shares := make(map[*result]float64)
	for _, res := range rail.results {
		switch {
		case !res.isOpen() || r.isClean(res):
		case res.failure() != "":
			failed = append(failed, res)
		case r.isBad(res):
			s, _ := r.shortfall(res)
			slow, shares[res] = append(slow, res), s.share()
		default:
			rest = append(rest, res)
		}
	}
	slices.SortStableFunc(failed, func(a, b *result) int {
		return max(b.pair[0].suspicion, b.pair[1].suspicion) - max(a.pair[0].suspicion, a.pair[1].suspicion)
	})
	slices.SortStableFunc(slow, func(a, b *result) int { return cmp.Compare(shares[a], shares[b]) })
	slices.SortStableFunc(rest, func(a, b *result) int {
		return cmp.Or(cmp.Compare(rankOfFailure(b), rankOfFailure(a)), cmp.Compare(b.retransmissions(), a.retransmissions()))
	})
	return slices.Concat(failed, slow, rest)
}

// rankOfFailure puts a pair that has failed once ahead of a pair that has only retransmitted.
func rankOfFailure(res *result) int {
	if res.firstError != "" {
		return 1
	}
	return 0
}

func (t *tracer) tracePair(ctx context.Context, res *result) {
	res.isSettled = true
	isBad, hadRetransmissions := t.isBad(res), res.retransmissions() > 0
	if isBad && (t.cleared >= maxCleared || len(t.links) >= maxLinks) {
		t.putOff = append(t.putOff, res)
		return
	}
	if isBad && !t.isBadAlone(ctx, res.pair) {
		isBad = false
		t.cleared++
	}
	if !isBad && (t.harmless >= maxHarmless || len(t.links) >= maxLinks || !hadRetransmissions && t.isClean(res)) {
		return
	}
	p := res.pair
	if p[1].suspicion > p[0].suspicion {
		p = pair{p[1], p[0]}
	}
	findings := t.examine(ctx, p)[p]
	if !isBad && findings == nil {
		t.harmless++
		return
	}
	t.cleared, t.harmless = 0, 0
	switch {
	case t.blamesEnd(ctx, p, findings) || t.blamesEnd(ctx, pair{p[1], p[0]}, findings):
	case findings == nil && res.failure() != "" && t.hasRecovered(ctx, res):
		t.reportRecovery(res)
	default:
		t.addLink(link{p, findings})
	}
}

// hasRecovered retests a failed pair whose link the doctor finds healthy. One of its hosts may only have stalled.
// If a retest fails, the result shows that failure.
func (t *tracer) hasRecovered(ctx context.Context, res *result) bool {
	for range passesForRecovery {
		if t.isBadAlone(ctx, res.pair) || !res.isUp() || ctx.Err() != nil {
			return false
		}
	}
	return true
}

func (r *model) reportRecovery(res *result) {
	p := res.pair
	text := fmt.Sprintf("The test between %v and %v failed twice, and then passed %d times. The last failure was: %s.",
		p[0], p[1], passesForRecovery, res.firstError)
	cure := finding.NewCure(finding.BothHosts, "Look for a link that flaps, or a host that stalls", "sudo dmesg | tail")
	r.find(finding.Finding{Cause: finding.Intermittent, Text: text, Cure: cure}, p[:]...)
}

// blamesEnd tries p[0] with good partners, in the direction that has shown the fault: by the doctor if that has findings.
func (t *tracer) blamesEnd(ctx context.Context, p pair, findings []finding.Finding) bool {
	reference, isExamined := p, findings != nil
	if !slices.ContainsFunc(findings, func(f finding.Finding) bool { return slices.Equal(f.Hosts, []string{p[0].host.name}) }) {
		partners := goodPartners(p, partnersForEnd)
		for _, partner := range partners {
			reference = pair{p[0], partner}
			if isExamined {
				findings = t.examine(ctx, reference)[reference]
			}
			if isExamined && findings == nil || !isExamined && !t.isBadAlone(ctx, reference) {
				return false
			}
		}
		if partners == nil {
			return false
		}
	}
	t.dropLinksOf(p[0])
	t.blameGroup(p[:1], reference, findings)
	return true
}

func (t *tracer) dropLinksOf(e *endpoint) {
	t.links = slices.DeleteFunc(t.links, func(l link) bool { return slices.Contains(l.pair[:], e) })
}

func (t *tracer) addLink(added link) {
	t.links = append(t.links, added)
	for i, e := range added.pair {
		count := 0
		for _, l := range t.links {
			if slices.Contains(l.pair[:], e) {
				count++
			}
		}
		if count >= linksForEnd {
			t.dropLinksOf(e)
			t.blameGroup([]*endpoint{e}, pair{e, added.pair[1-i]}, added.findings)
			return
		}
	}
}

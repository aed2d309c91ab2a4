package fabric

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
)

// scoreSuspicion gives each endpoint a score that tells good partners from the rest. Only the pairs for which areTogether
// is true count, because a pair with an endpoint of another group says nothing about either end.
func (r *model) scoreSuspicion(rail *rail, areTogether func(pair) bool) {
	for _, e := range rail.endpoints {
		e.suspicion = 0
		if e.MTU != rail.usual.mtu { // A smaller MTU would hide a partner's black hole.
			e.suspicion = len(rail.endpoints)
		}
	}
	for _, res := range rail.results {
		if res.isUp() && areTogether(res.pair) && !r.isClean(res) {
			res.pair[0].suspicion++
			res.pair[1].suspicion++
		}
	}
}

func bySuspicion(a, b *endpoint) int { return a.suspicion - b.suspicion }

// goodPartners returns at most n for p[0]: the least suspect of its group, leaving out the hosts of p.
// Those at the same leaf come first, because a fault between the switches cannot spoil a test with them.
func goodPartners(p pair, n int) (partners []*endpoint) {
	rank := func(e *endpoint) int {
		if (pair{p[0], e}).crossesLeaves() {
			return e.suspicion + len(e.rail.endpoints)
		}
		return e.suspicion
	}
	for _, e := range p[0].rail.endpoints {
		if e.isUp() && e.group == p[1].group && e.host != p[0].host && e.host != p[1].host {
			at := slices.IndexFunc(append(partners, nil), func(old *endpoint) bool { return old == nil || rank(old) > rank(e) })
			partners = slices.Insert(partners, at, e)[:min(len(partners)+1, n)]
		}
	}
	return partners
}

// isBadAlone tests a pair while nothing else runs. One that is only slower than the others gets a second try, each
// beside a good pair, since the machines may have grown busy since the others were measured.
func (r *run) isBadAlone(ctx context.Context, p pair) bool {
	for try := range 2 {
		if !p.isUp() {
			return false
		}
		how := r.retestEffort(p)
		res := r.record(p, r.measure(ctx, p, how))
		if res == nil {
			return false
		}
		s, _ := r.shortfall(res)
		if !res.isBroken() && s.standard == ofOthers {
			res.scale = r.measureControl(ctx, p)
		}
		if !r.isBad(res) || res.isBroken() || s.standard == ofBounds || try > 0 {
			return r.isBad(res)
		}
	}
	return true
}

// works shows that a pair has no fault of the kind that a suspect has: it neither fails nor loses packets now. It leaves
// the pair's result as it is. A slow suspect needs no such control, because isBadAlone has one.
func (r *run) works(ctx context.Context, p pair, suspect *result) bool {
	if suspect == nil || !p.isUp() || p[0].host == p[1].host {
		return false
	}
	if !suspect.isBroken() {
		return true
	}
	how := glance
	if suspect.failure() == "" {
		how = deepSurvey
	}
	m := r.measure(ctx, p, how)
	if !r.remember(p, m) {
		return false
	}
	// A pair that has lost a few packets can still vouch for a suspect that fails altogether.
	return failureOf(m.directions) == "" && (how == glance || !isFlawed(m.directions))
}

// controlFor returns the least suspect pair that has been fast, and that has none of the given hosts.
// Suspicion alone cannot choose the control: if many hosts are slow, a slow pair would excuse them all.
func (r *rail) controlFor(avoided ...*endpoint) (control pair, isFound bool) {
	suspicionOf := func(p pair) int { return p[0].suspicion + p[1].suspicion }
	for _, res := range r.results {
		isAvoided := slices.ContainsFunc(avoided, func(e *endpoint) bool { return e.host == res.pair[0].host || e.host == res.pair[1].host })
		isGood := res.isUp() && res.isInOneGroup() && !res.isBroken() && slowerOf(res.directions) >= res.tolerance().gbps*r.usual.gbps
		if isGood && !isAvoided && (!isFound || suspicionOf(res.pair) < suspicionOf(control)) {
			control, isFound = res.pair, true
		}
	}
	return control, isFound
}

// measureControl returns how well a good pair does now, as a share of the usual. That is at most 1.
// If the control is slow, a second one must be slow too, because a host of the first may have become slow.
func (r *run) measureControl(ctx context.Context, suspect pair) float64 {
	rail := suspect[0].rail
	control, isFound := rail.controlFor(suspect[:]...)
	if !isFound {
		control, isFound = rail.controlFor(suspect[0])
	}
	if !isFound {
		return 1
	}
	scale := r.shareOfUsual(ctx, control)
	for _, e := range control {
		if second, isFound := rail.controlFor(suspect[0], e); isFound && scale < control.tolerance().gbps {
			scale = max(scale, r.shareOfUsual(ctx, second))
		}
	}
	return scale
}

func (r *run) shareOfUsual(ctx context.Context, control pair) float64 {
	scale, usual := 1.0, control[0].rail.usual
	m := r.measure(ctx, control, thorough)
	r.remember(control, m)
	for _, direction := range m.directions {
		if direction.Gbps > 0 && direction.LatencyUS > 0 {
			scale = min(scale, direction.Gbps/usual.gbps, usual.latencyUS/direction.LatencyUS)
		}
	}
	return scale
}

// examine has the doctor check each pair from its first end. It returns the faults of their links, and leaves out
// what the hosts' own checks and their comparison have found.
func (r *run) examine(ctx context.Context, pairs ...pair) map[pair][]finding.Finding {
	found := make(map[pair][]finding.Finding)
	r.dispatch(ctx, slices.Values(pairs), task{work: func(p pair) func() {
		when := r.begin(p)
		findings, err := r.cluster.Examine(ctx, p[0].member(), p[1].member(), p[0].rail.class.Class)
		when.ended = r.clock.Add(1)
		return func() {
			if err != nil && ctx.Err() == nil && !r.noteLoss(err) {
				findings = []finding.Finding{{Cause: finding.Unexplained, Text: err.Error()}}
			}
			for _, f := range findings {
				if f.Cause == finding.Unexplained || f.Cause == finding.NotTested {
					r.note("the doctor, between %s and %s: %s", p[0].place(), p[1].place(), f.Text)
				} else if f.IsError() && f.Cause != finding.PCIeDegraded && f.Cause != finding.LinkErrors {
					found[p] = append(found[p], f)
				}
			}
			for _, f := range found[p][:min(len(found[p]), 1)] {
				kinds := map[finding.Cause]finding.Cause{finding.Loss: finding.Loss,
					finding.BadPath: finding.Loss, finding.Corruption: finding.Corruption}
				p[0].rail.addIncident(p.key(), when, strings.TrimSuffix(f.Text, "."), cmp.Or(kinds[f.Cause], finding.Intermittent))
			}
		}
	}})
	return found
}

func (e *endpoint) member() doctor.Member {
	return doctor.Member{Name: e.host.name, Endpoint: e.Endpoint}
}

// withoutPartnersFaults takes what the doctor has found between a suspect and one partner. If that is several faults, one
// of them may be the partner's own, so it keeps only those that the suspect also has with another partner.
func (r *run) withoutPartnersFaults(ctx context.Context, found []finding.Finding, other pair) []finding.Finding {
	if len(found) < 2 {
		return found
	}
	again := finding.List(r.examine(ctx, other)[other])
	if common := slices.DeleteFunc(slices.Clone(found), func(f finding.Finding) bool { return !again.Has(f.Cause) }); len(common) > 0 {
		return common
	}
	return found
}

// takeCensus finds out which endpoints work with most of their rail now, because a pass from before a fault began proves nothing.
// It makes the others suspect, so that they are not chosen as good partners. It returns the endpoints that work together.
func (r *run) takeCensus(ctx context.Context, rail *rail) (working map[*endpoint]bool) {
	fork := r.fork("checking which hosts of " + rail.name + " still work")
	fork.IsQuick, fork.sweepEffort = true, glance
	copied := fork.copyRail(rail, rail.class)
	if !copied.isTestable() {
		return nil
	}
	fork.sweep(ctx, 0)
	c, working := fork.join(ctx, copied), make(map[*endpoint]bool)
	for e, component := range c.of {
		if component == 0 {
			working[e.origin] = true
		} else {
			e.origin.suspicion += 2 * len(rail.endpoints)
		}
	}
	copied.handBack(copied.incidents)
	return working
}

package fabric

import (
	"context"
	"slices"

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
func goodPartners(p pair, n int) (partners []*endpoint) {
	for _, e := range p[0].rail.endpoints {
		if e.isUp() && e.group == p[1].group && e.host != p[0].host && e.host != p[1].host {
			at := slices.IndexFunc(append(partners, nil), func(old *endpoint) bool { return old == nil || old.suspicion > e.suspicion })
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
		res := r.record(p, r.measure(ctx, p, true))
		if res == nil {
			return false
		}
		s, _ := r.shortfall(res)
		if res.failure() == "" && s.standard == ofOthers {
			res.scale = r.measureControl(ctx, p)
		}
		if !r.isBad(res) || res.failure() != "" || s.standard == ofBounds || try > 0 {
			return r.isBad(res)
		}
	}
	return true
}

// measureControl returns how well a good pair does now, as a share of the usual. That is at most 1.
func (r *run) measureControl(ctx context.Context, suspect pair) float64 {
	const candidates = 8 // Among that many endpoints, two are on different hosts.
	others := append(goodPartners(suspect, candidates), suspect[1])
	slices.SortStableFunc(others, bySuspicion)
	i := slices.IndexFunc(others, func(e *endpoint) bool { return e.host != others[0].host })
	if i < 0 {
		return 1
	}
	scale, usual := 1.0, suspect[0].rail.usual
	for _, direction := range r.measure(ctx, pair{others[0], others[i]}, true).directions {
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
		findings, err := r.cluster.Examine(ctx, p[0].member(), p[1].member())
		return func() {
			if err != nil && !r.noteLoss(err) {
				findings = []finding.Finding{{Cause: finding.Unexplained, Text: err.Error()}}
			}
			for _, f := range findings {
				if f.Cause == finding.Unexplained {
					r.note("the doctor, between %v and %v: %s", p[0].Addr(), p[1].Addr(), f.Text)
				} else if f.IsError() {
					found[p] = append(found[p], f)
				}
			}
		}
	}})
	return found
}

func (e *endpoint) member() doctor.Member {
	return doctor.Member{Name: e.host.name, Device: e.Device, Addr: e.Addr()}
}

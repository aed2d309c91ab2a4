package fabric

import (
	"context"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
)

// countDoubts is what tells good partners from the rest. A pair that reaches across to others says nothing of that.
func (r *run) countDoubts(rail *rail, areTogether func(pair) bool) {
	for _, e := range rail.endpoints {
		e.doubts = 0
		if e.MTU != rail.usual.mtu { // and so it hides its partner's black hole
			e.doubts = len(rail.endpoints)
		}
	}
	for _, res := range rail.results {
		if res.isUp() && areTogether(res.pair) && !r.isClean(res) {
			res.pair[0].doubts++
			res.pair[1].doubts++
		}
	}
}

func byDoubts(a, b *endpoint) int { return a.doubts - b.doubts }

// goodPartners returns at most n for p[0]: the least doubtful of its part, leaving out the hosts of p.
func goodPartners(p pair, n int) (partners []*endpoint) {
	for _, e := range p[0].rail.endpoints {
		if e.isUp() && e.part == p[1].part && e.host != p[0].host && e.host != p[1].host {
			at := slices.IndexFunc(append(partners, nil), func(old *endpoint) bool { return old == nil || old.doubts > e.doubts })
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
	others := append(goodPartners(suspect, 8), suspect[1])
	slices.SortStableFunc(others, byDoubts)
	i := slices.IndexFunc(others, func(e *endpoint) bool { return e.host != others[0].host })
	if i < 0 {
		return 1
	}
	scale, usual := 1.0, suspect[0].rail.usual
	for _, way := range r.measure(ctx, pair{others[0], others[i]}, true).ways {
		if way.Gbps > 0 && way.LatencyUS > 0 {
			scale = min(scale, way.Gbps/usual.gbps, usual.latencyUS/way.LatencyUS)
		}
	}
	return scale
}

// examine has the doctor check each pair from its first end. It returns the faults of their links, and leaves out
// what the hosts' own checks and their comparison have found.
func (r *run) examine(ctx context.Context, pairs ...pair) map[pair][]doctor.Finding {
	found := make(map[pair][]doctor.Finding)
	r.dispatch(ctx, slices.Values(pairs), task{work: func(p pair) func() {
		findings, err := r.cluster.Examine(ctx, Address{p[0].host.name, p[0].addr()}, Address{p[1].host.name, p[1].addr()})
		return func() {
			if err != nil && !r.noteLoss(err) {
				findings = []doctor.Finding{{Cause: doctor.Unexplained, Text: err.Error()}}
			}
			for _, f := range findings {
				if f.Cause == doctor.Unexplained {
					r.note("the doctor, between %v and %v: %s", p[0].addr(), p[1].addr(), f.Text)
				} else if f.Cause.Severity() == doctor.Error {
					found[p] = append(found[p], f)
				}
			}
		}
	}})
	return found
}

package fabric

import (
	"context"
	"net/netip"
	"slices"
)

// A result is the last word on a pair, which is in the order of its key.
type result struct {
	pair
	// directions has first the one from pair[0]. One with no figure and no error was not tested.
	directions [2]Figures
	// firstError is that of a failure that a retest has not repeated.
	firstError string
	// scale lowers what the others lead one to expect, for a retest at a moment when a good pair was slower too.
	scale      float64
	isRetested bool
	// isSettled says that it has been traced, or has been put off for good.
	isSettled bool
}

func (res *result) failure() string {
	if res.directions[0].Error != "" {
		return res.directions[0].Error
	}
	return res.directions[1].Error
}

func (res *result) isCorrupt() bool {
	return res.directions[0].IsCorrupt || res.directions[1].IsCorrupt
}

func (res *result) retransmissions() uint64 {
	return res.directions[0].Retransmissions + res.directions[1].Retransmissions
}

// A measurement is one test of a pair, in the order of its key.
type measurement struct {
	directions [2]Figures
	// lost is set if a host has gone, or the run has ended. There are then no figures.
	lost error
}

// measure tests one direction and then the other. A thorough test is only to see if all is well, and ends at a failure.
func (r *run) measure(ctx context.Context, p pair, isThorough bool) (m measurement) {
	p = p.key()
	for i, from := range p {
		to := p[1-i]
		test := Test{From: from.Endpoint, To: netip.AddrPortFrom(to.Addr(), to.serverPort), IsThorough: isThorough}
		m.directions[i], m.lost = r.cluster.Measure(ctx, from.host.name, test)
		if m.lost != nil && !isLoss(m.lost) && ctx.Err() == nil {
			m.directions[i].Error, m.lost = m.lost.Error(), nil
		}
		if m.lost != nil || isThorough && m.directions[i].Error != "" {
			break
		}
	}
	return m
}

// record returns nil if nothing was measured.
func (r *model) record(p pair, m measurement) *result {
	if m.lost != nil {
		r.noteLoss(m.lost)
		return nil
	}
	p = p.key()
	res := r.results[p]
	if res == nil {
		res = &result{pair: p, directions: m.directions, scale: 1}
		r.results[p], p[0].rail.results = res, append(p[0].rail.results, res)
		return res
	}
	res.isRetested, res.scale = true, 1
	for i, direction := range m.directions {
		old := res.directions[i]
		if direction == (Figures{}) || old.IsCorrupt { // wrong data is never forgiven
			continue
		}
		if old.Error != "" && direction.Error == "" {
			res.firstError = old.Error
		}
		res.directions[i] = direction
	}
	return res
}

// measureAll tests pairs thoroughly. limit is as a task's.
func (r *run) measureAll(ctx context.Context, pairs []pair, limit int) {
	r.dispatch(ctx, slices.Values(pairs), task{limit: limit, work: func(p pair) func() {
		m := r.measure(ctx, p, true)
		return func() { r.record(p, m) }
	}})
}

// seemsDead is true of an endpoint that would only keep its other partners waiting. A healthy endpoint also fails with
// each bad partner, so every pass makes up for two failures.
func (e *endpoint) seemsDead() bool { return e.failures >= triesApart+2*e.passes }

// sweep tests the pairs that are still worth it, and then looks into what has failed. The first sets aside the
// endpoints that seem dead, so that a second is left with those that turned out not to be.
func (r *run) sweep(ctx context.Context, isFirst bool) {
	skips := func(p pair) bool {
		return r.results[p] != nil || !p.isInOneGroup() || isFirst && (p[0].seemsDead() || p[1].seemsDead())
	}
	done, total := 0, 0
	for p := range r.schedule(r.rails...) {
		if p.isUp() && !skips(p) {
			total++
		}
	}
	if total == 0 && !isFirst {
		return
	}
	r.dispatch(ctx, r.schedule(r.rails...), task{skips: skips, work: func(p pair) func() {
		m := r.measure(ctx, p, false)
		return func() {
			if res := r.record(p, m); res != nil {
				res.countForEnds()
			}
			done++
			r.Progress("testing pairs", done, total)
		}
	}})
	for _, rail := range r.rails {
		if rail.isTestable() {
			rail.usual = rail.findReference()
			r.isolate(ctx, rail)
			r.trace(ctx, rail)
		}
	}
}

func (res *result) countForEnds() {
	for _, e := range res.pair {
		if res.failure() == "" {
			e.passes++
		} else {
			e.failures++
		}
	}
}

package fabric

// Comparing each pair with the rest cannot find a slow majority, or a rail that is evenly slow. So a rail is also
// compared with its own best pair, and with what its ports allow.

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

func slowerOf(directions [2]Figures) float64 { return min(directions[0].Gbps, directions[1].Gbps) }

// byBandwidth returns the pairs that work, with the slowest first.
func (r *rail) byBandwidth() []*result {
	working := slices.DeleteFunc(slices.Clone(r.results), func(res *result) bool {
		return !res.isUnblamed() || res.failure() != "" || slowerOf(res.directions) == 0
	})
	slices.SortStableFunc(working, func(a, b *result) int { return cmp.Compare(slowerOf(a.directions), slowerOf(b.directions)) })
	return working
}

// gbpsAlone measures a pair with no other traffic running, and leaves its result as it is. It returns 0 if the pair fails.
func (r *run) gbpsAlone(ctx context.Context, p pair, how effort) float64 {
	if !p.isUp() {
		return 0
	}
	m := r.measure(ctx, p, how)
	if !r.remember(p, m) || failureOf(m.directions) != "" {
		return 0
	}
	return slowerOf(m.directions)
}

// findBest makes the best pair the reference of its rail if most pairs fall far short of it. One figure may be luck, so
// the best pair and a typical pair take turns alone, and the best must win by the same margin each time.
func (r *run) findBest(ctx context.Context, rail *rail) {
	working := rail.byBandwidth()
	if len(working) == 0 || rail.usual.gbps == 0 {
		return
	}
	best, typical := working[len(working)-1], working[(len(working)-1)/2]
	proven, margin := slowerOf(best.directions), best.tolerance().gbps
	if slow := slowerOf(typical.directions); slow >= margin*proven || slow < margin*rail.usual.gbps {
		return
	}
	for _, how := range []effort{brief, thorough, thorough} {
		r.Progress("comparing the best pair of "+rail.name+" with the rest", 0, 0)
		proven = min(proven, r.gbpsAlone(ctx, best.pair, how))
		if slow := r.gbpsAlone(ctx, typical.pair, how); slow == 0 || slow >= margin*proven {
			return
		}
	}
	rail.provenGbps = proven
	r.renewReference(rail)
}

// The best pair of a rail of NICs must reach these shares of what its ports and their PCIe links allow.
const warningShare, errorShare = 0.8, 0.5

func (r *run) compareWithPortRates(ctx context.Context) {
	for _, rail := range r.testableRails() {
		working := rail.byBandwidth()
		if len(working) == 0 {
			continue
		}
		best := working[len(working)-1]
		p, gbps := best.pair, slowerOf(best.directions)
		limit := min(p[0].LimitGbps, p[1].LimitGbps)
		if p[0].Kind != host.NIC || limit == 0 {
			continue
		}
		// In the sweep, two ports of one card may have shared their PCIe link.
		for try := 0; try < 2 && gbps < warningShare*limit && ctx.Err() == nil; try++ {
			r.Progress("retesting the best pair of "+rail.name+" alone", 0, 0)
			gbps = max(gbps, r.gbpsAlone(ctx, p, thorough))
		}
		if gbps >= warningShare*limit || ctx.Err() != nil {
			continue
		}
		text := fmt.Sprintf("All of %s is slow. Its best pair, %v with %v, reaches %v Gb/s alone. That is %.0f%% of the %v Gb/s that "+
			"their ports and PCIe links allow.", rail.name, p[0], p[1], stats.Round(gbps), 100*gbps/limit, stats.Round(limit))
		f := finding.New(finding.Slow, nil, slowCure(p[0]), text)
		if isVirtual := p[0].IsVirtual || p[1].IsVirtual; gbps >= errorShare*limit || isVirtual {
			f.Severity = finding.Warning
		}
		if r.isCable(rail) {
			f.IsShared = true
			r.find(f, p[:]...)
		} else {
			r.findings = append(r.findings, located{Finding: f, rail: rail})
		}
	}
}

// reportNarrowCore gives only a warning, because no test can tell a design from uplinks that have all come up at a low speed.
func (r *model) reportNarrowCore(rail *rail) {
	// Software that passes through software switches pays for each hop with its CPU, so it needs a far wider gap.
	const softwareShare = 0.1
	usual := rail.usual
	if usual.acrossGbps == 0 || rail.endpoints[0].Kind != host.NIC && usual.acrossGbps > softwareShare*usual.gbps {
		return
	}
	text := fmt.Sprintf("In the rail %s, a pair alone has at most %v Gb/s between two leaves, and %v Gb/s within a leaf. "+
		"All uplinks are slower than the ports of the hosts. That is a fault only if they were built to be faster.",
		rail.name, stats.Round(rail.usual.acrossGbps), stats.Round(rail.usual.gbps))
	cure := r.rerun("Give the bandwidth that the design promises", "--min-gbps", "X")
	r.findings = append(r.findings, located{Finding: finding.New(finding.Congestion, nil, cure, text), rail: rail})
}

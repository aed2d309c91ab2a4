package fabric

import (
	"fmt"
	"maps"
	"slices"

	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/fabric/report"
)

// figures are those of one way, or what is typical of many. What is not known is 0.
type figures struct{ latencyUS, gbps float64 }

// usual is how the sound pairs of a rail do.
type usual struct {
	figures
	mtu int
}

// A tolerance is how much worse than expected a figure may be, as factors.
type tolerance figures

// A NIC's figures are steady, and a PCIe link that has trained down halves them. Those of software follow the load of its CPUs.
var (
	nicTolerance         = tolerance{latencyUS: 3, gbps: 0.75}
	nicBaselineTolerance = tolerance{latencyUS: 1.5, gbps: 0.9}
	softwareTolerance    = tolerance{latencyUS: 10, gbps: 1.0 / 3}
)

// findUsual takes the better quartile, since a few bad endpoints spoil most pairs of a small cluster. Half of them
// spoil even that, and leave only each endpoint's best pair to go by. In software that is often just a lucky one.
func (r *rail) findUsual() (u usual) {
	const beyondLuck = 8
	u.mtu, _ = commonest(r.endpoints, func(e *endpoint) int { return e.MTU })
	var latencies, rates []float64
	bests := make(map[*endpoint]float64)
	for _, res := range r.results {
		for i, way := range res.ways {
			if way.Error == "" && way.Gbps > 0 {
				latencies, rates = append(latencies, way.LatencyUS), append(rates, way.Gbps)
				bests[res.pair[i]] = max(bests[res.pair[i]], min(way.Gbps, res.ways[1-i].Gbps))
			}
		}
	}
	if len(rates) < 6 {
		return u
	}
	u.figures = figures{quantile(latencies, 0.25), quantile(rates, 0.75)}
	kind, _ := commonest(r.endpoints, func(e *endpoint) agent.Kind { return e.Kind })
	if best := quantile(slices.Collect(maps.Values(bests)), 0.75); kind == agent.NIC && nicTolerance.gbps*best > u.gbps || best > beyondLuck*u.gbps {
		u.gbps = best
	}
	return u
}

// quantile sorts its values. It returns 0 if there are none.
func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[int(q*float64(len(values)-1)+0.5)]
}

// A standard is something that figures are held to.
type standard int

const (
	ofBounds standard = iota + 1
	ofBaseline
	ofOthers
)

// A shortfall is a figure that is not good enough. It is zero if there is none.
type shortfall struct {
	standard
	isLatency     bool
	got, expected float64
}

func (s shortfall) String() string {
	got, unit := fmt.Sprintf("%v Gb/s", report.Round(s.got)), "Gb/s"
	if s.isLatency {
		got, unit = fmt.Sprintf("a round trip of %v us", report.Round(s.got)), "us"
	}
	against := map[standard]string{ofBounds: "the bound is", ofBaseline: "the baseline has", ofOthers: "the others have"}[s.standard]
	return fmt.Sprintf("%s, where %s %v %s", got, against, report.Round(s.expected), unit)
}

// share is lower the further it falls short.
func (s shortfall) share() float64 { return min(s.got, s.expected) / max(s.got, s.expected) }

func fallsShort(way agent.Figures, s standard, expected figures, t tolerance) shortfall {
	switch {
	case way.Gbps < t.gbps*expected.gbps:
		return shortfall{s, false, way.Gbps, expected.gbps}
	case expected.latencyUS > 0 && way.LatencyUS > t.latencyUS*expected.latencyUS:
		return shortfall{s, true, way.LatencyUS, expected.latencyUS}
	}
	return shortfall{}
}

// shortfallOf judges one way of a result.
func (r *run) shortfallOf(res *result, i int) shortfall {
	way, from, to := res.ways[i], res.pair[i], res.pair[1-i]
	if way.Error != "" || way == (agent.Figures{}) {
		return shortfall{}
	}
	others, earlier, usual := softwareTolerance, softwareTolerance, from.rail.usual
	if from.Kind == agent.NIC && to.Kind == agent.NIC {
		others, earlier = nicTolerance, nicBaselineTolerance
	}
	if min(from.MTU, to.MTU) < usual.mtu { // which costs bandwidth, and is a finding of its own
		others.gbps /= 4
	}
	others.gbps, others.latencyUS = others.gbps*res.scale, others.latencyUS/res.scale
	if s := fallsShort(way, ofBounds, figures{r.Bounds.MaxLatencyUS, r.Bounds.MinGbps}, tolerance{1, 1}); s.standard != 0 {
		return s
	}
	if s := fallsShort(way, ofBaseline, r.baseline.expects(from, to), earlier); s.standard != 0 {
		return s
	}
	return fallsShort(way, ofOthers, usual.figures, others)
}

// shortfall returns the first, and the way that has it.
func (r *run) shortfall(res *result) (s shortfall, way int) {
	for way := range res.ways {
		if s := r.shortfallOf(res, way); s.standard != 0 {
			return s, way
		}
	}
	return shortfall{}, 0
}

func (r *run) isBad(res *result) bool {
	s, _ := r.shortfall(res)
	return res.failure() != "" || s.standard != 0
}

// isClean is true of a pair that gives no reason to look again.
func (r *run) isClean(res *result) bool {
	return !r.isBad(res) && res.firstError == "" && res.repairs() == 0
}

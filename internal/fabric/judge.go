package fabric

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

// figures are those of one direction, or what is typical of many. What is not known is 0.
type figures struct{ latencyUS, gbps float64 }

// usual is how the healthy pairs of a rail do.
type usual struct {
	figures
	mtu, packetSize int
	// acrossGbps, unless 0, is the best bandwidth between two leaves, and is far below that within a leaf.
	acrossGbps float64
}

// A tolerance is how much worse than expected a figure may be, as factors. A latency may also be higher by noiseUS.
type tolerance struct{ latencyUS, gbps, noiseUS float64 }

// smallMTUShare is how much bandwidth may be left with packets of 1,024 bytes in the place of 4,096.
const smallMTUShare = 0.25

// A NIC's figures are steady, and a PCIe link that has trained down halves them. Those of software follow the load of its CPUs.
var (
	nicTolerance         = tolerance{latencyUS: 3, gbps: 0.75, noiseUS: 0.5}
	nicBaselineTolerance = tolerance{latencyUS: 1.5, gbps: 0.9, noiseUS: 0.5}
	softwareTolerance    = tolerance{latencyUS: 10, gbps: 1.0 / 3}
)

// The quantiles of a rail's figures.
const lowerQuartile, median, upperQuartile = 0.25, 0.5, 0.75

// findReference returns the figures with which each pair of a rail is compared. They are the better quartile of all
// measurements, because a few bad endpoints spoil most pairs of a small cluster.
func (r *rail) findReference() (u usual) {
	// leastMeasurements is both directions of three pairs. Two hosts have no others to be compared with.
	const leastMeasurements = 6
	u.mtu, _ = commonest(r.endpoints, func(e *endpoint) int { return e.MTU })
	u.packetSize, _ = commonest(r.endpoints, (*endpoint).packetSize)
	var latencies, rates []float64
	for _, res := range r.results {
		for _, direction := range res.directions {
			if direction.Error == "" && direction.Gbps > 0 {
				latencies, rates = append(latencies, direction.LatencyUS), append(rates, direction.Gbps)
			}
		}
	}
	if len(rates) >= leastMeasurements {
		u.figures = figures{quantile(latencies, lowerQuartile), max(quantile(rates, upperQuartile), r.provenGbps)}
		u.acrossGbps = r.findNarrowCore(u.gbps)
	}
	return u
}

// findNarrowCore is for a fabric in which all uplinks are slower than the ports of the hosts, as they may be by design.
// It returns the best bandwidth between leaves if that is far below the reference, and below what two leaves have within themselves.
func (r *rail) findNarrowCore(reference float64) (best float64) {
	for _, res := range r.results {
		if res.crossesLeaves() {
			best = max(best, res.directions[0].Gbps, res.directions[1].Gbps)
		}
	}
	isFast := make(map[string]bool)
	for _, res := range r.results {
		if leaf := res.pair[0].leaf; leaf == res.pair[1].leaf && best < res.tolerance().gbps*min(slowerOf(res.directions), reference) {
			isFast[leaf] = true
		}
	}
	if len(isFast) < 2 {
		return 0
	}
	return best
}

// packetSize is the most payload of one packet. A larger MTU of an interface adds nothing on RoCE or InfiniBand.
func (e *endpoint) packetSize() int {
	const largestPathMTU = 4096
	if e.Transport == verbs.IWARP {
		return e.MTU
	}
	return cmp.Or(e.PathMTU, min(e.MTU, largestPathMTU))
}

func (p pair) tolerance() tolerance {
	if p[0].Kind == host.NIC && p[1].Kind == host.NIC {
		return nicTolerance
	}
	return softwareTolerance
}

// quantile sorts its values. It returns 0 if there are none.
func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[int(q*float64(len(values)-1)+0.5)]
}

// A standard is something with which figures are compared.
type standard int

const (
	ofBounds standard = iota + 1
	ofBaseline
	ofOthers
	// ofStart is a port's own figure in the first rounds of a load. ofNothing is missed only by a load that carries no data.
	ofStart
	// ofPairs is what the pairs had before the loads.
	ofPairs
	ofNothing
)

// A shortfall is a figure that is not good enough. It is zero if there is none.
type shortfall struct {
	standard
	isLatency     bool
	got, expected float64
}

func (s shortfall) String() string {
	got, unit := fmt.Sprintf("%v Gb/s", stats.Round(s.got)), "Gb/s"
	if s.isLatency {
		got, unit = fmt.Sprintf("a round trip of %v us", stats.Round(s.got)), "us"
	}
	if s.standard == ofNothing {
		return "no data"
	}
	against := map[standard]string{
		ofBounds: "the bound is", ofBaseline: "the baseline has", ofOthers: "the others have", ofStart: "it began with", ofPairs: "a pair alone has",
	}[s.standard]
	return fmt.Sprintf("%s, where %s %v %s", got, against, stats.Round(s.expected), unit)
}

// share is lower the further it falls short.
func (s shortfall) share() float64 { return min(s.got, s.expected) / max(s.got, s.expected) }

func fallsShort(direction Figures, s standard, expected figures, t tolerance) shortfall {
	switch {
	case direction.Gbps < t.gbps*expected.gbps:
		return shortfall{s, false, direction.Gbps, expected.gbps}
	case expected.latencyUS > 0 && direction.LatencyUS > max(t.latencyUS*expected.latencyUS, expected.latencyUS+t.noiseUS):
		return shortfall{s, true, direction.LatencyUS, expected.latencyUS}
	}
	return shortfall{}
}

// shortfallOf judges one direction of a result.
func (r *model) shortfallOf(res *result, i int) shortfall {
	direction, from, to := res.directions[i], res.pair[i], res.pair[1-i]
	if direction.Error != "" || direction.Gbps == 0 {
		return shortfall{}
	}
	others, earlier, usual := res.tolerance(), softwareTolerance, from.rail.usual
	if others == nicTolerance {
		earlier = nicBaselineTolerance
	}
	if min(from.packetSize(), to.packetSize()) < usual.packetSize { // A small MTU is a finding of its own.
		others.gbps *= smallMTUShare
	}
	if usual.acrossGbps > 0 && res.crossesLeaves() {
		usual.gbps = usual.acrossGbps
	}
	others.gbps, others.latencyUS = others.gbps*res.scale, others.latencyUS/res.scale
	bounds := figures{r.Bounds.MaxLatencyUS, max(r.Bounds.MinGbps, r.Bounds.MinShare*min(from.Gbps, to.Gbps))}
	if s := fallsShort(direction, ofBounds, bounds, tolerance{latencyUS: 1, gbps: 1}); s.standard != 0 {
		return s
	}
	if s := fallsShort(direction, ofBaseline, r.baseline.expects(from, to), earlier); s.standard != 0 {
		return s
	}
	return fallsShort(direction, ofOthers, usual.figures, others)
}

// shortfall returns the first, and the direction that has it.
func (r *model) shortfall(res *result) (s shortfall, direction int) {
	for direction := range res.directions {
		if s := r.shortfallOf(res, direction); s.standard != 0 {
			return s, direction
		}
	}
	return shortfall{}, 0
}

func (r *model) isBad(res *result) bool {
	s, _ := r.shortfall(res)
	return res.isBroken() || s.standard != 0
}

// isClean is true of a pair that gives no reason to look again.
func (r *model) isClean(res *result) bool {
	return !r.isBad(res) && res.retransmissions() == 0
}

package finding

import (
	"fmt"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
)

// Coverage says what a verdict covers. A figure that does not apply, or that was not measured, is left out.
type Coverage struct {
	// Ports is how many ports have carried the test's traffic or, in the check of one host, were looked at.
	Ports int `json:"ports"`
	// Classes has the traffic classes that were tested.
	Classes []CoveredClass `json:"classes,omitempty"`
	// FlowsPerPair is the fewest flows that any tested pair has had, in each direction.
	FlowsPerPair int `json:"flows_per_pair,omitempty"`
	// SmallestLossRate is the lowest loss of a port's full-size packets that would have been found in 99 of 100 runs.
	SmallestLossRate float64 `json:"smallest_loss_rate,omitempty"`
	// Links counts the directions of cables between switches that test flows are known to have crossed.
	// KnownLinks counts all that the traces or the topology files have shown.
	Links      int `json:"links,omitempty"`
	KnownLinks int `json:"known_links,omitempty"`
	// UntracedFlows counts the flows between leaves whose path is not fully known.
	UntracedFlows int `json:"untraced_flows,omitempty"`
	// GPUs counts the GPUs whose memory has carried traffic.
	GPUs int `json:"gpus,omitempty"`
	// LeftOut has the ports and the GPUs that are out of scope.
	LeftOut []LeftOut `json:"left_out,omitempty"`
}

// A CoveredClass is a traffic class. It has neither TOS nor SL if it is the default class of the ports.
type CoveredClass struct {
	Name string `json:"name"`
	TOS  *uint8 `json:"tos,omitempty"`
	SL   *uint8 `json:"sl,omitempty"`
	// IsOptional says that nothing is set up to use the class. It has had a short test, and its faults are only warnings.
	IsOptional bool `json:"optional,omitempty"`
}

// A LeftOut is a port of some hosts that is out of scope.
type LeftOut struct {
	Port string `json:"port"`
	// Hosts is a list as --hosts takes it.
	Hosts  string `json:"hosts"`
	Reason string `json:"reason"`
}

// SmallestLossRate returns the lowest loss that so many packets show at least twice in 99 of 100 runs. It is 0 if they are too few.
func SmallestLossRate(packets int) float64 {
	const expectedLosses = 7
	if packets <= expectedLosses {
		return 0
	}
	return TwoDigits(expectedLosses / float64(packets))
}

// TwoDigits rounds a rate, which a count of a few lost packets cannot give more exactly.
func TwoDigits(rate float64) (rounded float64) {
	_, _ = fmt.Sscan(fmt.Sprintf("%.2g", rate), &rounded)
	return rounded
}

// Count returns a number with its noun, which takes an s in the plural.
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// Lines returns the coverage for people.
func (c Coverage) Lines() (lines []string) {
	const mostShown = 8
	for _, l := range c.LeftOut[:min(len(c.LeftOut), mostShown)] {
		lines = append(lines, escape.Line(fmt.Sprintf("out of scope: %s of %s, because %s", l.Port, l.Hosts, l.Reason)))
	}
	if more := len(c.LeftOut) - mostShown; more > 0 {
		lines = append(lines, fmt.Sprintf("out of scope: %d more, which the JSON lists", more))
	}
	parts := []string{Count(c.Ports, "port")}
	if c.GPUs > 0 {
		parts[0] += " and " + Count(c.GPUs, "GPU")
	}
	if len(c.Classes) == 0 {
		return append(lines, "covered: "+parts[0]+"; no RDMA traffic was tested")
	}
	var names []string
	for _, class := range c.Classes {
		if class.IsOptional {
			class.Name = "a short test of " + class.Name
		}
		names = append(names, class.Name)
	}
	parts = append(parts, strings.Join(names, " and "))
	if c.FlowsPerPair > 0 {
		parts = append(parts, Count(c.FlowsPerPair, "flow")+" for each pair")
	}
	if c.KnownLinks > 0 {
		parts = append(parts, fmt.Sprintf("%d of %d links between switches, counting each direction", c.Links, c.KnownLinks))
	}
	if c.UntracedFlows > 0 {
		parts = append(parts, Count(c.UntracedFlows, "flow")+" could not be traced")
	}
	if c.SmallestLossRate > 0 {
		parts = append(parts, fmt.Sprintf("could detect a loss of full-size packets as low as %g%%", TwoDigits(100*c.SmallestLossRate)))
	} else {
		parts = append(parts, "loss of full-size packets was not counted")
	}
	return append(lines, "covered: "+strings.Join(parts, "; "))
}

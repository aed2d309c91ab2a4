package doctor

import (
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// summarize notes what was tried, so that a pass says what it is worth.
func (d *diagnosis) summarize() {
	for i, end := range d.ends() {
		if r := d.routes[i]; end.ByLID {
			d.note("%s: %s with LID %d and MTU %d, without IP", end.Host.Name, end.PortName(), end.LID, end.PathMTU)
		} else if end.Device != "" && r.MTU != 0 {
			d.note("%s: %v on %s with MTU %d, device %s (%s)", end.Host.Name, end.Addr, r.Interface, r.MTU, end.Device, end.Transport)
		}
	}
	if d.there != nil && d.isPlain {
		d.note("%v: another program has the RoCE port there, so RDMA was tried only against its server on port %d",
			d.target.Addr, d.serverPort)
	} else if d.isPlain {
		d.note("%v: a plain server on port %d, so its host, plain IP and the directions were not examined", d.target.Addr, d.serverPort)
	}
	inClass := ""
	if class := d.class(); class.Kind != "" {
		inClass = " in " + class.String()
	}
	for _, s := range slices.Backward(d.lossTests()) {
		if s.lossTest == d.rdma {
			d.note("%s%s: %s", s.name, inClass, s.summary())
		} else if !d.class().IsOptional {
			d.note("%s: %s", s.name, s.summary())
		}
	}
	if round := d.lastFlows(); round != nil {
		line := fmt.Sprintf("connections%s: %d of %d passed", inClass, round.count(pingResult.Passed), len(round))
		if len(d.sizes) > 0 && d.sizes[0].Passed() {
			line += fmt.Sprintf(", and %d validated pings of %d bytes", d.sizes[0].Iterations, largePing)
		}
		if len(d.retransmissions) > 0 {
			line += "; " + summarizeLoss(d.retransmissions[len(d.retransmissions)-1].counts)
			if d.isPlain && d.here.Transport == verbs.IWARP {
				line += " towards the far end (this end cannot count the other direction)"
			}
		} else if d.rdma == nil && d.ipRounds() == nil {
			line += "; loss was not measured"
		}
		d.note("%s", line)
	}
}

func (s *lossTest) summary() string {
	if s.lossTooHigh {
		return summarizeLoss(s.rounds[1]) + ", which is too many to try anything else"
	}
	line := fmt.Sprintf("%d of %d flows work in both directions", s.good().Count(), probe.FlowCount)
	if s.good() != 0 {
		line += fmt.Sprintf(", up to %d bytes", s.largest())
	}
	if len(s.rounds) > 0 {
		line += "; " + summarizeLoss(s.rounds[len(s.rounds)-1])
		if s.good() != probe.AllFlows {
			line += " on the working flows"
		}
	}
	if len(s.rounds) > 1 && !isConfirmedLoss(s.rounds) {
		line += ", after " + summarizeLoss(s.rounds[0]) + " in larger bursts"
	}
	return line
}

func summarizeLoss(round [2]count) string {
	line := fmt.Sprintf("%d of %d packets lost", round[out].lost()+round[back].lost(), round[out].Sent+round[back].Sent)
	if overflowed := round[out].Overflowed + round[back].Overflowed; overflowed > 0 {
		line += fmt.Sprintf(" (and %d found a host's buffer full)", overflowed)
	}
	return line
}

// coverage has no port unless RDMA was tried.
func (d *diagnosis) coverage() finding.Coverage {
	if d.rdma == nil && d.flows == nil {
		return finding.Coverage{}
	}
	c := finding.Coverage{Ports: 2, Classes: []finding.CoveredClass{Covered(d.class())}, FlowsPerPair: len(d.lastFlows())}
	if tests := d.lossTests(); len(tests) > 0 {
		c.FlowsPerPair, c.SmallestLossRate = probe.FlowCount, finding.SmallestLossRate(tests[0].fullSizeSent)
	}
	return c
}

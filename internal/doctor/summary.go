package doctor

import (
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/verbs"
)

// summarize notes what was tried, so that a pass says what it is worth.
func (d diagnosis) summarize() {
	for i, end := range d.ends() {
		if r := d.routes[i]; end.Device != "" && r.MTU != 0 {
			d.note("%s: %v on %s with MTU %d, device %s (%s)", end.Host.Name, end.Addr, r.Interface, r.MTU, end.Device, end.Transport)
		}
	}
	if d.there != nil && d.isPlain {
		d.note("%v: another program has the RoCE port there, so RDMA was tried only against its server on port %d", d.target.Addr, d.serverPort)
	} else if d.isPlain {
		d.note("%v: a plain server on port %d, so its host, plain IP and the directions were not examined", d.target.Addr, d.serverPort)
	}
	for _, s := range slices.Backward(d.surveys()) {
		d.note("%s: %s", s.name, s.summary())
	}
	if round := d.lastFlows(); round != nil {
		line := fmt.Sprintf("connections: %d of %d passed", round.count(pingResult.passed), len(round))
		if len(d.sizes) > 0 && d.sizes[0].passed() {
			line += fmt.Sprintf(", and %d validated pings of %d bytes", d.sizes[0].pings, burstSize)
		}
		if len(d.repairs) > 0 {
			line += "; " + summarizeLoss(d.repairs[len(d.repairs)-1].counts)
			if d.isPlain && d.here.Transport == verbs.IWARP {
				line += " on the way there (this end cannot count the way back)"
			}
		} else if d.rdma == nil && d.ipLoss() == nil {
			line += "; loss was not measured"
		}
		d.note("%s", line)
	}
}

func (s *survey) summary() string {
	if s.isHopeless {
		return summarizeLoss(s.loss[1]) + ", which is too many to try anything else"
	}
	line := fmt.Sprintf("%d of %d flows work both ways", s.good().count(), flowCount)
	if s.good() != 0 {
		line += fmt.Sprintf(", up to %d bytes", s.largest())
	}
	if len(s.loss) > 0 {
		line += "; " + summarizeLoss(s.loss[len(s.loss)-1])
	}
	if _, isConfirmed := confirmedLoss(s.loss); len(s.loss) > 1 && !isConfirmed {
		line += ", after " + summarizeLoss(s.loss[0]) + " in larger bursts"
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

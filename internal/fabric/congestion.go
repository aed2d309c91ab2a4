package fabric

// A RoCE network that is set up well answers a full queue with ECN marks and CNPs, has few pauses, and loses no packet.
// This file says what the counters of the NICs show instead.

import (
	"fmt"
	"strings"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

// fewSequenceErrors can come from bit errors alone.
const fewSequenceErrors = 10

// loadCure is for a fault of the whole rail under load.
func (l *loadedRail) loadCure() finding.Cure {
	if l.transport() == verbs.InfiniBand {
		return finding.NewCure("a host of that subnet", "Check the speed, the width and the errors of each link", "sudo iblinkinfo; sudo ibqueryerrors")
	}
	return finding.NewCure("a host of that rail", "Compare the classes that have PFC and ECN with those of the switches, and with --tos",
		"dcb pfc show dev INTERFACE; dcb app show dev INTERFACE")
}

// aboutPFC returns "" unless packets were lost.
func aboutPFC(c host.Congestion) string {
	if c[host.SequenceErrors] <= fewSequenceErrors {
		return ""
	}
	lost := fmt.Sprintf("the NICs counted %d sequence errors", c[host.SequenceErrors])
	switch paused, isCounted := c.PausedPriorities(); {
	case paused != nil:
		return fmt.Sprintf("%s, though they counted pauses of priority %s. PFC is on for another class than that of the load, or not at every hop.",
			lost, strings.Join(paused, " and "))
	case isCounted && c[host.LinkPauses] == 0:
		return lost + " and no pause. PFC is off in the class of the load."
	}
	return lost + ". PFC is off, or is on for another class than that of the load."
}

// aboutECN returns "" unless a queue was full, and the NICs have counters of CNPs that did not rise.
func aboutECN(c host.Congestion) string {
	paused, _ := c.PausedPriorities()
	switch cnps, isCounted := c[host.CNPs]; {
	case !isCounted || cnps > 0:
	case c[host.ECNMarks] > 0:
		return fmt.Sprintf("the NICs counted %d packets with an ECN mark and no CNP. The NICs have ECN off in the class of the load.", c[host.ECNMarks])
	case paused != nil || c[host.LinkPauses] > 0 || c[host.SequenceErrors] > fewSequenceErrors:
		return "the NICs counted pauses or lost packets, but no ECN mark and no CNP. ECN is off, or is on for another class than that of the load."
	}
	return ""
}

// reportCongestion gives one warning about PFC and one about ECN. It says nothing if a known fault may have lost the packets.
func (l *loadedRail) reportCongestion() {
	if l.isFaulty || l.outages != nil || l.hasLostAgent() {
		return
	}
	for _, about := range []func(host.Congestion) string{aboutPFC, aboutECN} {
		var f finding.Finding
		count := 0
		for _, sum := range l.sums {
			text := about(sum.counters)
			if text == "" {
				continue
			}
			count++
			load := report.Load{Pattern: sum.pattern}
			if sum.port != nil {
				load.Receiver = sum.port.host.name
			}
			if count == 1 {
				f = finding.New(finding.Congestion, nil, l.loadCure(), fmt.Sprintf("In the rail %s, under the load %s, %s", l.name, load.Title(), text))
				f.Load = string(sum.pattern)
			}
		}
		if count > 0 {
			f.Text += fmt.Sprintf(" That was seen in %d of %s.", count, finding.Count(len(l.sums), "load"))
			l.findInRail(f)
		}
	}
}

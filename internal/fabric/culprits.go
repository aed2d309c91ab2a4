package fabric

// The words of the findings about links and switches.

import (
	"fmt"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/internal/locate"
	"github.com/krpingd/krpingd/internal/topology"
)

// A culprit is a fault that the retests have confirmed.
type culprit struct {
	locate.Fault
	cause finding.Cause
	// evidence is one or two sentences, and example is a flow that has the fault.
	evidence string
	example  *flow
}

// deadRate is the loss above which a flow counts as dead.
const deadRate = 0.9

// lossCulprit compares the flows through a fault with those that meet no fault.
func (c *chart) lossCulprit(fault locate.Fault, all []locate.Fault) culprit {
	var through, apart struct{ flows, dead, narrow, sent, lost int }
	one, corrupted := culprit{Fault: fault, cause: finding.Loss}, make(map[*bundle]int)
	others := slices.DeleteFunc(slices.Clone(all), func(other locate.Fault) bool { return other.Part == fault.Part })
	for f := range flowsOf(c.bundles) {
		count, sum := f.careful, &apart
		isThrough := f.crosses(fault.Part) || count.Lost > 0 && locate.ChanceOf(f.crossings, fault.Part) > 0
		meetsOther := slices.ContainsFunc(others, func(other locate.Fault) bool {
			return f.crosses(other.Part) || !isThrough && locate.ChanceOf(f.crossings, other.Part) > 0
		})
		if isThrough && count.Lost > 0 && (one.example == nil || !meetsOther) {
			one.example = f
		}
		if count.Sent == 0 || meetsOther && (!isThrough || fault.Rate <= deadRate) {
			continue
		}
		if isThrough {
			sum, corrupted[f.bundle] = &through, f.bundle.corrupted
		}
		sum.flows, sum.sent, sum.lost = sum.flows+1, sum.sent+count.Sent, sum.lost+count.Lost
		if count.IsDead() {
			sum.dead++
		}
		if count.PassesSmall && f.crosses(fault.Part) {
			sum.narrow++
		}
	}
	changed := 0
	for _, count := range corrupted {
		changed += count
	}
	one.evidence = fmt.Sprintf("The %d flows through it lost %d of %d full-size packets (%g%%).", through.flows, through.lost, through.sent,
		finding.TwoDigits(100*float64(through.lost)/float64(max(through.sent, 1))))
	switch {
	case through.lost == 0:
		one.evidence = fmt.Sprintf("The flows through it also meet another fault, and lose about %g%% more than that explains.", finding.TwoDigits(100*fault.Rate))
	case 2*changed > through.lost:
		one.cause, one.evidence = finding.Corruption, fmt.Sprintf("%s %d of those arrived changed.", one.evidence, min(changed, through.lost))
	case fault.Rate > deadRate && 4*through.narrow > through.dead:
		one.cause = finding.MTUBlackHole
		one.evidence = fmt.Sprintf("%d of the %d flows through it pass small packets and no full-size packet.", through.narrow, through.flows)
	case fault.Rate > deadRate:
		one.cause, one.evidence = finding.BadPath, fmt.Sprintf("%d of the %d flows through it carry nothing.", through.dead, through.flows)
	}
	if apart.flows > 0 {
		one.evidence += fmt.Sprintf(" The %d flows that avoid it lost %d of %d packets.", apart.flows, apart.lost, apart.sent)
	}
	return one
}

func (c *chart) slowCulprit(fault locate.Fault, usualGbps float64) culprit {
	one, tested := culprit{Fault: fault, cause: finding.Slow}, 0
	var rates []float64
	for f := range flowsOf(c.bundles) {
		if f.speedCount().Sent > 0 && locate.ChanceOf(f.crossings, fault.Part) > 0 {
			tested++
			if f.speed.isSlow {
				one.example, rates = f, append(rates, f.speed.gbps)
			}
		}
	}
	one.evidence = fmt.Sprintf("Tested alone, %d of %d connections through it are slow. They have %v Gb/s, where other paths have %v Gb/s.",
		len(rates), tested, stats.Round(quantile(rates, median)), stats.Round(usualGbps))
	return one
}

// candidates returns the parts that a culprit may be. It leaves out each part that another of them includes.
func (c *chart) candidates(one culprit) (parts []topology.Part) {
	for _, id := range append([]locate.Part{one.Part}, one.Rivals...) {
		part := c.Part(id)
		if part.Kind == topology.WholeSwitch && c.Switches[part.Index].Ends > 0 && one.Share < 1 { // Only its uplinks can differ by flow.
			part.Kind = topology.Uplinks
		}
		if !slices.Contains(parts, part) {
			parts = append(parts, part)
		}
	}
	all := slices.Clone(parts)
	return slices.DeleteFunc(parts, func(part topology.Part) bool {
		return slices.ContainsFunc(all, func(other topology.Part) bool {
			isItsUplink := other.Kind == topology.Uplinks && part.Kind == topology.SwitchLink &&
				(part.Link.From == other.Index || part.Link.To == other.Index)
			isOtherDirection := other == all[0] && other != part && other.Cable() == part.Cable()
			return isItsUplink || isOtherDirection || part.Kind == topology.Core && other.Kind == topology.SilentSwitch
		})
	})
}

// leavesOf names the leaves at the ends of the flows that have a fault.
func (c *chart) leavesOf(one culprit) string {
	const most = 8
	var names []string
	for f := range flowsOf(c.bundles) {
		if (f.screened.Lost+f.careful.Lost > 0 || f.speed.isSlow) && f.crosses(one.Part) {
			names = append(names, f.from().leaf, f.to().leaf)
		}
	}
	if names == nil {
		return "the leaves"
	}
	slices.Sort(names)
	names = slices.Compact(names)
	if list := hostlist.Compress(names); len(names) <= most || !strings.Contains(list, ",") {
		return list
	}
	return fmt.Sprintf("%s and %d other leaves", strings.Join(names[:most], ", "), len(names)-most)
}

// name adds a part to a finding, and returns it in words.
func (c *chart) name(part topology.Part, one culprit, f *finding.Finding) string {
	var link finding.Link
	switch part.Kind {
	case topology.HostLink:
		link = finding.Link{From: c.ends[part.Index].host.name, To: c.ends[part.Index].leaf}
	case topology.SwitchLink:
		l := part.Link
		link = finding.Link{From: c.Switches[l.From].Name, To: c.Switches[l.To].Name, FromPort: l.FromPort, ToPort: l.ToPort}
	case topology.WholeSwitch:
		f.Switches = append(f.Switches, c.Switches[part.Index].Name)
		if name := c.Switches[part.Index].Name; !strings.HasPrefix(name, unnamedLeaf) {
			return "the switch " + name
		}
		return c.Switches[part.Index].Name
	case topology.Uplinks:
		leaf, words := c.Switches[part.Index].Name, "one uplink of "
		if one.Share == 1 && one.Rate > deadRate && one.cause != finding.Slow {
			words = "every uplink of "
		} else if one.Share == 1 {
			words = "one or more uplinks of "
		}
		f.Switches = append(f.Switches, leaf)
		which := map[topology.Direction]string{topology.Up: " (for packets that leave it)", topology.Down: " (for packets to it)"}
		return words + leaf + which[part.Direction]
	case topology.SilentSwitch, topology.Core:
		words := "a switch or link between " + c.leavesOf(one)
		if part.Kind == topology.SilentSwitch {
			words = "a silent switch between " + c.leavesOf(one)
		}
		f.Switches = append(f.Switches, words)
		return words
	}
	if part.Direction == topology.Down {
		link = link.Reverse()
	}
	f.Links = append(f.Links, link)
	if part.Direction == topology.Both {
		f.Links = append(f.Links, link.Reverse())
		return link.Cable()
	}
	return link.String()
}

// place adds the parts that a culprit may be to a finding.
func (c *chart) place(parts []topology.Part, one culprit, f *finding.Finding) {
	var names []string
	for _, part := range parts {
		names = append(names, c.name(part, one, f))
	}
	f.Switches, f.Place = slices.Compact(f.Switches), strings.Join(names, " or ")
}

func (c *chart) findingFor(one culprit, parts []topology.Part) finding.Finding {
	f := finding.Finding{Cause: one.cause, Severity: finding.Error, Rail: c.rail.name, Cure: c.cureFor(one.cause)}
	c.place(parts, one, &f)
	f.Text = fmt.Sprintf("In the rail %s, the fault is in %s.", c.rail.name, f.Place)
	if len(parts) > 1 {
		f.Text += " The tested paths cannot tell them apart. These counts are for " + c.name(c.Part(one.Part), one, new(finding.Finding)) + "."
	}
	f.Text += " " + one.evidence
	if one.cause == finding.Loss {
		f.LossRate = finding.TwoDigits(one.Rate)
	}
	if one.Share < 1 {
		f.FlowShare = finding.TwoDigits(one.Share)
		f.Text += fmt.Sprintf(" The fault affects about %g%% of its flows.", finding.TwoDigits(100*one.Share))
	}
	switch kind := parts[0].Kind; {
	case kind == topology.SwitchLink && one.Share < 1:
		f.Text += " Suspect one of several parallel cables."
	case kind < topology.Uplinks || kind == topology.SilentSwitch:
	case one.example.isCertain && one.Share == 1:
		f.Text += " The failures do not follow the known paths: either all those paths are at fault, or the switches spread each flow over them."
	case one.example.isCertain:
		f.Text += " The failures do not follow the known paths: the NICs may choose their own ports, or the switches may spread each flow."
	default:
		f.Text += " The paths of these flows are not known."
	}
	return doctor.InClass(f, c.rail.class.Class)
}

func (c *chart) cureFor(cause finding.Cause) finding.Cure {
	advice := map[finding.Cause]string{
		finding.Loss:         "read the error counters of the switch ports, and change the cable or the optics where they rise",
		finding.BadPath:      "check the state, the routes and the ACLs of the switch ports",
		finding.MTUBlackHole: "give the switch ports the MTU of the hosts" + c.mtuInWords(),
		finding.Slow:         "check the speed and the width of the switch ports",
		finding.Corruption:   "swap the switches on that path in turn",
	}[cause]
	if c.isInfiniBand() && cause != finding.Corruption {
		return finding.NewCure("a host of that subnet", "With its output, "+advice, "sudo iblinkinfo; sudo ibqueryerrors")
	}
	return c.options.rerunAfter(advice)
}

// mtuInWords is empty if the endpoints have no IP interface.
func (c *chart) mtuInWords() string {
	mtu := slices.MaxFunc(c.ends, func(a, b *endpoint) int { return a.MTU - b.MTU }).MTU
	if mtu == 0 || c.isInfiniBand() {
		return ""
	}
	return fmt.Sprint(", which is ", mtu)
}

func drawingOf(g *topology.Graph) *report.Network {
	network := new(report.Network)
	for _, s := range g.Switches {
		network.Switches = append(network.Switches, report.Switch{Name: s.Name, Tier: s.Tier})
	}
	for _, l := range g.Links() {
		network.Cables = append(network.Cables, [2]int{min(l.From, l.To), max(l.From, l.To)})
	}
	slices.SortFunc(network.Cables, func(a, b [2]int) int { return slices.Compare(a[:], b[:]) })
	network.Cables = slices.Compact(network.Cables)
	return network
}

package fabric

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/testenv"
)

// underLoad runs a made-up cluster on a fake clock. With no leaves, the cluster has one switch.
func underLoad(t *testing.T, c *clos, options Options) (r *report.Report) {
	t.Helper()
	options.IsQuick = true
	if options.Loads == nil {
		options.Loads = report.Patterns()
	}
	if c.leaves > 0 {
		c.prepareHosts()
	}
	synctest.Test(t, func(t *testing.T) {
		var err error
		r, err = c.run(context.Background(), options)
		testenv.Must(t, err)
	})
	return r
}

func flat(hosts int) *clos { return &clos{madeUp: &madeUp{hosts: hosts}} }

func leafSpine(leaves, spines, hostsPerLeaf int) *clos {
	return &clos{madeUp: new(madeUp), leaves: leaves, spines: spines, hostsPerLeaf: hostsPerLeaf}
}

// with gives the links for which matches is true that share of their rate, from one time of the loads to another.
func (c *clos) with(share float64, from, until time.Duration, matches func(from, to string) bool) *clos {
	earlier := c.capacity
	c.capacity = func(a, b hop, at time.Duration) float64 {
		switch {
		case at >= from && at < until && matches(a.String(), b.String()):
			return share
		case earlier != nil:
			return earlier(a, b, at)
		}
		return 1
	}
	return c
}

const forever = time.Duration(math.MaxInt64)

func linkOf(from, to string) func(a, b string) bool {
	return func(a, b string) bool { return (a == from || from == "") && (b == to || to == "") }
}

func TestHealthyFabricsPassUnderLoad(t *testing.T) {
	colliding, fixedRoutes := leafSpine(6, 4, 4), leafSpine(8, 8, 8)
	colliding.ignoresPorts, fixedRoutes.spineFor = true, func(to int) int { return to * 7 / 3 % 8 }
	for name, c := range map[string]*clos{
		"two hosts": flat(2), "three hosts": flat(3), "two groups of incast": flat(70), "two rails": {madeUp: &madeUp{hosts: 5, rails: 2}},
		"oversubscribed": leafSpine(4, 2, 6), "an odd number": leafSpine(3, 3, 3), "flows that collide": colliding, "fixed routes": fixedRoutes,
	} {
		r := underLoad(t, c, Options{Duration: 20 * time.Second})
		testenv.Equal(t, name, named(r), "")
		for _, l := range r.Loads {
			var sum float64
			for _, s := range l.Senders {
				sum += s.Gbps
			}
			if math.Abs(sum/l.Gbps-1) > 0.01 || l.Pattern == report.Incast && l.Gbps > 392 || l.Seconds == 0 {
				t.Errorf("%s: the senders of %s add up to %v Gb/s: %s", name, l.Title(), sum, l.Summary())
			}
		}
	}
}

func TestABisectionFillsTheUplinksAndGivesTheRatio(t *testing.T) {
	l := underLoad(t, leafSpine(4, 2, 6), Options{Loads: []report.Pattern{report.Bisection}}).Loads[0]
	testenv.Equal(t, "Gb/s", l.Gbps, stats.Round(4*2*392))
	testenv.Equal(t, "the ratio", math.Round(l.Oversubscription), 3)
	testenv.Equal(t, "the senders", len(l.Senders), 24)
}

func TestWhatFallsShortUnderLoadIsNamed(t *testing.T) {
	const late = 30 * time.Second
	for want, c := range map[string]*clos{
		"slow node03":                    flat(8).with(0.5, 0, forever, linkOf("node03", "")),
		"slow node05":                    flat(8).with(0.8, late, forever, linkOf("", "node05")),
		"slow node02; slow node07":       flat(9).with(0.3, 0, forever, linkOf("node02", "")).with(0.6, late, forever, linkOf("", "node07")),
		"slow":                           flat(8).with(0.7, late, forever, linkOf("", "")),
		"slow node01 node02":             flat(2).with(0.5, late, forever, linkOf("node01", "")),
		"slow node02":                    flat(3).with(0.2, late, forever, linkOf("node02", "")).with(0.2, late, forever, linkOf("", "node02")),
		"slow node06":                    leafSpine(4, 4, 4).with(0.5, 0, forever, linkOf("", "node06")),
		"slow leaf2>spine3":              leafSpine(4, 4, 4).with(0.5, 0, forever, linkOf("leaf2", "spine3")),
		"slow spine1>leaf3":              leafSpine(5, 2, 4).with(0.25, late, forever, linkOf("spine1", "leaf3")),
		"slow leaf1>spine2; slow node10": leafSpine(4, 4, 4).with(0.4, 0, forever, linkOf("leaf1", "spine2")).with(0.4, 0, forever, linkOf("node10", "")),
		"slow leaf3": leafSpine(5, 2, 4).with(0.5, 0, forever, linkOf("leaf3", "spine1")).
			with(0.5, 0, forever, linkOf("leaf3", "spine2")),
	} {
		testenv.Equal(t, "the findings", placed(underLoad(t, c, Options{Duration: time.Minute})), want)
	}
}

func TestTwoHostsAreComparedWithTheirTestAsAPair(t *testing.T) {
	r := underLoad(t, flat(2).with(0.2, 0, forever, linkOf("", "")), Options{Loads: []report.Pattern{report.Bisection}})
	testenv.Equal(t, "the findings", placed(r), "slow node01 node02")
}

func TestADeclineIsMendedOnlyWhenTheFigureIsBack(t *testing.T) {
	options := Options{Loads: []report.Pattern{report.Bisection}, Duration: 20 * time.Second}
	for subject, link := range map[string]func(a, b string) bool{"node05": linkOf("", "node05"), "the rail 10.0.0.0/16": linkOf("", "")} {
		retest := options
		retest.Retested = underLoad(t, flat(8).with(0.8, 10*time.Second, forever, link), options)
		testenv.Equal(t, "still slow", changes(underLoad(t, flat(8).with(0.8, 0, forever, link), retest)), "remains slow "+subject)
		testenv.Equal(t, "repaired", changes(underLoad(t, flat(8), retest)), "mended slow "+subject)
		retest.Duration = time.Second
		retest.Retested = underLoad(t, flat(8), retest)
		testenv.Contains(t, changes(retest.Retested), "new not_tested")
		testenv.Contains(t, changes(underLoad(t, flat(8), retest)), "remains not_tested") // A retest of that retest must not pass either.
	}
}

func TestAPortThatStaysDeadDoesNotProlongTheRun(t *testing.T) {
	for _, at := range []time.Duration{1100 * time.Millisecond, 2300 * time.Millisecond, 4700 * time.Millisecond} {
		r := underLoad(t, flat(4).with(0, at, forever, linkOf("node04", "")).with(0, at, forever, linkOf("", "node04")),
			Options{Duration: 6 * time.Second})
		testenv.Equal(t, "the findings", named(r), "unreachable node04")
		testenv.Equal(t, fmt.Sprint("it is over soon, after ", r.Seconds), r.Seconds < 20, true)
	}
}

func TestTheEndOfARunIsNoFaultOfThePairsThatItCutsShort(t *testing.T) {
	ctx, stop := context.WithCancelCause(t.Context())
	defer stop(nil)
	m := &madeUp{hosts: 6, measure: func(_, _ int, _ Test, f *Figures) error {
		stop(errors.New("the deadline has come"))
		*f = Figures{Error: context.Cause(ctx).Error()}
		return nil
	}}
	r, err := m.run(ctx, Options{})
	testenv.Must(t, err)
	testenv.Equal(t, "the verdict", r.Verdict, finding.Incomplete)
}

func TestABoundUnderLoadIsTheRailsIfMostPortsMissIt(t *testing.T) {
	options := Options{Loads: []report.Pattern{report.Bisection}, Bounds: report.Bounds{MinShare: 0.9}}
	testenv.Equal(t, "oversubscribed", placed(underLoad(t, leafSpine(4, 2, 4), options)), "slow")
	testenv.Equal(t, "one port", placed(underLoad(t, flat(8).with(0.85, 0, forever, linkOf("node04", "")), options)), "slow node04")
}

func TestAnOutageHasItsPlaceAndItsTime(t *testing.T) {
	const from, until = 20 * time.Second, 22 * time.Second
	for want, c := range map[string]*clos{
		"intermittent node03":                      flat(8).with(0, from, until, linkOf("", "node03")),
		"intermittent node02; intermittent node04": flat(8).with(0, from, until, linkOf("node02", "")).with(0, from, until, linkOf("node04", "")),
		"intermittent node01 node02":               flat(2).with(0, from, until, linkOf("node01", "")),
		"unreachable node05":                       flat(8).with(0, from, forever, linkOf("node05", "")),
		"intermittent":                             flat(8).with(0, from, until, linkOf("", "")),
		"intermittent leaf2":                       leafSpine(4, 2, 3).with(0, from, until, linkOf("", "leaf2")),
		"intermittent spine2":                      leafSpine(6, 4, 4).with(0, from, until, linkOf("", "spine2")),
		"unreachable leaf3>spine1 spine1>leaf3": leafSpine(6, 4, 4).with(0, from, forever, linkOf("leaf3", "spine1")).
			with(0, from, forever, linkOf("spine1", "leaf3")),
	} {
		r := underLoad(t, c, Options{Duration: time.Minute})
		testenv.Equal(t, "the findings", placed(r), want)
		for _, f := range r.Findings {
			testenv.Equal(t, "the time of "+f.Text, f.Time.Sub(c.loadsBegan).Round(time.Second), from)
		}
	}
	brief := flat(8).with(0, from, from+time.Second, linkOf("node03", ""))
	testenv.Equal(t, "a short silence", named(underLoad(t, brief, Options{Duration: time.Minute})), "")
}

func TestTheOthersGoOnIfAHostDies(t *testing.T) {
	c := flat(6).with(0, 40*time.Second, 43*time.Second, linkOf("node03", ""))
	c.isDead = func(host int, at time.Duration) bool { return host == 1 && at > 10*time.Second }
	r := underLoad(t, c, Options{Duration: time.Minute, Loads: []report.Pattern{report.AllToAll}})
	testenv.Equal(t, "the findings", named(r), "intermittent node03; not_tested node02")
	testenv.Equal(t, "the loads went on", r.Loads[0].Seconds > 50, true)
}

func TestALongBurnInHasASmallReport(t *testing.T) {
	c := flat(3)
	c.capacity = func(from, _ hop, at time.Duration) float64 {
		if from == (hop{-1, 1}) && at%time.Minute > 57*time.Second {
			return 0
		}
		return 1
	}
	r := underLoad(t, c, Options{Duration: 3 * time.Hour})
	testenv.Equal(t, "the findings", named(r), "intermittent node02")
	testenv.Contains(t, r.Findings[0].Text, "and 175 more times")
	var text bytes.Buffer
	testenv.Must(t, r.WriteJSON(&text))
	if text.Len() > 32<<10 || math.Abs(r.Seconds-3*3600) > 100 || slices.ContainsFunc(r.History, func(h report.History) bool {
		return len(h.Points) < mostPoints/2 || len(h.Points) > mostPoints
	}) {
		t.Errorf("the report of %v s has %d bytes", r.Seconds, text.Len())
	}
}

func TestWhatTheCountersSayAboutPFCAndECN(t *testing.T) {
	const priority0, priority3 = "pauses_priority0", "pauses_priority3"
	for i, c := range []struct {
		counters host.Congestion
		phrases  []string
	}{
		{host.Congestion{host.CNPs: 900, host.ECNMarks: 900, priority3: 5, host.SequenceErrors: 0}, nil},
		{host.Congestion{host.CNPs: 0, host.ECNMarks: 0, priority3: 0, host.SequenceErrors: 0}, nil},
		{host.Congestion{host.CNPs: 0, host.ECNMarks: 0, priority3: 900}, []string{"ECN is off, or"}},
		{host.Congestion{host.CNPs: 0, host.ECNMarks: 900}, []string{"The NICs have ECN off"}},
		{host.Congestion{host.CNPs: 900, priority3: 0, host.SequenceErrors: 900}, []string{"and no pause. PFC is off"}},
		{host.Congestion{priority0: 50, priority3: 0, host.SequenceErrors: 900}, []string{"priority 0. PFC is on for another class"}},
	} {
		cluster := flat(4)
		cluster.counters = c.counters
		r := underLoad(t, cluster, Options{Loads: []report.Pattern{report.Incast}})
		testenv.Equal(t, fmt.Sprint("the findings of case ", i), len(r.Findings), len(c.phrases))
		for j, f := range r.Findings {
			testenv.Equal(t, "the severity", f.Severity, finding.Warning)
			testenv.Contains(t, f.Text, c.phrases[j])
		}
	}
}

func TestUplinksThatAreAllSlowerThanTheHostsAreNoFault(t *testing.T) {
	c := leafSpine(4, 2, 3)
	for leaf := range c.leaves {
		c.spoiled = append(c.spoiled, spoil{from: hop{0, leaf}, to: hop{1, 0}, cause: finding.Slow}, spoil{from: hop{0, leaf}, to: hop{1, 1}, cause: finding.Slow})
	}
	for _, isQuick := range []bool{false, true} {
		r := c.mustRun(t, Options{IsQuick: isQuick})
		testenv.Equal(t, "the findings", fmt.Sprint(r.Verdict, " ", named(r)), "warned congestion")
	}
}

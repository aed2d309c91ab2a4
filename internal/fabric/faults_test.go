package fabric

import (
	"context"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/testenv"
)

func drawFaults(t *rapid.T, hosts, rails int, isQuick bool) (faults []fault) {
	all := make([]int, hosts)
	for host := range all {
		all[host] = host
	}
	// Most must be sound, or there is no telling who is at fault.
	free := rapid.Permutation(all).Draw(t, "order")[:(hosts-1)/2]
	for range rapid.IntRange(0, 3).Draw(t, "faults") {
		scopes := []scope{inPort, inHost, inAgent, inGroup, inLink}
		causes := []finding.Cause{finding.Blocked, finding.MTUBlackHole, finding.OneWay, finding.Corruption, finding.Slow, finding.Loss}
		if isQuick { // It may never try a given link, and sends too few packets for a small loss.
			scopes, causes = scopes[:4], causes[:5]
		}
		if len(free) < 2 {
			scopes = scopes[:3]
		}
		f, size := fault{scope: rapid.SampledFrom(scopes).Draw(t, "scope"), rail: rapid.IntRange(0, rails-1).Draw(t, "rail")}, 1
		switch f.scope {
		case inAgent:
			causes = []finding.Cause{finding.Unreachable}
		case inLink: // One pair alone gets too few packets for a small loss.
			size, causes = 2, causes[:5]
		case inGroup: // one that only loses packets is found host by host
			size, causes = rapid.IntRange(2, len(free)).Draw(t, "size"), causes[:5]
		case inPort, inHost, inRail:
		}
		if len(free) >= size {
			f.cause, f.hosts, free = rapid.SampledFrom(causes).Draw(t, "cause"), slices.Sorted(slices.Values(free[:size])), free[size:]
			faults = append(faults, f)
		}
	}
	return faults
}

func TestUpToThreeFaultsAreNamedExactly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &madeUp{hosts: rapid.IntRange(3, 40).Draw(t, "hosts"), rails: rapid.IntRange(1, 2).Draw(t, "rails"),
			crowded: rapid.Uint32Range(0, 1).Draw(t, "crowded")}
		isQuick := rapid.Bool().Draw(t, "quick")
		m.faults = drawFaults(t, m.hosts, m.rails, isQuick)
		var want report.Report
		for _, f := range m.faults {
			one := finding.Finding{Cause: f.cause}
			for _, host := range f.hosts {
				one.Hosts = append(one.Hosts, hostName(host))
			}
			want.Findings = append(want.Findings, one)
		}
		r, err := m.run(t.Context(), Options{IsQuick: isQuick})
		if err != nil {
			t.Fatal(err)
		}
		if named(r) != named(&want) || (r.Verdict == finding.Passed) != (m.faults == nil) {
			t.Fatalf("%v gives %s: %s", m.faults, r.Verdict, named(r))
		}
	})
}

func TestOneBadHostCostsLittle(t *testing.T) {
	m := &madeUp{hosts: 64, faults: []fault{at(inPort, finding.Blocked, 17)}}
	r := m.mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "blocked node18")
	testenv.Equal(t, "directions", len(r.Pairs), 64*63)
	testenv.Equal(t, "directions that passed", countOf(r, report.Passed), 63*62)
	testenv.Equal(t, "directions that failed", countOf(r, report.Failed), 2*(triesApart+2))
	testenv.Equal(t, "examinations", m.examined, 1)
	testenv.Equal(t, "cure", r.Findings[0].Cure.String(), "true  # on node18")
}

func TestAllPortsOfAHostAreOneFinding(t *testing.T) {
	r := (&madeUp{hosts: 4, rails: 3, faults: []fault{at(inHost, finding.Slow, 1)}}).mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "slow node02")
	testenv.Equal(t, "endpoints", strings.Join(r.Findings[0].Endpoints, " "), "node02/eth0 node02/eth1 node02/eth2")
}

func TestCasesAtTheEdge(t *testing.T) {
	for want, m := range map[string]*madeUp{
		"blocked node01,node02":               {hosts: 2, faults: []fault{at(inPort, finding.Blocked, 1)}},
		"loss node01,node02":                  {hosts: 2, faults: []fault{at(inPort, finding.Loss, 1)}},
		"unreachable node02":                  {hosts: 2, faults: []fault{at(inAgent, finding.Unreachable, 1)}},
		"blocked node05,node06,node07,node08": {hosts: 8, faults: []fault{at(inGroup, finding.Blocked, 4, 5, 6, 7)}},
		"loss node03; mtu_black_hole node03": {hosts: 8,
			faults: []fault{at(inPort, finding.Loss, 2), at(inPort, finding.MTUBlackHole, 2)}},
		"slow node01; slow node04": {hosts: 4,
			faults: []fault{at(inPort, finding.Slow, 0), at(inPort, finding.Slow, 3)}},
		"blocked node01,node02,node03; slow node02": {hosts: 8,
			faults: []fault{at(inGroup, finding.Blocked, 0, 1, 2), at(inPort, finding.Slow, 1)}},
		"one_way node01": {hosts: 16, faults: []fault{
			at(inLink, finding.OneWay, 0, 3), at(inLink, finding.OneWay, 0, 7), at(inLink, finding.OneWay, 0, 12)}},
		"blocked node01; blocked node02; blocked node03": {hosts: 5, faults: []fault{
			at(inPort, finding.Blocked, 0), at(inPort, finding.Blocked, 1), at(inPort, finding.Blocked, 2)}},
	} {
		testenv.Equal(t, "findings", named(m.mustRun(t, Options{})), want)
	}
}

// Most pairs are then slow, so a pair that is chosen for its few suspicions may itself be slow.
func TestEachOfManySlowHostsIsNamed(t *testing.T) {
	const hosts = 8
	for slow := range uint(1 << hosts) {
		if count := bits.OnesCount(slow); count < hosts/2 || count > hosts-3 {
			continue
		}
		var want []string
		for host := range hosts {
			if slow>>host&1 == 1 {
				want = append(want, "slow "+hostName(host))
			}
		}
		m := &madeUp{hosts: hosts, measure: func(from, to int, _ Test, f *Figures) error {
			if (slow>>from|slow>>to)&1 == 1 {
				f.Gbps /= 5
			}
			return nil
		}}
		testenv.Equal(t, "findings", named(m.mustRun(t, Options{})), strings.Join(want, "; "))
	}
}

func TestWhenNothingWorksThereIsOneFinding(t *testing.T) {
	m := &madeUp{hosts: 200, measure: func(_, _ int, _ Test, f *Figures) error {
		*f = Figures{Error: "no answer"}
		return nil
	}}
	r := m.mustRun(t, Options{})
	testenv.Equal(t, "findings", len(r.Findings), 1)
	testenv.Equal(t, "hosts", len(r.Findings[0].Hosts), 0)
	testenv.Contains(t, r.Headline(), "in no one host")
	if m.measured > 20*m.hosts {
		t.Errorf("it took %d tests", m.measured)
	}
}

func TestOneFailureThatDoesNotRecurOnlyWarnsUnlessDataChanged(t *testing.T) {
	for isCorrupt, want := range map[bool]string{false: "warned intermittent", true: "failed corruption"} {
		var calls atomic.Int32
		r := (&madeUp{hosts: 8, measure: func(from, to int, _ Test, f *Figures) error {
			if from == 0 && to == 2 && calls.Add(1) == 1 {
				*f = Figures{Error: "once", IsCorrupt: isCorrupt}
			}
			return nil
		}}).mustRun(t, Options{})
		testenv.Equal(t, "findings", fmt.Sprint(r.Verdict, " ", named(r)), want)
	}
}

func TestAStallDuringTheRetestBlamesNoLink(t *testing.T) {
	for passesAfter, want := range map[int32]string{2: "intermittent", 3: "intermittent", 100: "unexplained node01,node03"} {
		var calls atomic.Int32
		r := (&madeUp{hosts: 8, measure: func(from, to int, _ Test, f *Figures) error {
			if from == 0 && to == 2 && calls.Add(1) <= passesAfter {
				*f = Figures{Error: "no answer"}
			}
			return nil
		}}).mustRun(t, Options{})
		testenv.Equal(t, "findings", named(r), want)
		testenv.Equal(t, "verdict", r.Verdict, finding.Failed)
	}
}

func TestOutagesThatHaveEndedAreErrors(t *testing.T) {
	during := func(f fault) fault {
		f.spells = []time.Duration{time.Second, 4 * time.Second}
		return f
	}
	for want, faults := range map[string][]fault{
		"intermittent node03":                      {during(at(inPort, finding.Blocked, 2))},
		"intermittent node03; intermittent node07": {during(at(inPort, finding.Blocked, 2)), during(at(inPort, finding.Blocked, 6))},
		"intermittent":                             {during(at(inRail, finding.Blocked))},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := (&madeUp{hosts: 16, faults: faults, takesTime: true}).mustRun(t, Options{})
			testenv.Equal(t, "findings", named(r), want)
			testenv.Equal(t, "verdict", r.Verdict, finding.Failed)
			testenv.Equal(t, "directions that passed", countOf(r, report.Passed), 16*15)
		})
	}
}

func TestAnAgentThatDiesInTheRunPutsNobodyAtFault(t *testing.T) {
	var calls atomic.Int32
	r := (&madeUp{hosts: 16, measure: func(from, to int, _ Test, f *Figures) error {
		switch isDead := calls.Add(1) > 100; {
		case isDead && from == 5:
			return &rpc.LostError{Server: hostName(5), Reason: "gone"}
		case isDead && to == 5:
			*f = Figures{Error: "no answer"}
		}
		return nil
	}}).mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "not_tested node06")
	testenv.Equal(t, "verdict", r.Verdict, finding.Incomplete)
}

func TestAFabricThatIsSlowOnlyUnderLoadWarns(t *testing.T) {
	m := &madeUp{hosts: 64, crowded: 30}
	r := m.mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "congestion")
	testenv.Equal(t, "verdict", r.Verdict, finding.Warned)
	if retests := m.measured - 64*63; retests > 4*maxCleared || countOf(r, report.Unconfirmed) == 0 {
		t.Errorf("%d retests left %d directions unconfirmed", retests, countOf(r, report.Unconfirmed))
	}
}

func TestABoundThatIsMissedUnderLoadFailsAndHidesNoWorseLink(t *testing.T) {
	r := (&madeUp{hosts: 16, crowded: 30, measure: func(from, to int, _ Test, f *Figures) error {
		if from == 3 && to == 9 {
			f.LatencyUS, f.Gbps = 500, 390
		} else if from == 9 && to == 3 {
			f.Gbps = 390
		}
		return nil
	}}).mustRun(t, Options{Bounds: report.Bounds{MinGbps: 350, MaxLatencyUS: 5}})
	testenv.Equal(t, "findings", named(r), "slow; slow node04,node10")
}

func TestMachinesThatGrowBusyBlameNobody(t *testing.T) {
	r := (&madeUp{hosts: 8, crowded: 10, measure: func(_, _ int, test Test, f *Figures) error {
		if test.IsThorough {
			f.Gbps /= 3
		}
		return nil
	}}).mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "")
}

func TestBounds(t *testing.T) {
	for bounds, want := range map[report.Bounds]string{
		{MinGbps: 350, MaxLatencyUS: 5}: "",
		{MinGbps: 400}:                  "the bound is 400 Gb/s",
		{MaxLatencyUS: 2}:               "the bound is 2 us",
	} {
		r := (&madeUp{hosts: 3}).mustRun(t, Options{Bounds: bounds})
		if want == "" {
			testenv.Equal(t, "findings", named(r), "")
			continue
		}
		testenv.Equal(t, "findings", named(r), "slow node01,node02,node03")
		testenv.Contains(t, r.Findings[0].Text, want)
	}
}

func TestWhatHasGotWorseSinceTheBaseline(t *testing.T) {
	earlier := (&madeUp{hosts: 12, rails: 2}).mustRun(t, Options{IsQuick: true})
	testenv.Equal(t, "findings", named((&madeUp{hosts: 13, rails: 2}).mustRun(t, Options{Baseline: earlier})), "")

	m := &madeUp{hosts: 12, rails: 2, measure: func(from, to int, _ Test, f *Figures) error {
		if from == 4 || to == 4 {
			f.Gbps *= 0.84
		}
		return nil
	}}
	testenv.Equal(t, "findings with no baseline", named(m.mustRun(t, Options{})), "")
	r := m.mustRun(t, Options{Baseline: earlier})
	testenv.Equal(t, "findings", named(r), "slow node05")
	testenv.Contains(t, r.Findings[0].Text, "the baseline has 3")

	r = (&madeUp{hosts: 2, rails: 2, describe: func(_ int, a *Arrival) { a.Ports[1].MTU = 1500 }}).mustRun(t, Options{Baseline: earlier})
	testenv.Equal(t, "findings", named(r), "differs node01,node02")
	r = (&madeUp{hosts: 2, describe: func(_ int, a *Arrival) { a.Ports[0].Interface = "ib0" }}).mustRun(t, Options{Baseline: earlier})
	testenv.Equal(t, "findings", named(r), "no_address node01,node02; not_tested node01,node02")
	r = (&madeUp{hosts: 2}).mustRun(t, Options{Baseline: earlier, Networks: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16")}})
	testenv.Equal(t, "findings in one rail of two", named(r), "")
}

func TestAStoppedRunIsIncomplete(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	m := &madeUp{hosts: 300, measure: func(int, int, Test, *Figures) error {
		stop()
		return ctx.Err()
	}}
	r, err := m.run(ctx, Options{})
	testenv.Must(t, err)
	testenv.Equal(t, "verdict", r.Verdict, finding.Incomplete)
	testenv.Contains(t, r.Headline(), "0 of 300 hosts passed")
	if m.measured > m.hosts {
		t.Errorf("%d tests were begun", m.measured)
	}
}

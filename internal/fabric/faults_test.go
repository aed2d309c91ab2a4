package fabric

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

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
		if isQuick { // which may never try a given link
			scopes = scopes[:4]
		}
		if len(free) < 2 {
			scopes = scopes[:3]
		}
		f, size := fault{scope: rapid.SampledFrom(scopes).Draw(t, "scope"), rail: rapid.IntRange(0, rails-1).Draw(t, "rail")}, 1
		switch f.scope {
		case inAgent:
			causes = []finding.Cause{finding.Unreachable}
		case inLink:
			size = 2
		case inGroup: // one that only loses packets is found host by host
			size, causes = rapid.IntRange(2, len(free)).Draw(t, "size"), causes[:5]
		case inPort, inHost:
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
		m := &madeUp{hosts: rapid.IntRange(3, 40).Draw(t, "hosts"), rails: rapid.IntRange(1, 2).Draw(t, "rails"), crowded: rapid.Uint32Range(0, 2).Draw(t, "crowded")}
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
	m := &madeUp{hosts: 64, faults: []fault{{inPort, finding.Blocked, []int{17}, 0}}}
	r := m.mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "blocked node18")
	testenv.Equal(t, "directions", len(r.Pairs), 64*63)
	testenv.Equal(t, "directions that passed", countOf(r, report.Passed), 63*62)
	testenv.Equal(t, "directions that failed", countOf(r, report.Failed), 3*2+1)
	testenv.Equal(t, "examinations", m.examined, 1)
	testenv.Equal(t, "cure", r.Findings[0].Cure.String(), "true  # on node18")
}

func TestAllPortsOfAHostAreOneFinding(t *testing.T) {
	r := (&madeUp{hosts: 4, rails: 3, faults: []fault{{inHost, finding.Slow, []int{1}, 0}}}).mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "slow node02")
	testenv.Equal(t, "endpoints", strings.Join(r.Findings[0].Endpoints, " "), "node02/eth0 node02/eth1 node02/eth2")
}

func TestCasesAtTheEdge(t *testing.T) {
	for want, m := range map[string]*madeUp{
		"blocked node01,node02":               {hosts: 2, faults: []fault{{inPort, finding.Blocked, []int{1}, 0}}},
		"loss node01,node02":                  {hosts: 2, faults: []fault{{inPort, finding.Loss, []int{1}, 0}}},
		"unreachable node02":                  {hosts: 2, faults: []fault{{inAgent, finding.Unreachable, []int{1}, 0}}},
		"blocked node05,node06,node07,node08": {hosts: 8, faults: []fault{{inGroup, finding.Blocked, []int{4, 5, 6, 7}, 0}}},
		"loss node03; mtu_black_hole node03": {hosts: 8,
			faults: []fault{{inPort, finding.Loss, []int{2}, 0}, {inPort, finding.MTUBlackHole, []int{2}, 0}}},
		"slow node01; slow node04": {hosts: 4,
			faults: []fault{{inPort, finding.Slow, []int{0}, 0}, {inPort, finding.Slow, []int{3}, 0}}},
		"blocked node01,node02,node03; slow node02": {hosts: 8,
			faults: []fault{{inGroup, finding.Blocked, []int{0, 1, 2}, 0}, {inPort, finding.Slow, []int{1}, 0}}},
		"one_way node01": {hosts: 16, faults: []fault{
			{inLink, finding.OneWay, []int{0, 3}, 0}, {inLink, finding.OneWay, []int{0, 7}, 0}, {inLink, finding.OneWay, []int{0, 12}, 0}}},
		"blocked node01; blocked node02; blocked node03": {hosts: 5, faults: []fault{
			{inPort, finding.Blocked, []int{0}, 0}, {inPort, finding.Blocked, []int{1}, 0}, {inPort, finding.Blocked, []int{2}, 0}}},
	} {
		testenv.Equal(t, "findings", named(m.mustRun(t, Options{})), want)
	}
}

func TestWhenNothingWorksThereIsOneFinding(t *testing.T) {
	m := &madeUp{hosts: 200, measure: func(_, _ int, _ Test, f *Figures) error {
		*f = Figures{Error: "no answer"}
		return nil
	}}
	r := m.mustRun(t, Options{})
	testenv.Equal(t, "findings", len(r.Findings), 1)
	testenv.Equal(t, "hosts", len(r.Findings[0].Hosts), 200)
	if m.measured > 20*m.hosts {
		t.Errorf("it took %d tests", m.measured)
	}
}

func TestAFailureThatDoesNotRecurIsOnlyNotedUnlessDataChanged(t *testing.T) {
	for isCorrupt, want := range map[bool]string{false: "", true: "corruption node01,node03"} {
		r := (&madeUp{hosts: 8, measure: func(from, to int, test Test, f *Figures) error {
			if from == 0 && to == 2 && !test.IsThorough {
				*f = Figures{Error: "once", IsCorrupt: isCorrupt}
			}
			return nil
		}}).mustRun(t, Options{})
		testenv.Equal(t, "findings", named(r), want)
		testenv.Equal(t, "noted", strings.Contains(strings.Join(r.Checks, ""), "1 pairs failed once"), !isCorrupt)
	}
}

func TestAStallDuringTheRetestBlamesNoLink(t *testing.T) {
	for passesAfter, want := range map[int32]string{2: "intermittent node01,node03", 3: "unexplained node01,node03"} {
		var calls atomic.Int32
		r := (&madeUp{hosts: 8, measure: func(from, to int, _ Test, f *Figures) error {
			if from == 0 && to == 2 && calls.Add(1) <= passesAfter {
				*f = Figures{Error: "no answer"}
			}
			return nil
		}}).mustRun(t, Options{})
		testenv.Equal(t, "findings", named(r), want)
	}
}

func TestAnEndpointThatFailsOnlyAtFirstWarns(t *testing.T) {
	r := (&madeUp{hosts: 8, measure: func(from, _ int, test Test, f *Figures) error {
		if from == 2 && !test.IsThorough {
			*f = Figures{Error: "once"}
		}
		return nil
	}}).mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "intermittent node03")
}

func TestAHostThatDiesInTheRunIsNamedAndItsPartnersAreNot(t *testing.T) {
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
	testenv.Equal(t, "findings", named(r), "unreachable node06")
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
	testenv.Equal(t, "findings", named(r), "no_address node01,node02; unexplained")
	r = (&madeUp{hosts: 2}).mustRun(t, Options{Baseline: earlier, Networks: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16")}})
	testenv.Equal(t, "findings in one rail of two", named(r), "")
}

func TestAStopEndsTheRunWithNoReport(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	m := &madeUp{hosts: 300, measure: func(int, int, Test, *Figures) error {
		stop()
		return ctx.Err()
	}}
	_, err := m.run(ctx, Options{})
	testenv.Fails(t, err, context.Canceled)
	if m.measured > m.hosts {
		t.Errorf("%d tests were begun", m.measured)
	}
}

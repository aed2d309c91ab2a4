package fabric

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func railsOf(r *report.Report) string {
	sizes := make(map[string]int)
	for _, e := range r.Endpoints {
		sizes[e.Rail]++
	}
	return strings.TrimPrefix(fmt.Sprint(sizes), "map")
}

func TestRailsAndWhatDiffersInThem(t *testing.T) {
	const both = "[10.0.0.0/16:6 10.1.0.0/16:6]"
	software := func(name, addr string) Candidate {
		return Candidate{Endpoint: host.Endpoint{
			Addrs: []netip.Prefix{netip.MustParsePrefix(addr)}, Interface: name, MTU: 1500, Kind: host.Software, Transport: verbs.RoCE,
		}}
	}
	on := func(odd int, change func(*Arrival)) func(int, *Arrival) {
		return func(host int, a *Arrival) {
			if host == odd {
				change(a)
			}
		}
	}
	for name, c := range map[string]struct {
		describe        func(int, *Arrival)
		rails, findings string
	}{
		"plain":    {nil, both, ""},
		"mtu":      {on(2, func(a *Arrival) { a.Ports[0].MTU = 1500 }), both, "mtu_mismatch node03"},
		"rate":     {on(2, func(a *Arrival) { a.Ports[1].Gbps = 100 }), both, "differs node03"},
		"firmware": {on(0, func(a *Arrival) { a.Ports[0].Firmware, a.Ports[1].Firmware = "27", "27" }), both, "differs node01"},
		"renamed":  {on(2, func(a *Arrival) { a.Ports[0].Device, a.Ports[1].Device = "nic1", "nic0" }), both, ""},
		"lost NIC": {on(2, func(a *Arrival) { a.Ports = a.Ports[:1] }), "[10.0.0.0/16:6 10.1.0.0/16:5]", "no_address node03"},
		"no port":  {on(2, func(a *Arrival) { a.Ports = nil }), "[10.0.0.0/16:5 10.1.0.0/16:5]", "no_address node03"},
		"twice": {on(2, func(a *Arrival) { a.Ports[0].Addrs[0] = netip.PrefixFrom(addrOf(4, 0), 16) }), both,
			"duplicate_address node03,node05"},
		"port down": {on(2, func(a *Arrival) {
			a.Ports[0].IsUnusable, a.Findings = true, []finding.Finding{{Cause: finding.PortDown}}
		}), both, "port_down node03"},
		"alike": {func(_ int, a *Arrival) { a.Findings = []finding.Finding{{Cause: finding.Memlock}} }, both,
			"memlock node01,node02,node03,node04,node05,node06"},
		"routed": {func(_ int, a *Arrival) {
			for i := range a.Ports {
				a.Ports[i].Addrs[0] = netip.PrefixFrom(a.Ports[i].Addr(), 32)
			}
		}, "[nic0 port 1:6 nic1 port 1:6]", ""},
		"two leaves": {func(_ int, a *Arrival) {
			a.Ports = []Candidate{a.Ports[0]}
			a.Ports[0].Addrs[0] = netip.PrefixFrom(a.Ports[0].Addr(), 30)
		}, "[10.0.0.0/30:6]", ""},
		"docker": {func(host int, a *Arrival) {
			a.Ports = []Candidate{software("eth0", addrOf(host, 0).String()+"/16"), software("docker0", "172.17.0.1/16")}
		}, "[10.0.0.0/16:6]", ""},
		"alias":           {func(host int, a *Arrival) { a.Kernel, a.Stack = "one", fmt.Sprint(min(host, 4)) }, "[10.0.0.0/16:5 10.1.0.0/16:5]", "differs node06"},
		"half lack a NIC": {func(host int, a *Arrival) { a.Ports = a.Ports[:1+host%2] }, "[10.0.0.0/16:6 nic1 port 1:3]", "no_address node01; no_address node03; no_address node05"},
	} {
		r := (&madeUp{hosts: 6, rails: 2, describe: c.describe}).mustRun(t, Options{})
		testenv.Equal(t, name+": rails", railsOf(r), c.rails)
		testenv.Equal(t, name+": findings", named(r), c.findings)
	}
}

func TestOneNetworkTestsAcrossRailsAndNoHostWithItself(t *testing.T) {
	r := (&madeUp{hosts: 3, rails: 2}).mustRun(t, Options{Networks: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}})
	testenv.Equal(t, "directions that passed", countOf(r, report.Passed), 6*4)
	testenv.Equal(t, "directions", len(r.Pairs), 6*4)
}

func TestEachOfTheUsersNetworksMustBeThere(t *testing.T) {
	networks := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16"), netip.MustParsePrefix("10.1.0.0/16")}
	for having, want := range []string{
		"no_address", "no_address node02,node03,node04,node05",
		"no_address node03; no_address node04; no_address node05", "no_address node04; no_address node05",
	} {
		m := &madeUp{hosts: 5, rails: 2, describe: func(host int, a *Arrival) {
			if host >= having {
				a.Ports = a.Ports[:1]
			}
		}}
		testenv.Equal(t, "findings", named(m.mustRun(t, Options{Networks: networks})), want)
	}
}

func TestNothingTestedIsNoPass(t *testing.T) {
	r := (&madeUp{hosts: 3, describe: func(host int, a *Arrival) {
		a.Ports[0].Addrs[0], a.Ports[0].Device = netip.PrefixFrom(addrOf(host, host), 16), fmt.Sprint("nic", host)
		a.Ports[0].Transport = []verbs.Transport{verbs.RoCE, verbs.IWARP, verbs.InfiniBand}[host]
	}}).mustRun(t, Options{})
	testenv.Equal(t, "findings", named(r), "not_tested node01,node02,node03")
}

func TestRoundsHaveEachPairOnceAndNobodyTwice(t *testing.T) {
	for n := 2; n < 40; n++ {
		seen := make(map[[2]int]bool)
		for _, round := range roundsOf(n, false) {
			isTaken := make([]bool, n)
			for a, b := range matching(n, round) {
				if isTaken[a] || isTaken[b] || a == b {
					t.Fatalf("round %d of %d has %d or %d twice", round, n, a, b)
				}
				isTaken[a], isTaken[b], seen[[2]int{min(a, b), max(a, b)}] = true, true, true
			}
		}
		testenv.Equal(t, "pairs", len(seen), n*(n-1)/2)
		quick := roundsOf(n, true)
		testenv.Equal(t, "quick rounds", len(slices.Compact(slices.Sorted(slices.Values(quick)))), min(n-1+n%2, quickRounds))
	}
}

func TestQuickCoversEveryEndpointWithAFewTests(t *testing.T) {
	for _, hosts := range []int{7, 8, 501} {
		m := &madeUp{hosts: hosts}
		r := m.mustRun(t, Options{IsQuick: true})
		testenv.Equal(t, "tests", m.measured, 2*quickRounds*(hosts/2))
		testenv.Equal(t, "untested", slices.IndexFunc(r.Endpoints, func(e report.Endpoint) bool { return e.Gbps == 0 }), -1)
	}
}

func TestTooManyPairsAreRefusedBeforeAnyTest(t *testing.T) {
	m := &madeUp{hosts: 4000}
	_, err := m.run(t.Context(), Options{})
	testenv.Contains(t, fmt.Sprint(err), "--quick")
	testenv.Equal(t, "tests", m.measured, 0)
}

// The hosts are busy at first, so the figures with which the pairs are compared rise during the run.
func TestAReportThatPassesShowsNoSlowPair(t *testing.T) {
	for seed := range uint64(1000) {
		var mu sync.Mutex
		draws, calls := rand.New(rand.NewPCG(seed, 0)), 0
		m := &madeUp{hosts: 7, measure: func(_, _ int, _ Test, f *Figures) error {
			mu.Lock()
			defer mu.Unlock()
			calls++
			if draws.IntN(100) < max(130-calls, 10) {
				f.Gbps *= 0.3 + 0.7*draws.Float64()
			}
			return nil
		}}
		if r := m.mustRun(t, Options{}); r.Verdict == finding.Passed {
			testenv.Equal(t, fmt.Sprint("the directions that passed with the seed ", seed), countOf(r, report.Passed), 7*6)
		}
	}
}

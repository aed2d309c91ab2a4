package fabric

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/testenv"
)

// These tests are of a --device or a --network that does not fit the cluster.

func TestAMistypedDeviceOrNetworkIsNoFaultOfAHost(t *testing.T) {
	options := Options{Networks: []netip.Prefix{netip.MustParsePrefix("10.9.0.0/16")}}
	r := (&madeUp{hosts: 3, describe: func(_ int, a *Arrival) { a.Ports = nil }}).mustRun(t, options)
	testenv.Equal(t, "the findings for a network", named(r), "no_address")
	testenv.Equal(t, "the verdict for a network", r.Verdict, finding.Failed)

	for want, driverless := range map[string][]devices.NIC{"no_driver": nil, "no_driver node01,node02,node03": {{Name: "eth0"}}} {
		m := &madeUp{hosts: 3, snapshot: func(n int) host.Snapshot {
			return host.Snapshot{Name: hostName(n), Named: "mlx5_9", Driverless: driverless}
		}}
		r = m.mustRun(t, Options{Device: "mlx5_9"})
		testenv.Equal(t, "the findings for a device", named(r), want)
		testenv.Equal(t, "the verdict for a device", r.Verdict, finding.Failed)
	}
}

func TestAFlagThatFewHostsMatchMakesNoHostBad(t *testing.T) {
	first := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16")}
	for having, wantShared := range map[int]bool{1: true, 2: true, 3: false} {
		for flag, options := range map[string]Options{"--network": {Networks: first}, "--device": {Device: "nic0"}} {
			m := &madeUp{hosts: 6, describe: func(n int, a *Arrival) {
				if n >= having {
					a.Description = describe(host.Snapshot{Name: a.Host, Named: options.Device}, nil)
					a.Findings = slices.DeleteFunc(a.Findings, func(f finding.Finding) bool { return f.Cause == finding.SoftwareOnly })
				}
			}}
			r := m.mustRun(t, options)
			testenv.Equal(t, "the verdict", r.Verdict, finding.Failed)
			for _, f := range r.Findings {
				testenv.Equal(t, fmt.Sprint("with ", flag, " on ", having, " hosts, the doubt of: ", f.Text), f.IsShared, wantShared && f.IsError())
			}
		}
	}
}

func TestTwoPairsThatShareNoNetworkAreNoPass(t *testing.T) {
	both := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16"), netip.MustParsePrefix("10.1.0.0/16")}
	for _, c := range []struct {
		networks []netip.Prefix
		isRouted bool
		want     finding.Verdict
	}{{nil, false, finding.Incomplete}, {both, false, finding.Incomplete}, {both, true, finding.Failed}} {
		m := &madeUp{hosts: 4, rails: 2, describe: func(n int, a *Arrival) {
			a.Ports = a.Ports[n/2:][:1]
			if c.isRouted {
				a.Ports[0].Gateways = []netip.Addr{addrOf(200, n/2)}
			}
		}}
		testenv.Equal(t, fmt.Sprint("the verdict of ", c), m.mustRun(t, Options{Networks: c.networks}).Verdict, c.want)
	}
}

func TestANetworkThatNoHostHadIsMendedOnlyIfItIsTested(t *testing.T) {
	first, second := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16")}, []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")}
	withRails := func(from, to int) *madeUp {
		return &madeUp{hosts: 3, rails: 2, describe: func(_ int, a *Arrival) { a.Ports = a.Ports[from:to] }}
	}
	earlier := withRails(0, 0).mustRun(t, Options{Networks: second})
	r := withRails(1, 2).mustRun(t, Options{Networks: second, Retested: earlier})
	testenv.Equal(t, "the verdict after the repair", r.Verdict, finding.Passed)
	testenv.Equal(t, "the mended findings", len(r.Mended), 1)
	r = withRails(0, 1).mustRun(t, Options{Networks: first, Retested: earlier})
	testenv.Equal(t, "the verdict for another network", r.Verdict, finding.Incomplete)
	testenv.Contains(t, r.Findings[0].Text, "mistyped")
	r = withRails(0, 1).mustRun(t, Options{Networks: first, Device: "nic0", Baseline: earlier})
	testenv.Contains(t, strings.Join(r.Checks, "\n"), "only the device nic0 was in scope", "is not known to be mended")
}

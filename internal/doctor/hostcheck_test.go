package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

// levelsOf lists the findings as "SEVERITY CAUSE".
func levelsOf(r *Report) string {
	var all []string
	for _, f := range r.Findings {
		all = append(all, fmt.Sprint(f.Severity, " ", f.Cause))
	}
	return strings.Join(all, "; ")
}

// addNIC adds a 400 Gb/s NIC in a healthy Gen5 slot. If addr is not empty, the port and its interface have that address.
func addNIC(s *host.Snapshot, transport verbs.Transport, state, addr string) *host.Device {
	name := fmt.Sprint("eth", len(s.Devices))
	p := host.Port{Port: 1, State: state, Gbps: 400, MTU: 4096, Interface: name, Link: name}
	link := host.Interface{Name: name, IsUp: state == "active"}
	if transport == verbs.InfiniBand {
		p.GIDs = []host.GID{{Type: "IB", Addr: netip.MustParseAddr(fmt.Sprint("fe80::", 1+len(s.Devices)))}}
	}
	if addr != "" {
		own := netip.MustParsePrefix(addr)
		p.Addrs, link.Addrs = []netip.Addr{own.Addr()}, []netip.Prefix{own}
		p.GIDs = append(p.GIDs, host.GID{Addr: own.Addr(), Type: host.RoCEv2})
	}
	s.Interfaces = append(s.Interfaces, link)
	s.Devices = append(s.Devices, host.Device{
		Name: fmt.Sprint("nic", len(s.Devices)), Transport: transport, Ports: []host.Port{p},
		PCIe: sysfs.PCIe{Speed: 32, Width: 16, MaxSpeed: 32, MaxWidth: 16},
	})
	return &s.Devices[len(s.Devices)-1]
}

func TestAHostFailsOnlyForWhatItUses(t *testing.T) {
	nic := func(transport verbs.Transport, state, addr string) func(*host.Snapshot) {
		return func(s *host.Snapshot) { addNIC(s, transport, state, addr) }
	}
	unusable := func(obstacle ibverbs.Obstacle) func(*host.Snapshot) {
		return func(s *host.Snapshot) {
			s.Devices = append(s.Devices, host.Device{Name: "other", Error: "no", Obstacle: obstacle})
		}
	}
	driverless := func(isAlwaysRDMA bool) func(*host.Snapshot) {
		return func(s *host.Snapshot) { s.Driverless = []devices.NIC{{Name: "eth9", IsAlwaysRDMA: isAlwaysRDMA}} }
	}
	// Each case has the findings with a working NIC in the host, and then with none.
	for name, c := range map[string]struct {
		add           func(*host.Snapshot)
		beside, alone string
	}{
		"down with no address":  {nic(verbs.RoCE, "down", ""), "warning port_down", "error port_down"},
		"down with an address":  {nic(verbs.RoCE, "down", "10.1.0.1/24"), "error port_down", "error port_down"},
		"a link and no address": {nic(verbs.RoCE, "active", ""), "", "error no_address"},
		"only 169.254/16":       {nic(verbs.RoCE, "active", "169.254.1.1/16"), "", ""},
		"InfiniBand without IP": {nic(verbs.InfiniBand, "active", ""), "", ""},
		"no subnet manager":     {nic(verbs.InfiniBand, "init", ""), "error port_down", "error port_down"},
		"not given to the pod":  {unusable(ibverbs.NotGranted), "", "error no_driver"},
		"a plane's SMI device":  {unusable(ibverbs.KernelOnly), "", "error no_driver"},
		"EFA":                   {unusable(ibverbs.NoConnections), "", "error no_driver"},
		"no provider":           {unusable(ibverbs.NoProvider), "error no_driver", "error no_driver"},
		"a ConnectX, no driver": {driverless(true), "error no_driver", "error no_driver"},
		"a Broadcom, no driver": {driverless(false), "warning no_driver", "error no_driver"},
		"errors on a port with no IP": {func(s *host.Snapshot) {
			addNIC(s, verbs.InfiniBand, "active", "").Ports[0].LinkErrors = host.LinkErrors{"symbol_error": 9999}
		}, "warning link_errors", "warning link_errors"},
		"a counter at its top": {func(s *host.Snapshot) {
			addNIC(s, verbs.InfiniBand, "active", "").Ports[0].LinkErrors = host.LinkErrors{"symbol_error": 65535}
		}, "incomplete not_tested; warning link_errors", "incomplete not_tested; warning link_errors"},
	} {
		var beside, alone host.Snapshot
		addNIC(&beside, verbs.RoCE, "active", "10.0.0.1/24")
		c.add(&beside)
		c.add(&alone)
		testenv.Equal(t, name+", beside a working NIC", levelsOf(Host(beside, host.Inside{})), c.beside)
		testenv.Equal(t, name+", alone", levelsOf(Host(alone, host.Inside{})), c.alone)
	}
}

// The standby of a bond over two cards has the bond's default GID, and none for its addresses.
func TestTheStandbyOfABondIsNoFault(t *testing.T) {
	for _, state := range []string{"active", "down"} {
		var s host.Snapshot
		addNIC(&s, verbs.RoCE, "active", "10.0.0.1/24").Ports[0].Interface = "bond0"
		standby := &addNIC(&s, verbs.RoCE, state, "").Ports[0]
		standby.Interface, standby.GIDs = "bond0", []host.GID{{Addr: netip.MustParseAddr("fe80::1"), Type: host.RoCEv2}}
		s.Interfaces = []host.Interface{{Name: "bond0", Bond: "bond0", Addrs: s.Interfaces[0].Addrs},
			{Name: "eth0", Bond: "bond0"}, {Name: "eth1", Bond: "bond0"}}
		r := Host(s, host.Inside{})
		testenv.Equal(t, "the findings", levelsOf(r), "")
		testenv.Contains(t, r.String(), "out of scope: nic1 port 1", string(host.Standby))
	}
}

func TestASlotIsAnErrorIfItHasTrainedDownAndCannotCarryThePort(t *testing.T) {
	for name, c := range map[string]struct {
		speed       float64
		width       int
		gbps        float64
		bridge      sysfs.PCIe
		wantFinding string
	}{
		"healthy":                     {32, 16, 400, sysfs.PCIe{}, ""},
		"a Gen4 slot for 100G":        {16, 16, 100, sysfs.PCIe{}, ""},
		"a Gen4 slot for 400G":        {16, 16, 400, sysfs.PCIe{}, "error pcie_degraded"},
		"half the lanes for 100G":     {32, 8, 100, sysfs.PCIe{}, "warning pcie_degraded"},
		"half the lanes for 400G":     {32, 8, 400, sysfs.PCIe{}, "error pcie_degraded"},
		"a card slower than its port": {32, 16, 800, sysfs.PCIe{}, ""},
		"a bridge that is narrow":     {32, 16, 400, sysfs.PCIe{Speed: 32, Width: 8, MaxSpeed: 32, MaxWidth: 8}, "warning pcie_degraded"},
		"a bridge that trained down":  {32, 16, 400, sysfs.PCIe{Speed: 32, Width: 8, MaxSpeed: 32, MaxWidth: 16}, "error pcie_degraded"},
	} {
		var s host.Snapshot
		d := addNIC(&s, verbs.RoCE, "active", "10.0.0.1/24")
		d.PCIe.Speed, d.PCIe.Width, d.Ports[0].Gbps, d.Bridges = c.speed, c.width, c.gbps, []sysfs.PCIe{c.bridge}
		testenv.Equal(t, name, levelsOf(Host(s, host.Inside{})), c.wantFinding)
	}
}

func TestNoCureTakesAnInterfaceDownOrStartsASubnetManager(t *testing.T) {
	var s host.Snapshot
	addNIC(&s, verbs.InfiniBand, "init", "")
	addNIC(&s, verbs.RoCE, "active", "10.0.0.1/24").Ports[0].GIDs[0].Type = "RoCE v1"
	r := Host(s, host.Inside{})
	testenv.Equal(t, "the findings", levelsOf(r), "error port_down; error gid_mismatch")
	for _, f := range r.Findings {
		words := strings.Fields(f.Cure.Command)
		testenv.Equal(t, f.Cure.Command+" changing something", slices.Contains(words, "down") || slices.Contains(words, "start"), false)
	}
}

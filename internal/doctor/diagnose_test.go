package doctor

import (
	"errors"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestPingsNeedConfirming(t *testing.T) {
	passed, silent := pingResult{size: pingSize, isConnected: true, pings: 2}, pingResult{size: pingSize, err: unix.ETIMEDOUT}
	for name, c := range map[string]struct {
		flows   []pingRound
		failure error
		want    string
	}{
		"a busy moment":        {flows: []pingRound{{silent, silent}, {passed, passed}}},
		"some, twice":          {flows: []pingRound{{silent, passed}, {passed, silent}}, want: "bad_path"},
		"all, twice":           {flows: []pingRound{{silent, silent}, {silent, silent}}, want: "blocked"},
		"a link that died":     {flows: []pingRound{{silent, passed}, {silent, silent}}, want: "unexplained"},
		"a listener that went": {failure: errors.New("EOF"), want: "unexplained"},
	} {
		o := healthyEnds()
		o.flows, o.failure = c.flows, c.failure
		testenv.Equal(t, name, causesOf(o.diagnose()), c.want)
	}
}

func TestSparePortsAreNoFault(t *testing.T) {
	nic := func(transport verbs.Transport, state string, addrs ...netip.Addr) deviceFacts {
		return deviceFacts{Name: state, Transport: transport, Ports: []portFacts{{Number: 1, State: state, Addrs: addrs}}}
	}
	addr := netip.MustParseAddr("192.0.2.1")
	working := nic(verbs.RoCE, "active", addr)
	for _, c := range []struct {
		devices []deviceFacts
		want    string
	}{
		{[]deviceFacts{working, nic(verbs.RoCE, "down")}, ""},
		{[]deviceFacts{working, nic(verbs.InfiniBand, "active")}, ""},
		{[]deviceFacts{working, nic(verbs.RoCE, "down", addr)}, "port_down"},
		{[]deviceFacts{working, nic(verbs.RoCE, "active")}, "no_address"},
		{[]deviceFacts{nic(verbs.RoCE, "down")}, "port_down"},
		{[]deviceFacts{nic(verbs.InfiniBand, "init")}, "port_down"},
		{[]deviceFacts{nic(verbs.InfiniBand, "active")}, "no_address"},
	} {
		r := newReport()
		(&hostFacts{Devices: c.devices}).check(r, false)
		testenv.Equal(t, r.String(), causesOf(r), c.want)
	}
}

// A listener chooses every name in its facts, and the user pastes the cures into a shell.
func TestPeersTextStaysText(t *testing.T) {
	dir := t.TempDir()
	text := "x'; >a\n>b\x1b[2J $(>c) `>d` \"; >e #%s"
	addr := netip.MustParseAddr("fe80::1").WithZone(text)
	port := portFacts{State: "active", Interface: text, Addrs: []netip.Addr{addr}, GIDs: []devices.GID{{Type: text}}, Errors: map[string]uint64{text: 9}}
	o := healthyEnds()
	o.there.Device, o.there.Transport = text, verbs.Transport(text)
	o.there.Host = hostFacts{
		Name: text, Memlock: new(uint64(1)),
		Subnets: []sharedSubnet{{Members: []subnetMember{{Interface: text, Addr: addr}}}},
		Devices: []deviceFacts{
			{Name: text, Error: text},
			{Name: text, Transport: verbs.RoCE, FarFrom: text, PCIe: sysfs.PCIe{Address: text, Speed: 8, Width: 1, MaxWidth: 8}, Ports: []portFacts{port}},
			{Name: text, Ports: []portFacts{{State: "down", Interface: text, Addrs: port.Addrs}}},
		},
	}
	o.routes[back] = routeFacts{Interface: text, Detour: text, AnswersBy: text, MTU: 1500}
	report := o.diagnose()
	(&hostFacts{Name: text, Driverless: []devices.NIC{{Name: text, Modules: []string{text}}}}).check(report, false)
	testenv.Equal(t, "findings", len(report.Findings), 10)
	testenv.Equal(t, "lines", strings.Count(report.String(), "\n"), len(report.Checks)+3*len(report.Findings)+2)
	testenv.Equal(t, "an escape", strings.Contains(report.String(), "\x1b"), false)
	for _, f := range report.Findings {
		for _, line := range []string{f.Cure, strings.Replace(f.Cure, "  # ", " ", 1)} { // as in a shell that has no comments
			shell := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "sh"), "-c", line)
			shell.Dir, shell.Env = dir, []string{"PATH=" + dir} // where no command is
			_ = shell.Run()
		}
	}
	made, _ := filepath.Glob(dir + "/*")
	testenv.Equal(t, strings.Join(made, " "), slices.Equal(made, nil), true)
}

package doctor

import (
	"encoding/json"
	"errors"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestPingsNeedConfirming(t *testing.T) {
	passed := pingResult{size: smallPing, Result: probe.Result{IsConnected: true, Iterations: 2}}
	silent := pingResult{size: smallPing, Result: probe.Result{Failure: probe.FailureOf(unix.ETIMEDOUT)}}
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

// A listener chooses every name in its facts, and the user pastes the cures into a shell.
func TestPeersTextStaysText(t *testing.T) {
	dir := t.TempDir()
	text := "x'; >a\n>b\x1b[2J $(>c) `>d` \"; >e #%s"
	addr := netip.MustParseAddr("2001:db8::1").WithZone(text)
	port := host.Port{State: "active", Interface: text, Addrs: []netip.Addr{addr}, GIDs: []host.GID{{Type: text}},
		LinkErrors: map[string]uint64{text: 9}}
	o := healthyEnds()
	o.there.Device, o.there.Transport = text, verbs.Transport(text)
	o.there.Host = host.Snapshot{
		Name: text, Memlock: new(uint64(1)),
		Subnets: []host.SharedSubnet{{Members: []host.SubnetMember{{Interface: text, Addr: addr}}}},
		Devices: []host.Device{
			{Name: text, Error: text},
			{Name: text, Transport: verbs.RoCE, FarFrom: text, PCIe: sysfs.PCIe{Address: text, Speed: 8, Width: 1, MaxWidth: 8},
				Ports: []host.Port{port}},
			{Name: text, Ports: []host.Port{{State: "down", Interface: text, Addrs: port.Addrs}}},
		},
	}
	o.routes[back] = host.Route{Interface: text, Detour: text, AnswersBy: text, MTU: 1500}
	report := o.diagnose()
	driverless := CheckHost(host.Snapshot{Name: text, Driverless: []devices.NIC{{Name: text, Modules: []string{text}}}})
	report = newReport(append(report.Findings, driverless...), report.Checks, report.Coverage)
	testenv.Equal(t, "findings", len(report.Findings), 10)
	testenv.Equal(t, "lines", strings.Count(report.String(), "\n"), len(report.Checks)+3*len(report.Findings)+3)
	testenv.Equal(t, "an escape", strings.Contains(report.String(), "\x1b"), false)
	for _, f := range report.Findings {
		for _, line := range []string{f.Cure.String(), strings.Replace(f.Cure.String(), "  # ", " ", 1)} { // as in a shell that has no comments
			shell := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "sh"), "-c", line)
			shell.Dir, shell.Env = dir, []string{"PATH=" + dir} // where no command is
			_ = shell.Run()
		}
	}
	made, _ := filepath.Glob(dir + "/*")
	testenv.Equal(t, strings.Join(made, " "), slices.Equal(made, nil), true)
}

// A NIC sends by its own interface, whatever the routes say, so only software can be on the wrong interface.
func TestADetourIsAnErrorOnlyWhereTheRoutesChoose(t *testing.T) {
	for followsRoutes, want := range map[bool]string{true: "wrong_interface", false: "same_subnet"} {
		o := healthyEnds()
		o.here.Kind, o.routes[out].Detour = map[bool]host.Kind{true: host.Software, false: host.NIC}[followsRoutes], "eth1"
		o.here.Host.Subnets = []host.SharedSubnet{{Members: []host.SubnetMember{{Interface: "eth0", RouteBy: "eth1"}}}}
		testenv.Equal(t, "the findings", causesOf(o.diagnose()), want)
	}
}

// FuzzLyingListener gives the plan and the diagnosis whatever a listener may say about itself.
func FuzzLyingListener(f *testing.F) {
	f.Add([]byte(`{"Host":{"Name":"b","Subnets":[{"Members":[{}]}],"Devices":[{"ports":[{"state":"down"}]}]}}`),
		[]byte(`{"Detour":"eth1","MTU":1}`))
	f.Fuzz(func(t *testing.T, end, route []byte) {
		o := healthyEnds()
		o.there = new(agent.End)
		_, _ = json.Unmarshal(end, o.there), json.Unmarshal(route, &o.routes[back])
		testenv.Equal(t, "the first step", o.nextStep(), readRoutes)
		report := o.diagnose()
		testenv.Equal(t, "lines", strings.Count(report.String(), "\n"), len(report.Checks)+3*len(report.Findings)+3)
		_, err := json.Marshal(report)
		testenv.Must(t, err)
	})
}

package host

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vishvananda/netlink/nl"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func unusedOf(s Snapshot) string {
	var all []string
	for _, p := range s.Scope(nil).Unused {
		all = append(all, fmt.Sprint(p.PortName(), ": ", p.Reason))
	}
	return strings.Join(all, "; ")
}

func TestTheManagementBondIsLeftOutOnlyBesideOtherRails(t *testing.T) {
	s := gpuHost()
	s.Devices, s.Interfaces = s.Devices[:1], s.Interfaces[1:2]
	s.Interfaces[0].Bond, s.Interfaces[0].HasDefaultRoute = "eth0", true
	testenv.Equal(t, "the unused ports of a host with only the bond", unusedOf(s), "")
	port := Port{Port: 1, State: "active", LID: 7, GIDs: []GID{{Type: "IB", Addr: addr("fe80::7")}}}
	s.Devices = append(s.Devices, Device{Name: "mlx5_2", Transport: verbs.InfiniBand, Ports: []Port{port}})
	testenv.Equal(t, "the unused ports", unusedOf(s), "mlx5_0 port 1: "+string(ManagementBond))
	testenv.Equal(t, "the endpoints", describeAll(s.Endpoints(nil)), "mlx5_2:1 fe80::7 mlx5_2 emulated 0 false")
	testenv.Equal(t, "the endpoints of the named bond", len(s.Endpoints([]netip.Prefix{prefix("10.0.0.0/24")})), 1)
}

func TestBridgesOfContainersAreLeftOut(t *testing.T) {
	for name, want := range map[string]bool{"docker0": true, "br-0123456789ab": true,
		"cni0": true, "br0": false, "br-storage": false, "eth0": false} {
		testenv.Equal(t, name, isForContainers(name), want)
	}
}

func TestAMemberOfABondNeedsNoDeviceOfItsOwn(t *testing.T) {
	s := Snapshot{
		Devices:    []Device{{Name: "mlx5_bond_0", Ports: []Port{{Link: "eth0"}}}},
		Interfaces: []Interface{{Name: "eth0", Bond: "bond0"}, {Name: "eth1", Bond: "bond0"}, {Name: "eth2"}},
	}
	for name, want := range map[string]bool{"eth0": false, "eth1": false, "eth2": true} {
		testenv.Equal(t, name+" lacking a device", s.lacksDevice(devices.NIC{Interfaces: []string{name}}), want)
	}
	testenv.Equal(t, "a NIC of another pod lacking a device", s.lacksDevice(devices.NIC{HasDevice: true}), false)
}

func TestDatagramsTakeThePartitionOfTheirInterface(t *testing.T) {
	p := Port{PKeys: []uint16{0x7fff, 0x8001, 0x0002, 0x8003}}
	for wanted, index := range map[uint16]int{0: 1, 0x8003: 3, 0x8002: 2, 0xffff: 0, 0x8009: 0} {
		testenv.Equal(t, fmt.Sprintf("the index of %#x", wanted), p.pkeyIndex(wanted), index)
	}
}

func TestThePayloadLimitFollowsThePortAndTheSlot(t *testing.T) {
	gen3 := sysfs.PCIe{Speed: 8, Width: 16}
	for _, c := range []struct {
		transport  verbs.Transport
		gbps, want float64
	}{{verbs.RoCE, 100, 98}, {verbs.RoCE, 200, 105}, {verbs.InfiniBand, 40, 31}, {verbs.RoCE, 0, 0}} {
		limit := Device{Transport: c.transport, PCIe: gen3}.payloadLimit(Port{Gbps: c.gbps, MTU: 4096}, 0)
		testenv.Equal(t, fmt.Sprint(c.transport, " at ", c.gbps), float64(int(limit)), c.want)
	}
}

func TestThePlanOfClasses(t *testing.T) {
	tos, sl := func(n uint8) Class { return Class{TOS, n} }, Class{SL, 3}
	for _, c := range []struct {
		transport    verbs.Transport
		named, inUse []Class
		want         string
	}{
		{verbs.RoCE, nil, nil, "the default class, ToS 106 (DSCP 26)?"},
		{verbs.RoCE, nil, []Class{tos(104), tos(106), sl}, "ToS 104 (DSCP 26), the default class"},
		{verbs.IWARP, nil, []Class{tos(160)}, "ToS 160 (DSCP 40), the default class, ToS 106 (DSCP 26)?"},
		{verbs.RoCE, []Class{tos(32)}, []Class{tos(160)}, "ToS 32 (DSCP 8)"},
		{verbs.InfiniBand, []Class{tos(32)}, nil, "the default class"},
		{verbs.InfiniBand, nil, []Class{sl}, "service level 3, the default class"},
	} {
		var names []string
		for _, class := range PlanClasses(c.transport, c.named, c.inUse) {
			names = append(names, class.String()+map[bool]string{true: "?"}[class.IsOptional])
		}
		testenv.Equal(t, "the plan", strings.Join(names, ", "), c.want)
	}
}

func TestTheClassesOfNCCLComeFromItsFileAndTheEnvironment(t *testing.T) {
	path := filepath.Join(t.TempDir(), "nccl.conf")
	testenv.Must(t, os.WriteFile(path, []byte("\ufeff# NCCL_IB_TC=1\r\nNCCL_IB_TC=0x6a # lossless\r\nNCCL_IB_SL = 3"), 0o600))
	t.Setenv("NCCL_CONF_FILE", path)
	testenv.Equal(t, "from the file", fmt.Sprint(ClassesOfJobs()), "[ToS 106 (DSCP 26) service level 3]")
	t.Setenv("NCCL_IB_TC", "160")
	t.Setenv("NCCL_IB_SL", "0")
	testenv.Equal(t, "from the environment", fmt.Sprint(ClassesOfJobs()), "[ToS 160 (DSCP 40)]")
}

// No interface of a test machine has DCB, so the reply is made as linux/dcbnl.h describes it.
func TestEachPriorityWithPFCIsAClass(t *testing.T) {
	ieee := nl.NewRtAttr(dcbAttrIEEE, nil)
	ieee.AddRtAttr(dcbAttrPFC, []byte{8, 1<<3 | 1<<4 | 1<<5, 0, 0})
	apps := ieee.AddRtAttr(dcbAttrAppTable, nil)
	for _, dscp := range []uint16{47, 46} {
		apps.AddRtAttr(1, append([]byte{dcbSelectorDSCP, 5}, nl.Uint16Attr(dscp)...))
	}
	testenv.Equal(t, "the classes", fmt.Sprint(parseLosslessClasses(ieee.Serialize())),
		"[ToS 106 (DSCP 26) ToS 130 (DSCP 32) ToS 186 (DSCP 46)]")
	testenv.Equal(t, "those of loopback", len(losslessClasses("lo")), 0)
}

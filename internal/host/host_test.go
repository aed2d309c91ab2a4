package host

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var addr, prefix = netip.MustParseAddr, netip.MustParsePrefix

// gpuHost has a management interface, a NIC with a VLAN, a NIC with no address, and two software drivers on one interface.
func gpuHost() Snapshot {
	link := func(name string, prefixes ...string) Interface {
		l := Interface{Name: name, MTU: 9000, Gbps: 10}
		for _, text := range prefixes {
			l.Addrs = append(l.Addrs, prefix(text))
		}
		return l
	}
	device := func(name string, transport verbs.Transport, link string, addrs ...netip.Addr) Device {
		d := Device{Name: name, Transport: transport, GUID: "secret",
			Ports: []Port{{Port: 1, State: "active", Gbps: 400, Interface: link, Addrs: addrs}}}
		for _, a := range addrs {
			d.Ports[0].GIDs = append(d.Ports[0].GIDs, GID{Addr: a})
		}
		if strings.HasPrefix(name, "mlx") {
			d.PCIe = sysfs.PCIe{Address: "0000:30:00.0"}
		}
		return d
	}
	return Snapshot{
		Name: "gpu1", Machine: Machine{Kernel: "secret"},
		Interfaces: []Interface{
			link("eno1", "198.51.100.1/24"), link("eth0", "10.0.0.1/24", "2001:db8::1/64"), link("eth0.5", "10.5.0.1/24"),
			link("eth2", "10.2.0.1/24"),
		},
		Devices: []Device{
			device("mlx5_0", verbs.RoCE, "eth0", addr("10.0.0.1"), addr("2001:db8::1"), addr("10.5.0.1"), addr("fe80::1%eth0")),
			device("mlx5_1", verbs.RoCE, "eth1"), device("rxe0", verbs.RoCE, "eth2"), device("siw0", verbs.IWARP, "eth2", addr("10.2.0.1")),
		},
	}
}

func describeAll(endpoints []Endpoint) string {
	var all []string
	for _, e := range endpoints {
		all = append(all, fmt.Sprint(e.Interface, " ", e.Addr(), " ", e.Device, " ", e.Kind, " ", e.Gbps, " ", e.FollowsRoutes()))
	}
	return strings.Join(all, "; ")
}

func TestOnlyThePortsOfDevicesAreEndpoints(t *testing.T) {
	s := gpuHost()
	testenv.Equal(t, "all", describeAll(s.Endpoints(nil)),
		"eth0 10.0.0.1 mlx5_0 nic 400 false; eth0.5 10.5.0.1 mlx5_0 nic 400 false; eth2 10.2.0.1 siw0 emulated 10 true")
	networks := []netip.Prefix{prefix("2001:db8::/32"), prefix("198.51.100.0/24")}
	testenv.Equal(t, "in networks", describeAll(s.Endpoints(networks)), "eth0 2001:db8::1 mlx5_0 nic 400 false")
	s.Devices = nil
	testenv.Equal(t, "with no device", describeAll(s.Endpoints(nil)), "")
	s.Named, s.SoftwareTransport = "roce0", verbs.RoCE
	testenv.Equal(t, "in software", describeAll(s.Endpoints(networks)),
		"eno1 198.51.100.1 roce0 software 10 true; eth0 2001:db8::1 roce0 software 10 true")
}

func TestAnAddressHasTheDeviceOfItsEndpoint(t *testing.T) {
	s := gpuHost()
	for text, want := range map[string]string{"10.5.0.1": "mlx5_0", "fe80::1%eth0": "mlx5_0",
		"10.2.0.1": "siw0", "198.51.100.1": "", "127.0.0.1": ""} {
		e, hasDevice := s.EndpointAt(addr(text))
		testenv.Equal(t, text, e.Device, want)
		testenv.Equal(t, text, hasDevice, want != "")
	}
}

func TestAStrangerLearnsOnlyAboutOneAddress(t *testing.T) {
	s := gpuHost()
	before, _ := json.Marshal(s)
	narrow := s.Narrow(addr("10.5.0.1"))
	text, err := json.Marshal(narrow)
	testenv.Must(t, err)
	testenv.Contains(t, string(text), "mlx5_0", "10.5.0.1")
	for _, secret := range []string{"secret", "10.0.0.1", "2001:db8", "198.51", "mlx5_1", "siw0"} {
		testenv.Equal(t, "the presence of "+secret, strings.Contains(string(text), secret), false)
	}
	after, _ := json.Marshal(s)
	testenv.Equal(t, "the whole snapshot", string(after), string(before))
	linkLocal := s.Narrow(addr("fe80::1%eth0"))
	testenv.Equal(t, "a link-local address", fmt.Sprint(linkLocal.AddrsOf(linkLocal.Devices[0].Ports[0])), "[fe80::1]")
}

func TestASnapshotOfThisHostUsesSoftwareOnlyIfItIsNamed(t *testing.T) {
	loopback := addr("127.0.0.1")
	for _, name := range []string{"", "roce0", "absent"} {
		s := Take(devices.NewSet(name, 0))
		e, _ := s.EndpointAt(loopback)
		testenv.Equal(t, "having a device with "+name, e.Device == "roce0" && e.Transport == verbs.RoCE, name == "roce0")
		testenv.Equal(t, "having CPUs and a name", s.Machine.CPUs > 0 && s.Name != "", true)
	}
	testenv.Equal(t, "the interface of loopback", ReadRoute(loopback, loopback, "", "").Interface, "lo")
}

func TestTheCountersOfCongestionOfEachDriver(t *testing.T) {
	for want, counters := range map[string]map[string]uint64{
		"map[cnps:3 ecn_marks:4 link_pauses:0 pauses_priority0:0 pauses_priority3:11 sequence_errors:7] [3]": {
			"np_cnp_sent": 1, "rp_cnp_handled": 2, "np_ecn_marked_roce_packets": 4, "rx_pause_ctrl_phy": 0, "rx_prio0_pause": 0,
			"rx_prio3_pause": 5, "tx_prio3_pause": 6, "rx_prio3_pause_duration": 900, "packet_seq_err": 7,
		},
		"map[cnps:1 pauses_priority5:2] [5]": {"tx_cnp_pkts": 1, "rx_pfc_ena_frames_pri5": 2},
		"map[cnps:0 pauses_priority1:0] []":  {"cnpSent": 0, "tx_priority_1_xoff.nic": 0, "tx_priority_1_xon.nic": 9},
	} {
		c := congestionOf(counters)
		paused, _ := c.PausedPriorities()
		testenv.Equal(t, "the counters", fmt.Sprint(c, paused), want)
	}
}

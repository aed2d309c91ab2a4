package devices

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A fakeKernel's first device serves the IPv4 wildcard, and nothing else. The lab tests a real one.
type fakeKernel []ibverbs.Entry

func (k fakeKernel) Devices() []ibverbs.Entry { return k }

func (fakeKernel) Close() error { return nil }

func (k fakeKernel) Serving(local netip.Addr) (verbs.Device, error) {
	if local == netip.IPv4Unspecified() {
		return k[0].Device, nil
	}
	return nil, unix.ENODEV
}

func TestDefaultDeviceRule(t *testing.T) {
	nics := fakeKernel{{Name: "nic0", Device: iwarp.New(iwarp.Config{Name: "nic0"})}, {Name: "nic1", Err: unix.EACCES}}
	for _, c := range []struct {
		kernel                fakeKernel
		byDefault, name, addr string
		want                  string
	}{
		{nil, "", "", "::", "iwarp0"},
		{nics, "", "", "127.0.0.1", "iwarp0"},
		{nics, "", "", "0.0.0.0", "nic0"},
		{nics, "", "", "::", "no such device"},
		{nics, "iwarp0", "", "0.0.0.0", "iwarp0"},
		{nics, "iwarp0", "nic0", "127.0.0.1", "nic0"},
		{nics, "", "nic1", "::", "permission denied"},
		{nics, "", "nic2", "::", `no device "nic2"; there is iwarp0, nic0, nic1`},
	} {
		set := Set{Software: []verbs.Device{iwarp.New(iwarp.Config{})}, Kernel: c.kernel, Default: c.byDefault}
		if device, err := set.Choose(c.name, netip.MustParseAddr(c.addr)); err != nil {
			testenv.Contains(t, err.Error(), c.want)
			testenv.Equal(t, "wanting a device", c.want == "iwarp0" || c.want == "nic0", false)
		} else {
			testenv.Equal(t, "the device", device.Info().Name, c.want)
		}
	}
}

// addFunction adds a PCI function to a made-up sysfs. id is "VENDOR:DEVICE", and the other texts may be empty.
func addFunction(t *testing.T, root, address, id, driver, netdev string) {
	t.Helper()
	folder := filepath.Join(root, "devices", address)
	for _, dir := range []string{folder, root + "/bus/pci/devices", root + "/class/net/" + netdev} {
		testenv.Must(t, os.MkdirAll(dir, 0o700))
	}
	testenv.Must(t, os.Symlink(folder, root+"/bus/pci/devices/"+address))
	vendor, device, _ := strings.Cut(id, ":")
	testenv.Must(t, os.WriteFile(folder+"/vendor", []byte("0x"+vendor+"\n"), 0o600))
	testenv.Must(t, os.WriteFile(folder+"/device", []byte("0x"+device+"\n"), 0o600))
	if driver != "" {
		testenv.Must(t, os.Symlink("../../bus/pci/drivers/"+driver, folder+"/driver"))
	}
	if netdev != "" {
		testenv.Must(t, os.Symlink(folder, root+"/class/net/"+netdev+"/device"))
	}
}

func TestEveryVendorsNICIsRecognised(t *testing.T) {
	for _, c := range []struct{ model, id, driver, netdev, want string }{
		{"ConnectX-7, early in a boot", "15b3:1021", "", "", "0000:01:00.0 [mlx5_core mlx5_ib]"},
		{"ConnectX-7", "15b3:1021", "mlx5_core", "eth2", "eth2 [mlx5_ib]"},
		{"ConnectX-3", "15b3:1003", "mlx4_core", "", "0000:01:00.0 [mlx4_ib]"},
		{"Thor 2, early in a boot", "14e4:1760", "", "", "0000:01:00.0 [bnxt_en bnxt_re]"},
		{"a Broadcom NIC that is newer than the table", "14e4:1999", "bnxt_en", "eth2", "eth2 [bnxt_re]"},
		{"E810", "8086:1592", "ice", "eth2", "eth2 [irdma]"},
		{"X722", "8086:37d2", "i40e", "eth2", "eth2 [irdma]"},
		{"Chelsio T6", "1425:6401", "", "", "0000:01:00.0 [cxgb4 iw_cxgb4]"},
		{"FastLinQ", "1077:8070", "qede", "eth2", "eth2 [qedr]"},
		{"Pollara", "1dd8:1002", "ionic", "eth2", "eth2 [ionic_rdma]"},
		{"EFA, early in a boot", "1d0f:efa1", "", "", "0000:01:00.0 [efa]"},
		{"X710, which has no RDMA", "8086:1572", "i40e", "eth2", ""},
		{"a gigabit Broadcom NIC", "14e4:1657", "tg3", "eth2", ""},
		{"virtio", "1af4:1041", "virtio-pci", "eth2", ""},
		{"a Spectrum switch", "15b3:cb84", "", "", ""},
		{"a ConnectX-7 that a virtual machine has", "15b3:1021", "vfio-pci", "", ""},
	} {
		root := t.TempDir()
		addFunction(t, root, "0000:01:00.0", c.id, c.driver, c.netdev)
		var got strings.Builder
		for _, nic := range FindNICs(root) {
			fmt.Fprint(&got, nic.Name, " ", nic.Modules)
		}
		testenv.Equal(t, c.model, got.String(), c.want)
	}
}

func TestTheTableOfNICsHasOnlyValidIDs(t *testing.T) {
	ids := regexp.MustCompile(`^([0-9a-f]{4}(-[0-9a-f]{4})?( |$))+$`)
	for _, f := range families() {
		testenv.Equal(t, "the IDs of "+f.driver, ids.MatchString(f.devices), true)
	}
}

func TestSoftwareIsNotChosenInThePlaceOfANIC(t *testing.T) {
	bare, driverless := t.TempDir(), t.TempDir()
	addFunction(t, driverless, "0000:01:00.0", "14e4:1750", "bnxt_en", "eth2")
	for _, c := range []struct {
		sysfs      string
		nicsOnly   bool
		name, addr string
		want       string
		waits      bool
	}{
		{bare, false, "", "0.0.0.0", "iwarp0", false},
		{bare, true, "", "0.0.0.0", "no RDMA-capable NIC was found; to test only the network, in software, give NAME", false},
		{bare, true, "", "127.0.0.1", "no RDMA-capable NIC was found", false},
		{bare, true, "iwarp0", "0.0.0.0", "iwarp0", false},
		{driverless, false, "", "127.0.0.1", "iwarp0", false},
		{driverless, false, "", "0.0.0.0", "the NIC eth2: load the driver with 'modprobe -a bnxt_re ib_uverbs rdma_ucm'", true},
		{driverless, true, "", "0.0.0.0", "the NIC eth2", false},
		{driverless, false, "iwarp0", "0.0.0.0", "iwarp0", false},
	} {
		set := &Set{Software: []verbs.Device{iwarp.New(iwarp.Config{})}, Kernel: fakeKernel{}, Sysfs: c.sysfs}
		if c.nicsOnly {
			set = set.NICsOnly()
		}
		device, err := set.Choose(c.name, netip.MustParseAddr(c.addr))
		if c.want == "iwarp0" {
			testenv.Must(t, err)
			testenv.Equal(t, "the device", device.Info().Name, c.want)
			continue
		}
		testenv.Fails(t, SuggestSoftware(err, "NAME"), unix.ENODEV, c.want)
		testenv.Equal(t, "whether a standing server would wait", errors.Is(err, harness.ErrNoDriver), c.waits)
	}
}

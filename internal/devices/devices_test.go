package devices

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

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
		{nics, "", "", "::", "no such device; dev=iwarp0 would test"},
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

package devices

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestChoose(t *testing.T) {
	loopback := netip.MustParseAddr("127.0.0.1")
	for _, c := range []struct{ variable, name, want string }{{"", "", "iwarp0"}, {"roce0", "", "roce0"}, {"roce0", "iwarp0", "iwarp0"}} {
		t.Setenv("KRPINGD_DEVICE", c.variable)
		set := New()
		testenv.CloseLater(t, set)
		device, err := set.Choose(c.name, loopback)
		testenv.Must(t, err)
		testenv.Equal(t, "the device", device.Info().Name, c.want)
		_, err = set.Choose("absent0", loopback)
		testenv.Fails(t, err, unix.ENODEV, "absent0")
	}
}

//go:build ibverbs && lab

package ibverbs

import (
	"net/netip"
	"os"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs/verbstest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// It runs inside the lab's guest.
func TestConformance(t *testing.T) {
	addr, err := netip.ParseAddr(os.Getenv("LAB_GUEST"))
	if err != nil {
		testenv.Lacks(t, "the lab: use scripts/interop/run")
	}
	var provider Provider
	testenv.CloseLater(t, &provider)
	served, err := provider.Serving(addr)
	testenv.Must(t, err)
	d, _ := served.(*device)
	verbstest.Run(t, verbstest.Target{Device: d, Addr: addr, Quirks: quirks()[d.vendor]})
}

func quirks() map[uint32]map[string]string {
	return map[uint32]map[string]string{
		vendorSiw: {"ErrorFlushesWhatFollows": "siw fails bad work at once, and flushes the Read ahead of it"},
		vendorRxe: {
			"SendTooLong":   "rxe reports a local QP operation error, not a length error",
			"Window/Bounds": "rxe checks an access against the bounds of the region, not of the window",
		},
	}
}

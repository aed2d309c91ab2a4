//go:build lab

package kdapl

import (
	"net/netip"
	"os"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

// It runs inside the lab's guest, and tries the calls that neither tool makes.
func TestGuestDevice(t *testing.T) {
	addr, err := netip.ParseAddr(os.Getenv("LAB_GUEST"))
	if err != nil {
		testenv.Lacks(t, "the lab: use scripts/interop/run")
	}
	var provider ibverbs.Provider
	testenv.CloseLater(t, &provider)
	device := must(provider.Serving(addr))
	for name, test := range map[string]func(*rig){
		"Transfers": transfers, "RMR": rmrs, "SRQ": srqs, "Graceful": gracefulDisconnect, "Modify": modifyKeepsReceives,
	} {
		t.Run(name, func(t *testing.T) { test(rigAt(t, device, addr, IAConfig{})) })
	}
}

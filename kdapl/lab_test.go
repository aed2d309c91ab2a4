//go:build lab

package kdapl

import (
	"net/netip"
	"os"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

// It runs inside the lab's guest.
func TestGuestDevice(t *testing.T) {
	addr, err := netip.ParseAddr(os.Getenv("LAB_GUEST"))
	if err != nil {
		testenv.Lacks(t, "the lab: use scripts/interop/run")
	}
	var provider ibverbs.Provider
	testenv.CloseLater(t, &provider)
	onDevice(t, must(provider.Serving(addr)), addr)
}

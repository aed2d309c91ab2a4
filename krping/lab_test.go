//go:build lab

package krping

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func TestGuestPingLoopAllocatesNothing(t *testing.T) {
	addr, err := netip.ParseAddr(os.Getenv("LAB_GUEST"))
	if err != nil {
		testenv.Lacks(t, "the lab: use scripts/interop/run")
	}
	var provider ibverbs.Provider
	testenv.CloseLater(t, &provider)
	device, err := provider.Serving(addr)
	testenv.Must(t, err)
	options := "validate"
	if device.Info().Features.Has(verbs.MemoryWindows) {
		options += ",mem_mode=mw"
	}
	server := startOn(t, &spy{Device: device}, "server,addr="+addr.String())
	// The scan for removed devices allocates four times a second, and the guest is slow.
	checkNoAllocations(server, startOn(t, &spy{Device: device}, server.clientCommand(options)), 1000)
}

func TestLabPeerToPeerWithSiw(t *testing.T) {
	guest := os.Getenv("LAB_GUEST")
	if guest == "" {
		testenv.Lacks(t, "the lab: use scripts/interop/run")
	}
	for port := 9000; port < 9005; port++ {
		var said strings.Builder
		rping := exec.CommandContext(t.Context(), "guest", fmt.Sprintf("timeout 60 rping -s -a %s -p %d -v", guest, port))
		rping.Stdout = &said
		testenv.Must(t, rping.Start())
		device := &spy{Device: iwarp.New(iwarp.Config{Handshake: iwarp.PeerToPeer})}
		testenv.Must(t, startOn(t, device, fmt.Sprintf("client,addr=%s,port=%d,count=3,validate,wait=60", guest, port)).wait())
		testenv.Must(t, rping.Wait())
		testenv.Equal(t, "the pings that rping saw", strings.Count(said.String(), "ping data: "), 3)
	}
}

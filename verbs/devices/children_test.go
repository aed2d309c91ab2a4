package devices

import (
	"net/netip"
	"os/exec"
	"sync"
	"testing"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestAChildDoesNotKeepAPort(t *testing.T) {
	set := New()
	testenv.CloseLater(t, set)
	for _, name := range []string{"iwarp0", "roce0"} {
		at := netip.MustParseAddrPort("127.0.77.1:9999")
		device, err := set.Choose(name, at.Addr())
		testenv.Must(t, err)
		var children sync.WaitGroup
		defer children.Wait()
		for range 100 {
			listener, err := device.Listen(at)
			testenv.Must(t, err)
			inet.NoteChild()
			for range 3 {
				children.Go(func() { _ = exec.CommandContext(t.Context(), "true").Run() })
			}
			for range 20 {
				testenv.Must(t, listener.Close())
				listener, err = device.Listen(at)
				testenv.Must(t, err)
			}
			testenv.Must(t, listener.Close())
			children.Wait()
		}
	}
}

package route

import (
	"net/netip"
	"runtime"
	"runtime/debug"
	"sync"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestAQueryLeavesItsCallerASmallStack(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // a collection would shrink the stacks
	loopback := netip.MustParseAddr("127.0.0.1")
	testenv.Equal(t, "the way to loopback", Interface(netip.Addr{}, loopback), "lo")

	const callers = 100
	var before, after runtime.MemStats
	var parked sync.WaitGroup
	defer parked.Wait()
	asked, measured := make(chan struct{}), make(chan struct{})
	defer close(measured)
	runtime.ReadMemStats(&before)
	for range callers {
		parked.Go(func() {
			Interface(loopback, loopback)
			Owners(loopback)
			Addrs("lo")
			MTU("lo")
			asked <- struct{}{}
			<-measured
		})
		<-asked
	}
	runtime.ReadMemStats(&after)
	if each := (int64(after.StackInuse) - int64(before.StackInuse)) / callers; each > 64<<10 {
		t.Errorf("each caller keeps %d bytes of stack", each)
	}
}

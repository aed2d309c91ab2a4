//go:build ibverbs && lab

package ibverbs

import (
	"math"
	"net/netip"
	"os"
	"reflect"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/verbstest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// guestDevice has the address $LAB_GUEST: in the lab's guest, on the model NIC, or under scripts/check-nic.
func guestDevice(t *testing.T) (*device, netip.Addr) {
	t.Helper()
	addr, err := netip.ParseAddr(os.Getenv("LAB_GUEST"))
	if err != nil {
		testenv.Lacks(t, "the lab: use scripts/interop/run")
	}
	provider := Provider{scanEvery: time.Hour} // a scan allocates, which a slow guest would count against the data path
	testenv.CloseLater(t, &provider)
	served, err := provider.Serving(addr)
	testenv.Must(t, err)
	d, _ := served.(*device)
	return d, addr
}

func TestConformance(t *testing.T) {
	d, addr := guestDevice(t)
	verbstest.Run(t, verbstest.Target{
		Device: d, Addr: addr, Quirks: quirks()[d.vendor],
		ChoosesFlows: d.info.Transport == verbs.RoCE && d.followsFlowLabel,
	})
}

// librdmacm can sort only devices that lie within 2 GiB. PDs stand in for them here.
func TestEveryThreadAllocatesFromOneHeap(t *testing.T) {
	d, _ := guestDevice(t)
	const threads = 4
	var locked, done sync.WaitGroup
	locked.Add(threads)
	for range threads {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
			created, err := d.CreatePD()
			if err != nil {
				t.Error(err)
				return
			}
			testenv.CloseLater(t, created)
			domain, _ := created.(*pd)
			heapEnd, _, _ := unix.Syscall(unix.SYS_BRK, 0, 0, 0)
			if at := reflect.ValueOf(domain.c).Pointer(); heapEnd-at > math.MaxInt32 {
				t.Errorf("a PD is at %#x, far from the heap that ends at %#x", at, heapEnd)
			}
		})
	}
	done.Wait()
}

func quirks() map[uint32]map[string]string {
	return map[uint32]map[string]string{
		vendorIntel: {"PrivateDataAndAddresses": "irdma does not report the read depths of a connect request"},
		vendorSiw:   {"ErrorFlushesWhatFollows": "siw fails bad work at once, and flushes the Read ahead of it"},
		vendorRxe: {
			"SendTooLong":              "rxe reports a local QP operation error, not a length error",
			"AtomicsRefused/Alignment": "rxe refuses such a request at its post",
			"Window/Bounds":            "rxe checks an access against the bounds of the region, not of the window",
		},
	}
}

//go:build ibverbs && lab

package ibverbs

import (
	"context"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// A signal makes siw close its TCP connection and open another, and the first can take a siw
// listener with it. Go's runtime sends signals to its own threads.
func TestSignalsDoNotRestartAConnect(t *testing.T) {
	d, addr := guestDevice(t)
	if d.vendor != vendorSiw {
		t.Skip("only siw connects inside the call")
	}
	listener, err := d.Listen(netip.AddrPortFrom(addr, 0))
	testenv.Must(t, err)
	testenv.CloseLater(t, listener)
	domain, err := d.CreatePD()
	testenv.Must(t, err)
	testenv.CloseLater(t, domain)
	queue, err := d.CreateCQ(2)
	testenv.Must(t, err)
	testenv.CloseLater(t, queue)

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread := unix.Gettid()
	var helpers sync.WaitGroup
	defer helpers.Wait()
	ctx, cancel := context.WithCancel(testenv.Context(t))
	defer cancel()
	helpers.Go(func() {
		for ctx.Err() == nil {
			_ = unix.Tgkill(os.Getpid(), thread, unix.SIGURG)
			time.Sleep(time.Millisecond) // or the thread would do nothing but handle them
		}
	})
	helpers.Go(func() {
		for request, err := listener.Next(ctx); err == nil; request, err = listener.Next(ctx) {
			_ = request.Reject([]byte("no"))
		}
	})

	const connects = 30
	before := tcpOpens(t)
	for range connects {
		q, err := d.CreateQP(verbs.QPConfig{PD: domain, SendCQ: queue, RecvCQ: queue, SendDepth: 1, RecvDepth: 1})
		testenv.Must(t, err)
		_, err = q.Connect(ctx, verbs.Route{Remote: listener.Addr()}, verbs.ConnParams{})
		testenv.Must(t, q.Close())
		testenv.Fails(t, err, unix.ECONNREFUSED, "rejected")
	}
	testenv.Equal(t, "the TCP connections opened", tcpOpens(t)-before, connects)
}

// tcpOpens counts the TCP connections that this machine has begun.
func tcpOpens(t *testing.T) int {
	t.Helper()
	text, err := os.ReadFile("/proc/net/snmp")
	testenv.Must(t, err)
	parts := strings.Split(string(text), "\nTcp:")
	names, values := strings.Fields(parts[1]), strings.Fields(parts[2])
	opens, err := strconv.Atoi(values[slices.Index(names, "ActiveOpens")])
	testenv.Must(t, err)
	return opens
}

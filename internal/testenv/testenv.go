// Package testenv tells tests what the machine has, and checks that they leave nothing behind.
package testenv

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

// Patience bounds a wait for something that must happen. It is there to end a hang, not to
// measure speed.
const Patience = 2 * time.Minute

// Context returns a context that ends with the test, or when Patience runs out.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Lacks skips a test that the machine cannot run. CI must run everything, so there it fails.
func Lacks(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("this machine lacks %s", what)
	}
	t.Skipf("this machine lacks %s", what)
}

// NeedProgram returns the path of a program that the test needs.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Lacks(t, name)
	}
	return path
}

// NeedRoot is for tests that change users or namespaces.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Lacks(t, "root")
	}
}

// NeedFUSE is for tests that mount.
func NeedFUSE(t testing.TB) {
	t.Helper()
	if unix.Access("/dev/fuse", unix.R_OK|unix.W_OK) != nil {
		Lacks(t, "a /dev/fuse that this user may open")
	}
	if os.Geteuid() != 0 {
		NeedProgram(t, "fusermount3")
	}
}

// NeedIPv6 returns the IPv6 loopback address.
func NeedIPv6(t testing.TB) netip.Addr {
	t.Helper()
	probe, err := net.ListenUDP("udp6", &net.UDPAddr{IP: net.IPv6loopback})
	if err != nil {
		Lacks(t, "IPv6 on loopback")
	}
	_ = probe.Close()
	return netip.IPv6Loopback()
}

var roceAddrs atomic.Uint32

// NeedRoCEAddr returns a loopback address of the test's own, whose UDP port 4791 is free.
func NeedRoCEAddr(t testing.TB) netip.Addr {
	t.Helper()
	// Processes that run together have IDs that are close, and so ranges that are apart.
	n := uint32(os.Getpid())<<11 + roceAddrs.Add(1)
	addr := netip.AddrFrom4([4]byte{127, byte(n>>16)%127 + 128, byte(n >> 8), byte(n)})
	probe, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 4791)))
	if err != nil {
		Lacks(t, "a free UDP port 4791, which rdma_rxe takes")
	}
	_ = probe.Close()
	return addr
}

// Race reports whether the tests were built with the race detector.
func Race() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Eventually polls for a state that nothing announces.
func Eventually(t testing.TB, what string, reached func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !reached(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// WithGrowingLimit is for a test of a time limit that also bounds steps which should succeed. try gets
// the limit, and returns an error if such a step ran into it. The limit then doubles, so a busy machine
// makes the test slower and does not fail it.
func WithGrowingLimit(t testing.TB, limit time.Duration, try func(limit time.Duration) (tooShort error)) {
	t.Helper()
	for ; ; limit *= 2 {
		err := try(limit)
		if err == nil {
			return
		}
		if limit > Patience/8 {
			t.Fatalf("even with a limit of %v: %v", limit, err)
		}
	}
}

// NeedExactAllocations is for tests that count allocations, which the race detector adds to.
func NeedExactAllocations(t testing.TB) {
	t.Helper()
	if Race() {
		t.Skip("the race detector allocates; the run without it covers this")
	}
}

// Main is a TestMain that fails if the tests leave a goroutine or a descriptor behind. It also
// gives property tests a fixed seed, which $TEST_SEED and then -rapid.seed override.
func Main(m *testing.M) {
	if seed := flag.Lookup("rapid.seed"); seed != nil {
		_ = seed.Value.Set(cmp.Or(os.Getenv("TEST_SEED"), "1"))
	}
	time.Sleep(time.Nanosecond) // the first timer opens the descriptors of Go's poller
	before := osutil.OpenDescriptors()
	status := m.Run()
	if status != 0 {
		os.Exit(status)
	}
	if err := goleak.Find(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		status = 1
	}
	for fd, open := range osutil.OpenDescriptors() {
		// librdmacm keeps its contexts for the life of the process, and package testing keeps the file of a CPU profile.
		if before[fd] != open && !strings.Contains(open, "infiniband") && open != flag.Lookup("test.cpuprofile").Value.String() {
			fmt.Fprintln(os.Stderr, "the tests left a descriptor open:", open)
			status = 1
		}
	}
	os.Exit(status)
}

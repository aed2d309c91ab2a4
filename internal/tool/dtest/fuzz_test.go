package dtest

import (
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// Two ends with the same arguments agree, on sizes that fit their buffers.
func FuzzArguments(f *testing.F) {
	f.Add("-h host -P own -b 64 -B 10 -v -u -S 3")
	f.Add("-W -D -i 7 -b 100 --wait=1 --fault corrupt")
	f.Add("-Da -b4096")
	f.Fuzz(func(t *testing.T, line string) {
		_, own, _ := harness.TakeOptions(strings.Fields(line))
		a, err := parse(own)
		if err != nil {
			return
		}
		found, err := a.checkDigest(a.flagDigest())
		testenv.Must(t, err)
		steps := 0
		for size := range a.sizes {
			if !found || size < 1 || size > a.size || a.burst < 1 || a.signalEvery < 1 {
				t.Fatalf("accepted %+v, with a size of %d", a, size)
			}
			steps++
			if steps == 100 {
				break
			}
		}
	})
}

func FuzzMessages(f *testing.F) {
	f.Add(announcement{addr: netip.MustParseAddr("192.0.2.1"), provider: "own"}.encode())
	f.Add((&args{burst: 7, pingPong: true, sizeStep: 2}).flagDigest())
	f.Add(greeting(1))
	f.Fuzz(func(t *testing.T, message []byte) {
		_, termsErr := (&args{burst: 1}).checkDigest(message)
		a, announcementErr := decodeAnnouncement(message)
		for _, err := range []error{termsErr, announcementErr, checkGreeting(message, 1)} {
			if err != nil {
				testenv.Fails(t, err, unix.EPROTO)
			}
		}
		again, err := decodeAnnouncement(a.encode())
		testenv.Must(t, err)
		testenv.Equal(t, "the address", again.addr, a.addr)
	})
}

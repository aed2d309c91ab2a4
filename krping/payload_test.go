package krping

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestPayloadsOfTheRealTools(t *testing.T) {
	for _, c := range []struct {
		n    uint64
		text string
	}{
		{0, "rdma-ping-0: ABCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqr"},
		{1, "rdma-ping-1: BCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqrs"},
		{0, "rdma-ping-0: A"}, {0, "rdma-ping-0:"}, {0, "rdma-pi"}, {0, ""},
		{57, "rdma-ping-57: zAB"}, {1 << 31, "rdma-ping--2147483648: IJ"},
	} {
		payload := make([]byte, len(c.text)+1)
		fillPayload(payload, c.n)
		testenv.Equal(t, "the payload", string(payload), c.text+"\x00")
	}
}

func TestAnyWrongByteIsFound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n, size := rapid.Uint64Max(1<<31-1).Draw(t, "n"), rapid.IntRange(1, 700).Draw(t, "size")
		want := fmt.Appendf(nil, "rdma-ping-%d: ", n)
		for i := range uint64(size) {
			want = append(want, byte(65+(n+i)%58))
		}
		want = append(want[:size-1], 0)

		payload := make([]byte, size)
		fillPayload(payload, n)
		if err := checkPayload(payload, n, n); err != nil || string(payload) != string(want) {
			t.Fatalf("got %q and %v, want %q", payload, err, want)
		}
		at := rapid.IntRange(0, size-1).Draw(t, "at")
		payload[at] ^= rapid.ByteMin(1).Draw(t, "flip")
		if err := checkPayload(payload, n, n); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("offset %d of", at)) {
			t.Fatalf("got %v", err)
		}
	})
}

func TestMismatchNamesPingOffsetAndBytes(t *testing.T) {
	testenv.Fails(t, compare([]byte("abXd"), []byte("abcd"), 7), unix.EBADMSG,
		"data mismatch! ping 7, offset 2 of 4: expected 63 64, got 58 64")
}

func TestPeerTextStaysText(t *testing.T) {
	testenv.Equal(t, "the text", escape.Peer([]byte("a\\\n\x1b[2J\xff failed")), `a\\x0a\x1b[2J\xff\x20failed`)
}

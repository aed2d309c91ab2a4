package krping

import (
	"bytes"
	"fmt"
	"strconv"

	"github.com/krpingd/krpingd/internal/base/harness"
)

// The payload of ping n is "rdma-ping-n: " and then the letters from A to z over and over,
// starting n letters in. It is cut to size, and its last byte is 0.
const (
	alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqrstuvwxyz"
	period   = 'z' - 'A' + 1
	// headLen covers the longest prefix and one period.
	headLen = 96
)

// head returns the first bytes of the payload, and how many of them are the prefix.
func head(n uint64) (start [headLen]byte, prefixLen int) {
	// The real tools count in a C int, which wraps in a day or two of pinging.
	prefixLen = len(append(strconv.AppendInt(append(start[:0], "rdma-ping-"...), int64(int32(n)), 10), ": "...))
	for at, from := prefixLen, n%period; at < headLen; from = 0 {
		at += copy(start[at:], alphabet[from:])
	}
	return start, prefixLen
}

func fillPayload(payload []byte, n uint64) {
	start, prefixLen := head(n)
	if copy(payload, start[:]) < len(payload) {
		letters := payload[prefixLen:]
		for filled := period; int(filled) < len(letters); filled *= 2 {
			copy(letters[filled:], letters[:filled])
		}
	}
	payload[len(payload)-1] = 0
}

// checkPayload needs no second buffer: past its head, a good payload equals itself one period on.
// It should be that of ping number, and came in iteration n.
func checkPayload(payload []byte, number, n uint64) error {
	start, _ := head(number)
	text := payload[:len(payload)-1]
	known := min(len(text), headLen)
	if bytes.Equal(text[:known], start[:known]) && payload[len(text)] == 0 &&
		(known == len(text) || bytes.Equal(text[headLen:], text[headLen-period:len(text)-period])) {
		return nil
	}
	want := func(at int) byte {
		switch {
		case at == len(text):
			return 0
		case at < headLen:
			return start[at]
		}
		return start[headLen-period+(at-headLen)%period]
	}
	at := 0
	for payload[at] == want(at) {
		at++
	}
	return harness.MismatchAt(fmt.Sprint("ping ", n), payload, at, want)
}

func compare(got, want []byte, n uint64) error {
	if bytes.Equal(got, want) {
		return nil
	}
	return harness.Mismatch(fmt.Sprint("ping ", n), got, want)
}

// poison makes every byte differ from that of any payload, and from 0, so that data which never came
// cannot pass for data that did. The last ping's would: that of ping 9 is almost that of ping 10.
func poison(sink []byte) { harness.Fill(sink, 0xff) }

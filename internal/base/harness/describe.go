package harness

import (
	"bytes"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// During says where in the protocol err happened. It returns nil for nil.
func During(step string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", step, err)
}

// Mismatch is the error for data that arrived changed. got and want must differ, and have one length.
// where names the iteration, and may be empty.
func Mismatch(where string, got, want []byte) error {
	at := 0
	for got[at] == want[at] {
		at++
	}
	if where != "" {
		where += ", "
	}
	end := min(at+8, len(want))
	return errno.Errorf(unix.EBADMSG, "data mismatch! %soffset %d of %d: expected % x, got % x", where, at, len(want), want[at:end], got[at:end])
}

// Fill sets every byte of data to value.
func Fill(data []byte, value byte) {
	for filled := copy(data, []byte{value}); filled < len(data); {
		filled += copy(data[filled:], data[:filled])
	}
}

// OutOfOrder is the warning for a Write whose other bytes came after the last, which was watched.
const OutOfOrder = "this device places Writes out of order: the data is right, but a time may end before all of it has come"

// Settles reports whether got, which a Write has been seen to end, becomes want in a moment. Adaptive
// routing and relaxed ordering let the last byte overtake the others.
func Settles(got, want []byte) bool {
	for start := time.Now(); !bytes.Equal(got, want); runtime.Gosched() {
		if time.Since(start) > 50*time.Millisecond {
			return bytes.Equal(got, want)
		}
	}
	return true
}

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
	return MismatchAt(where, got[:len(want)], at, func(i int) byte { return want[i] })
}

// MismatchAt is Mismatch for a caller that has found the first wrong byte, and can compute the right byte at any offset.
// It needs no second buffer, which would be memory that no limit has counted.
func MismatchAt(where string, got []byte, at int, want func(offset int) byte) error {
	if where != "" {
		where += ", "
	}
	var expected []byte
	for i := at; i < min(at+8, len(got)); i++ {
		expected = append(expected, want(i))
	}
	return errno.Errorf(unix.EBADMSG, "data mismatch! %soffset %d of %d: expected % x, got % x",
		where, at, len(got), expected, got[at:][:len(expected)])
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

package harness

import (
	"fmt"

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

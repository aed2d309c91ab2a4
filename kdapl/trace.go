package kdapl

import (
	"fmt"
	"unsafe"
)

// A tracer takes the lines of the 2005 kDAPL's call trace, whose uneven spacing scripts may match.
// Where the C call has a place for its result, the line has the address of the Go result.
type tracer func(line string)

func (t tracer) printf(format string, args ...any) {
	if t != nil {
		t(fmt.Sprintf(format, args...))
	}
}

func (t tracer) returns(call string, err error) {
	t.printf("kDAPL: %s () returns %#x", call, uint32(codeOf(err)))
}

// A pointer prints as the kernel prints one.
type pointer uintptr

func at[T any](object *T) pointer { return pointer(unsafe.Pointer(object)) }

func (p pointer) String() string { return fmt.Sprintf("%016x", uintptr(p)) }
func (p pointer) low() string    { return fmt.Sprintf("%08x", uint32(p)) }

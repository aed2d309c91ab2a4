package fault

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// Verdict returns the result of a test with a note of the fault. A test that passed because its fault
// never happened gets an EINVAL, or a harness would seem to have coped with it.
func (in *Injector) Verdict(result error) error {
	if in == nil {
		return result
	}
	happened := in.happened.Load()
	if happened && in.server != nil {
		in.server.happened.Store(true)
	}
	if result == nil && in.lost.Load() {
		result = errLost
	}
	switch {
	case result == nil && !happened:
		return errno.Errorf(unix.EINVAL, "the fault %v never happened: the test ended first, or this end has no such step", in.fault)
	case result != nil && happened && (!in.standing || in.fault.Kind == NoDevice): // else a client's error has the note
		return errno.Tag(fmt.Errorf("%w [after the injected fault %v]", result, in.fault), ErrInjected)
	}
	return result
}

// ErrInjected is matched by the result of a test that has failed after its fault happened.
var ErrInjected = errors.New("the fault was injected")

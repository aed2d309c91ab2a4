// Package errno gives errors a cause in words for people and an errno for scripts.
package errno

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"
)

type coded struct {
	code  syscall.Errno
	cause error
}

func (e *coded) Error() string   { return e.cause.Error() }
func (e *coded) Unwrap() []error { return []error{e.code, e.cause} }

// Wrap returns an error that reads as cause and matches both cause and code.
// The code takes the place of any that cause already has.
func Wrap(code syscall.Errno, cause error) error {
	return &coded{code: code, cause: cause}
}

// New returns an error that reads as text and matches code.
func New(code syscall.Errno, text string) error {
	return Wrap(code, errors.New(text))
}

type tagged struct{ cause, kind error }

func (e *tagged) Error() string   { return e.cause.Error() }
func (e *tagged) Unwrap() []error { return []error{e.cause, e.kind} }

// Tag returns an error that reads as cause, keeps its errno, and also matches kind.
func Tag(cause, kind error) error { return &tagged{cause: cause, kind: kind} }

// Of returns the outermost errno in err, or EIO if it has none.
func Of(err error) syscall.Errno {
	if code, ok := errors.AsType[syscall.Errno](err); ok {
		return code
	}
	return unix.EIO
}

// Errorf is fmt.Errorf for an error that also matches code.
func Errorf(code syscall.Errno, format string, args ...any) error {
	return Wrap(code, fmt.Errorf(format, args...))
}

// Name returns the symbolic name of the errno in err.
func Name(err error) string {
	if code := Of(err); code != unix.EOPNOTSUPP {
		return unix.ErrnoName(code)
	}
	return "EOPNOTSUPP" // Linux also calls it ENOTSUP, which is the name that package unix picks
}

// NormalizeUnreachable gives scripts one errno for every way of having no route to a peer.
func NormalizeUnreachable(err error) error {
	if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTDOWN) || errors.Is(err, unix.ENETDOWN) {
		return Wrap(unix.EHOSTUNREACH, err)
	}
	return err
}

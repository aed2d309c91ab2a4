// Package errno gives errors a cause in words for people and an errno for scripts.
package errno

import (
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"strings"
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

// NobodyThere gives scripts one errno for every way of having no route to a peer.
func NobodyThere(err error) error {
	if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTDOWN) || errors.Is(err, unix.ENETDOWN) {
		return Wrap(unix.EHOSTUNREACH, err)
	}
	return err
}

// Catch turns a panic of work into an EIO, so that it fails one session and not the daemon.
func Catch(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = Panicked(cause)
		}
	}()
	return work()
}

// Panicked is called with what recover returned, and says where the panic was.
func Panicked(cause any) error {
	var places []string
	callers := make([]uintptr, 32)
	for frames := runtime.CallersFrames(callers[:runtime.Callers(3, callers)]); len(places) < 4; {
		frame, more := frames.Next()
		if !strings.HasPrefix(frame.Function, "runtime.") {
			places = append(places, fmt.Sprintf("%s:%d", filepath.Base(frame.File), frame.Line))
		}
		if !more {
			break
		}
	}
	return Errorf(unix.EIO, "a bug in krpingd, worth reporting: panic: %v, at %s", cause, strings.Join(places, " < "))
}

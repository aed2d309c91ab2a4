package kdapl

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// A failure is a code and its cause in words.
type failure struct {
	code  Code
	cause error
}

func (f *failure) Error() string { return fmt.Sprintf("%v (%v)", f.cause, f.code) }

// Unwrap puts the errno of the cause, if it has one, ahead of that of the code.
func (f *failure) Unwrap() []error { return []error{f.code, f.cause, f.code.errno()} }

func (c Code) because(format string, args ...any) error {
	return &failure{code: c, cause: fmt.Errorf(format, args...)}
}

func (c Code) errno() syscall.Errno {
	//exhaustive:ignore // every other code is for a bad argument or state
	switch c &^ subtypeMask {
	case ErrProviderNotFound:
		return unix.ENODEV
	case ErrProviderAlreadyRegistered:
		return unix.EEXIST
	case ErrProviderInUse:
		return unix.EBUSY
	case ErrConnQualInUse:
		return unix.EADDRINUSE
	case ErrInvalidAddress:
		return unix.EADDRNOTAVAIL
	case ErrModelNotSupported, ErrNotImplemented:
		return unix.EOPNOTSUPP
	case ErrInsufficientResources, ErrQueueFull:
		return unix.EAGAIN
	case ErrTimeoutExpired:
		return unix.ETIMEDOUT
	case ErrAbort, ErrInterruptedCall:
		return unix.ECANCELED
	case ErrPrivilegesViolation, ErrProtectionViolation:
		return unix.EACCES
	case ErrInternal:
		return unix.EIO
	default:
		return unix.EINVAL
	}
}

// codeOf returns 0 for nil.
func codeOf(err error) Code {
	code, found := errors.AsType[Code](err)
	if err != nil && !found {
		return ErrInternal
	}
	return code
}

// deviceError explains why the device could not do what. shortage is the code for running out.
func (ia *IA) deviceError(what string, shortage Code, cause error) error {
	code := ErrInternal
	//exhaustive:ignore // the default is for every other errno
	switch number, _ := errors.AsType[syscall.Errno](cause); number {
	case unix.EOPNOTSUPP:
		code = ErrNotImplemented
	case unix.ENOMEM, unix.EAGAIN, unix.EMFILE, unix.ENFILE, unix.ENOSPC, unix.ENOBUFS, unix.EPERM:
		code = shortage
	case unix.EADDRINUSE:
		code = ErrConnQualInUse
	case unix.EACCES:
		code = ErrConnQualUnavailable
	case unix.EADDRNOTAVAIL, unix.ENETDOWN:
		code = addressUnreachable
	default:
	}
	return code.because("adapter %s cannot %s: %w", ia.adapter.Name, what, cause)
}

func waitError(ctx context.Context) error {
	code := ErrInterruptedCall
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		code = ErrTimeoutExpired
	}
	return &failure{code: code, cause: context.Cause(ctx)}
}

// catch returns a panic of work as an error, so that it fails one object and not the program.
func catch(work func()) error {
	return errno.Catch(func() error {
		work()
		return nil
	})
}

// Strerror returns the names of the type and the subtype of the code in err. minor is empty if
// there is no subtype.
func (ia *IA) Strerror(err error) (major, minor string) {
	if ia != nil {
		ia.trace.printf("DAT: dat_strerror(major:%v, minor:%v) called", at(&major), at(&minor))
	}
	return codeOf(err).names()
}

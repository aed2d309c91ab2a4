package provider

import "github.com/krpingd/krpingd/internal/base/errno"

// Catch returns a panic of work as an error.
func Catch(work func()) error {
	return errno.Catch(func() error {
		work()
		return nil
	})
}

// Recover is deferred by a goroutine or a timer that no caller can recover for. It hands a panic to
// fail, which is to end the connection or the device that it happened to.
func Recover(fail func(cause error)) {
	if cause := recover(); cause != nil {
		Fail(fail, errno.Panicked(cause))
	}
}

// Fail calls fail after a panic. That works on the same broken state, so it should record the cause
// first: if it panics too, the rest is given up.
func Fail(fail func(cause error), cause error) {
	_ = Catch(func() { fail(cause) })
}

package errno

import (
	"fmt"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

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

package tool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/session"
)

// fileWriter returns how a tool gets leave to write a file that an argument names.
func (h Host) fileWriter(user session.User) func(name string) (func(text []byte) error, error) {
	return func(name string) (func([]byte) error, error) {
		switch {
		case user.IsGuest():
			return nil, errno.New(unix.EACCES, "only the daemon's user may have it write a file: read the session's result")
		case !h.Foreground && !filepath.IsAbs(name):
			return nil, errno.New(unix.EINVAL, "a file needs an absolute path here, since the daemon has a folder of its own")
		}
		return func(text []byte) error { return h.writeFile(name, text) }, nil
	}
}

// writeFile locks the file, since both ends of a test may be writing it. It keeps a daemon from files that make it wait.
func (h Host) writeFile(name string, text []byte) (err error) {
	flags := os.O_WRONLY | os.O_CREATE
	if !h.Foreground {
		flags |= unix.O_NONBLOCK
	}
	file, err := os.OpenFile(name, flags, 0o666)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, file.Close()) }()
	info, err := file.Stat()
	switch {
	case err != nil:
	case info.Mode().IsRegular():
		_ = timeout.Retry(context.Background(), time.Second, func() (bool, error) { // not every file system has locks
			return errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK), nil
		})
		err = file.Truncate(0)
	case !h.Foreground:
		err = fmt.Errorf("%s is not a plain file", name)
	}
	if err == nil {
		_, err = file.Write(text)
	}
	return err
}

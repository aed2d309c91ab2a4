package tool

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/session"
)

// fileReader returns how a tool reads a file that an argument names.
func (h Host) fileReader(user session.User) func(name string) ([]byte, error) {
	if user.IsGuest() {
		return func(string) ([]byte, error) {
			return nil, errno.New(unix.EACCES, "only the daemon's user may have it read a file: write the arguments themselves")
		}
	}
	return h.readFile
}

// readFile keeps a daemon from files that never end, or that make it wait.
func (h Host) readFile(name string) ([]byte, error) {
	const most = 64 << 10
	flags := os.O_RDONLY
	if !h.Foreground {
		flags |= unix.O_NONBLOCK
		if !filepath.IsAbs(name) {
			return nil, errors.New("-f needs an absolute path here, since the daemon has a folder of its own")
		}
	}
	file, err := os.OpenFile(name, flags, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err != nil || !h.Foreground && !info.Mode().IsRegular() {
		return nil, cmp.Or(err, fmt.Errorf("%s is not a plain file", name))
	}
	text, err := io.ReadAll(io.LimitReader(file, most+1))
	if len(text) > most {
		return nil, fmt.Errorf("%s is longer than %d KiB", name, most>>10)
	}
	return text, err
}

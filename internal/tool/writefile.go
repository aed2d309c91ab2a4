package tool

import (
	"cmp"
	"io"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/session"
)

// fileWriter returns how a tool gets leave to write a file that an argument names. A bad path is refused before the test runs.
func (h Host) fileWriter(user session.User) func(name string) (func(text []byte) error, error) {
	return func(name string) (func([]byte) error, error) {
		switch {
		case user.IsGuest():
			return nil, errno.New(unix.EACCES, "only the daemon's user may have it write a file: read the session's result")
		case !h.Foreground && !filepath.IsAbs(name):
			return nil, errno.New(unix.EINVAL, "a file needs an absolute path here, since the daemon has a folder of its own")
		}
		if err := h.checkOutput(name); err != nil {
			return nil, err
		}
		return func(text []byte) error { return h.writeFile(name, text) }, nil
	}
}

// findOutput keeps a daemon from its own files, and from files that could make it wait.
func (h Host) findOutput(name string) (*osutil.Output, error) {
	output, err := osutil.FindOutput(name)
	if err != nil {
		return nil, err
	}
	if output.IsStream() && !h.Foreground {
		return nil, errno.Errorf(unix.EINVAL, "%s is not a plain file", name)
	}
	for flag, path := range h.OwnFiles {
		if output.Overwrites(path) {
			return nil, errno.Errorf(unix.EINVAL, "%s is the file of the daemon's --%s: give the report another file", name, flag)
		}
	}
	return output, nil
}

func (h Host) checkOutput(name string) error {
	_, err := h.findOutput(name)
	return err
}

func (h Host) writeFile(name string, text []byte) error {
	output, err := h.findOutput(name)
	if err != nil {
		return err
	}
	if err := output.Open(); err != nil {
		return err
	}
	err = output.Write(func(to io.Writer) error {
		_, err := to.Write(text)
		return err
	})
	return cmp.Or(err, output.Close())
}

package kmsg

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/timeout"
)

// createGrace is how long a log that has been renamed waits for logrotate to make the new one, which
// complains if it finds one there.
const createGrace = 100 * time.Millisecond

// OpenFile opens a log for appending, and makes it if need be.
func OpenFile(path string) (*os.File, error) { return openFile(path, 0) }

func openFile(path string, flags int) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|flags, 0o640)
}

// A File is the output of a [Queue]. It starts a new line after one that a full disk has torn, and
// follows its path to the new file after a rotation.
type File struct {
	// Warn is told when the new file cannot be opened, and lines go on into the old one.
	Warn func(error)

	file *os.File
	// path is empty unless it is to be followed.
	path         string
	torn, warned bool
}

// NewFile takes over an open file. path is its absolute path, or empty.
func NewFile(file *os.File, path string) *File {
	f := &File{file: file}
	if isRegularFile(file) {
		f.path, f.torn = path, endsInMidLine(file)
	}
	return f
}

// endsInMidLine finds what an earlier daemon has torn, if the file may be read.
func endsInMidLine(file *os.File) bool {
	reader, err := os.Open(fmt.Sprint("/proc/self/fd/", file.Fd()))
	if err != nil {
		return false
	}
	defer func() { _ = reader.Close() }()
	last := []byte{'\n'}
	if info, err := reader.Stat(); err == nil {
		_, _ = reader.ReadAt(last, info.Size()-1) // an empty file leaves last as it is
	}
	return last[0] != '\n'
}

// Stat lets a queue see what kind of file it is.
func (f *File) Stat() (fs.FileInfo, error) { return f.file.Stat() }

// Write takes whole lines.
func (f *File) Write(lines []byte) (int, error) {
	if f.path != "" {
		f.followRotation()
	}
	if f.torn && !f.isEmpty() {
		if _, err := f.file.WriteString("\n"); err != nil {
			return 0, err
		}
	}
	n, err := f.file.Write(lines)
	f.torn = n > 0 && lines[n-1] != '\n'
	return n, err
}

func (f *File) isEmpty() bool {
	info, err := f.file.Stat()
	return err == nil && info.Mode().IsRegular() && info.Size() == 0
}

func (f *File) followRotation() {
	own, err := f.file.Stat()
	if err != nil {
		return
	}
	grace := createGrace
	if f.warned {
		grace = 0
	}
	var named fs.FileInfo
	err = timeout.Retry(context.Background(), grace, func() (again bool, err error) {
		named, err = os.Stat(f.path)
		return errors.Is(err, fs.ErrNotExist), err
	})
	if err == nil && os.SameFile(own, named) || errors.Is(err, fs.ErrPermission) { // then there is no telling
		return
	}
	// logrotate gives the new file its owner a moment after making it.
	var next *os.File
	err = timeout.Retry(context.Background(), grace, func() (again bool, err error) {
		next, err = openFile(f.path, unix.O_NONBLOCK) // a FIFO in its place must not hold up the log
		return errors.Is(err, fs.ErrPermission), err
	})
	if err == nil {
		_ = f.file.Close()
		f.file, f.torn = next, endsInMidLine(next)
	} else if !f.warned && f.Warn != nil {
		f.Warn(err)
	}
	f.warned = err != nil
}

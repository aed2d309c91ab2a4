package osutil

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// An Output is where a report goes. A plain file is replaced whole, and stays as it was if that fails.
// A pipe, a device, /dev/stdout, /dev/stderr and a /dev/fd/N that appends are streams, which are simply written.
type Output struct {
	// path is what the user gave, and target is where its symbolic links lead.
	path, target string
	// info is nil if the file does not exist yet. In that case folder describes the folder that will have it.
	info, folder fs.FileInfo
	// isDescriptor says that the path names an open file, as /dev/fd/3 does. Its owner would not see a replacement.
	isDescriptor bool
	stream       *os.File
}

// FindOutput checks that a report could be written to path. It creates nothing, changes nothing, and never waits for a pipe.
func FindOutput(path string) (o *Output, err error) {
	o = &Output{path: path, stream: ownStream(path)}
	if o.stream != nil {
		o.info, err = o.stream.Stat()
		return o, err
	}
	o.info, err = os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = o.checkNewFile()
	case err != nil:
	case o.info.IsDir():
		err = unix.EISDIR
	case o.info.Mode().IsRegular():
		err = o.checkExistingFile()
	}
	if err != nil {
		return nil, o.failure(err)
	}
	return o, nil
}

// ownStream returns a copy of the descriptor that path names, or nil. Opening such a path again would lose the shell's >>.
func ownStream(path string) *os.File {
	fd, isOwn := map[string]int{"/dev/stdout": 1, "/dev/stderr": 2}[path]
	if number, err := strconv.Atoi(strings.TrimPrefix(path, "/dev/fd/")); err == nil && filepath.IsAbs(path) {
		flags, err := unix.FcntlInt(uintptr(number), unix.F_GETFL, 0)
		fd, isOwn = number, err == nil && flags&unix.O_APPEND != 0
	}
	if !isOwn {
		return nil
	}
	fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(fd), path)
}

func (o *Output) checkNewFile() (err error) {
	if err := o.followLinks(); err != nil {
		return err
	}
	if o.folder, err = os.Stat(filepath.Dir(o.target)); err != nil {
		return err
	}
	draft, err := newDraft(o.target, newFileMode)
	if err != nil {
		return err
	}
	return draft.Cleanup()
}

// checkExistingFile refuses a read-only file, although a rename could replace it.
func (o *Output) checkExistingFile() error {
	file, err := os.OpenFile(o.path, os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	return errors.Join(file.Close(), o.followLinks())
}

// followLinks sets the target. Unlike filepath.EvalSymlinks, it also follows a link to a file that does not exist yet.
func (o *Output) followLinks() error {
	const maxLinks = 40 // the kernel's limit
	path := o.path
	for range maxLinks {
		folder, name := filepath.Split(path)
		folder, err := filepath.EvalSymlinks(folder + ".")
		if err != nil {
			return err
		}
		o.target, o.isDescriptor = filepath.Join(folder, name), isInProc(folder)
		link, notLink := os.Readlink(o.target)
		if notLink != nil || o.isDescriptor {
			return nil //nolint:nilerr // the last name is not a link
		}
		path = link
		if !filepath.IsAbs(link) {
			path = folder + "/" + link // filepath.Join would misread a ".." that follows a link
		}
	}
	return unix.ELOOP
}

func isInProc(folder string) bool {
	var system unix.Statfs_t
	return unix.Statfs(folder, &system) == nil && system.Type == unix.PROC_SUPER_MAGIC
}

// failure names the user's path, and not a temporary file.
func (o *Output) failure(err error) error {
	if code, ok := errors.AsType[unix.Errno](err); ok {
		return &fs.PathError{Op: "write", Path: o.path, Err: code}
	}
	return err
}

// IsStream reports whether the output is anything but a plain file.
func (o *Output) IsStream() bool {
	return o.stream != nil || o.info != nil && !o.info.Mode().IsRegular()
}

// Is reports whether the output is the given file, under any name.
func (o *Output) Is(file fs.FileInfo) bool { return os.SameFile(o.info, file) }

// Overwrites reports whether the output is the plain file at path, under any name.
func (o *Output) Overwrites(path string) bool { return IsPlainFileAt(path, o.info) }

// IsPlainFileAt reports whether path leads to the given file, and that file is a plain one. The file may be nil.
func IsPlainFileAt(path string, file fs.FileInfo) bool {
	found, err := os.Stat(path)
	return err == nil && found.Mode().IsRegular() && os.SameFile(found, file)
}

// CollidesWith reports whether two outputs lead to one file or pipe. A device, such as /dev/null, can take any number of reports.
func (o *Output) CollidesWith(other *Output) bool {
	if o.info == nil {
		return os.SameFile(o.folder, other.folder) && filepath.Base(o.target) == filepath.Base(other.target)
	}
	return o.info.Mode()&fs.ModeCharDevice == 0 && o.Is(other.info)
}

// Open opens a stream, which for a named pipe waits for its reader. It does nothing for a plain file. The caller must call Close.
func (o *Output) Open() (err error) {
	if o.IsStream() && o.stream == nil {
		o.stream, err = os.OpenFile(o.path, os.O_WRONLY, 0)
	}
	return err
}

// Write gives an open output the report that content writes. It may call content twice.
func (o *Output) Write(content func(io.Writer) error) error {
	switch {
	case o.IsStream():
		return content(o.stream)
	case o.isDescriptor:
		return o.failure(overwrite(o.target, content))
	}
	return o.failure(replace(o.target, content))
}

// Close closes what Open has opened.
func (o *Output) Close() error {
	if o.stream == nil {
		return nil
	}
	return o.stream.Close()
}

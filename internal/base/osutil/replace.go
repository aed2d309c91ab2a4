package osutil

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
)

// newFileMode is reduced by the umask.
const newFileMode = 0o666

// replace gives the plain file at path new content, and keeps its owner and its permissions.
func replace(path string, content func(io.Writer) error) error {
	var old unix.Stat_t
	if err := unix.Stat(path, &old); errors.Is(err, fs.ErrNotExist) {
		return replaceByRename(path, nil, content)
	} else if err != nil {
		return err
	}
	err := replaceByRename(path, &old, content)
	switch errno.Of(err) {
	// The folder cannot be written, the file is a mount point, or this user cannot give a new file the same owner.
	case unix.EACCES, unix.EROFS, unix.EBUSY, unix.EPERM, unix.EINVAL:
		return overwrite(path, content)
	}
	return err
}

// replaceByRename takes a nil old for a file that does not exist.
func replaceByRename(path string, old *unix.Stat_t, content func(io.Writer) error) error {
	mode := fs.FileMode(newFileMode)
	if old != nil {
		mode = 0o600 // until it has the old file's permissions
	}
	draft, err := newDraft(path, mode)
	if err != nil {
		return err
	}
	defer func() { _ = draft.Cleanup() }()
	if old != nil {
		if err := copyAccess(int(draft.Fd()), path, old); err != nil {
			return err
		}
	}
	if err := content(draft); err != nil {
		return err
	}
	return draft.CloseAtomicallyReplace()
}

// copyAccess gives an open file the owner, the mode and the access control list of the file at path.
func copyAccess(fd int, path string, old *unix.Stat_t) error {
	if err := unix.Fchown(fd, int(old.Uid), int(old.Gid)); err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	if err := unix.Fchmod(fd, old.Mode&uint32(fs.ModePerm)); err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	const aclName, maxACL = "system.posix_acl_access", 64 << 10
	acl := make([]byte, maxACL)
	if size, err := unix.Getxattr(path, aclName, acl); err == nil {
		return unix.Fsetxattr(fd, aclName, acl[:size], 0)
	}
	_ = unix.Fremovexattr(fd, aclName) // the new file may have inherited a list from its folder
	return nil
}

// overwrite is for a file that no rename can replace. It first writes the part that makes the file longer,
// so that a full disk is found while the old content is still whole.
func overwrite(path string, content func(io.Writer) error) (err error) {
	var buffer bytes.Buffer
	if err := content(&buffer); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, file.Close()) }()
	// Both ends of a test may write one file. Not every file system has locks.
	_ = timeout.Retry(context.Background(), time.Second, func() (bool, error) {
		return errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK), nil
	})
	oldSize, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	text := buffer.Bytes()
	overlap := min(oldSize, int64(len(text)))
	_, err = file.Write(text[overlap:])
	if err = cmp.Or(err, file.Sync()); err != nil { // NFS reports a full disk only at the sync
		_ = file.Truncate(oldSize)
		return err
	}
	if _, err := file.WriteAt(text[:overlap], 0); err != nil {
		return err
	}
	return file.Truncate(int64(len(text)))
}

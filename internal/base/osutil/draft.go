package osutil

import (
	"crypto/rand"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// A draft is a new file that takes the place of another once it is complete. Its methods are those of [renameio.PendingFile].
type draft interface {
	io.Writer
	Fd() uintptr
	CloseAtomicallyReplace() error
	Cleanup() error
}

// newDraft prefers a file with no name, of which even a killed process leaves nothing behind.
// Some file systems, such as NFS, have no such files. There the draft is a hidden file in the same folder.
func newDraft(path string, mode fs.FileMode) (draft, error) {
	folder := filepath.Dir(path)
	if file, err := os.OpenFile(folder, os.O_WRONLY|unix.O_TMPFILE, mode); err == nil {
		return unnamedDraft{File: file, path: path}, nil
	}
	return renameio.NewPendingFile(path, renameio.WithTempDir(folder), renameio.WithPermissions(mode))
}

type unnamedDraft struct {
	*os.File
	path string
}

func (d unnamedDraft) CloseAtomicallyReplace() error {
	if err := d.Sync(); err != nil {
		return err
	}
	// A link cannot replace a file, so the draft has a name of its own between these two system calls.
	name := filepath.Join(filepath.Dir(d.path), ".krpingd-"+rand.Text())
	if err := unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", d.Fd()), unix.AT_FDCWD, name, unix.AT_SYMLINK_FOLLOW); err != nil {
		return err
	}
	if err := os.Rename(name, d.path); err != nil {
		_ = os.Remove(name)
		return err
	}
	return d.Close()
}

func (d unnamedDraft) Cleanup() error { return d.Close() }

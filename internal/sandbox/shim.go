package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

// A shim stands in for /proc, to which nothing can be added and on which nothing can be overlaid.
// It is a folder of links that are made on demand: into the real one, and into the tree. A link
// also gives each open of krping an inode of its own, which a bind mount would not.
type shim struct {
	fs.Inode
	real  string
	added map[string]string
}

var _ interface {
	fs.NodeGetattrer
	fs.NodeLookuper
	fs.NodeReaddirer
} = (*shim)(nil)

// mountShim serves the shim for as long as the process lives.
func mountShim(work workDir, tree string) error {
	root := &shim{real: work.realProc(), added: map[string]string{
		"krping": filepath.Join(tree, "krping"), "kmsg": filepath.Join(tree, "kmsg"), filepath.Base(TreeInside): tree,
	}}
	_, err := fs.Mount(work.shimProc(), root, &fs.Options{MountOptions: fuse.MountOptions{
		Name: "krpingd-proc", FsName: "proc", AllowOther: true, DirectMountStrict: true,
		DisableXAttrs: true, DisableReadDirPlus: true, DisableSplice: true, Logger: log.New(io.Discard, "", 0),
	}})
	if err != nil {
		return fmt.Errorf("cannot mount the stand-in for /proc, which needs a /dev/fuse that this user may open: %w", err)
	}
	osutil.KeepFUSEFromChildren()
	return nil
}

func (*shim) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	out.Mode, out.Nlink = 0o555, 1
	return 0
}

func (s *shim) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	target, added := s.added[name]
	if !added {
		target = filepath.Join(s.real, name)
		if _, err := os.Lstat(target); err != nil {
			return nil, fs.ToErrno(err)
		}
	}
	if caller, _ := fuse.FromContext(ctx); name == "self" {
		status, _ := os.ReadFile(fmt.Sprintf("%s/%d/status", s.real, caller.Pid))
		if _, rest, found := strings.Cut(string(status), "\nTgid:\t"); found {
			target, _, _ = strings.Cut(rest, "\n")
		}
	}
	link := &fs.MemSymlink{Data: []byte(target), Attr: fuse.Attr{Mode: 0o777, Nlink: 1, Size: uint64(len(target))}}
	out.Attr = link.Attr
	return s.NewInode(ctx, link, fs.StableAttr{Mode: fuse.S_IFLNK}), 0
}

// Readdir calls a process a directory, as ps and top expect.
func (s *shim) Readdir(context.Context) (fs.DirStream, syscall.Errno) {
	found, err := os.ReadDir(s.real)
	if err != nil {
		return nil, fs.ToErrno(err)
	}
	var entries []fuse.DirEntry
	for _, entry := range found {
		if _, added := s.added[entry.Name()]; added {
			continue
		}
		mode := uint32(fuse.S_IFLNK)
		if entry.IsDir() {
			mode = fuse.S_IFDIR
		}
		entries = append(entries, fuse.DirEntry{Name: entry.Name(), Mode: mode})
	}
	for name := range s.added {
		entries = append(entries, fuse.DirEntry{Name: name, Mode: fuse.S_IFLNK})
	}
	slices.SortFunc(entries, func(a, b fuse.DirEntry) int { // which puts process IDs in order
		return cmp.Or(cmp.Compare(len(a.Name), len(b.Name)), cmp.Compare(a.Name, b.Name))
	})
	return fs.NewListDirStream(entries), 0
}

package procfs

import (
	"context"
	"hash/maphash"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
)

// node is what all kinds of inode share.
type node struct {
	fs.Inode
	server *Server
	path   string
}

func (n *node) describe(out *fuse.Attr, permissions uint32, size int64) {
	if n.server.hasGroup {
		permissions &^= 0o007
	}
	out.Mode, out.Nlink, out.Size, out.Owner = permissions, 1, uint64(size), n.server.owner
	out.SetTimes(&n.server.mounted, &n.server.mounted, &n.server.mounted)
}

type dirNode struct {
	node
	dir        Dir
	parentIno  uint64
	generation *generation
}

var _ interface {
	fs.NodeGetattrer
	fs.NodeLookuper
	fs.NodeReaddirer
	fs.NodeCreater
	fs.NodeUnlinker
	fs.NodeRmdirer
} = (*dirNode)(nil)

func (d *dirNode) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	d.describe(&out.Attr, 0o555, 0)
	return 0
}

// inodeNumber is the same for every lookup of a path, or cp would think the file replaced.
func (d *dirNode) inodeNumber(name string) uint64 {
	return maphash.String(d.server.seed, d.path+"/"+name)>>2 + 2
}

func (d *dirNode) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	entry := d.dir.Lookup(name)
	if entry == nil {
		return nil, syscall.ENOENT
	}
	// A new generation makes a new kernel inode, with a lock of its own.
	id := fs.StableAttr{Mode: entry.fileType(), Ino: d.inodeNumber(name), Gen: d.server.generation.Add(1)}
	path, generation := d.path+"/"+name, d.recordLookup(name, entry)
	var child interface {
		fs.InodeEmbedder
		fs.NodeGetattrer
	}
	switch entry := entry.(type) {
	case Dir:
		id.Gen = generation.number
		child = &dirNode{node: node{server: d.server, path: path}, dir: entry, parentIno: d.StableAttr().Ino, generation: generation}
	case File:
		child = &fileNode{node: node{server: d.server}, file: entry}
	case Link:
		child = &linkNode{node: node{server: d.server}, target: entry}
	default:
		return nil, syscall.EIO
	}
	var attr fuse.AttrOut
	code := child.Getattr(ctx, nil, &attr)
	out.Attr = attr.Attr
	return d.NewInode(ctx, child, id), code
}

func (d *dirNode) Readdir(context.Context) (fs.DirStream, syscall.Errno) {
	entries := []fuse.DirEntry{{Name: ".", Mode: fuse.S_IFDIR, Ino: d.StableAttr().Ino}, {Name: "..", Mode: fuse.S_IFDIR, Ino: d.parentIno}}
	for _, name := range d.dir.List() {
		if entry := d.dir.Lookup(name); entry != nil {
			entries = append(entries, fuse.DirEntry{Name: name, Mode: entry.fileType(), Ino: d.inodeNumber(name)})
		}
	}
	return fs.NewListDirStream(entries), 0
}

// Create answers as /proc does, so that an echo into a misspelt name fails.
func (*dirNode) Create(context.Context, string, uint32, uint32, *fuse.EntryOut) (*fs.Inode, fs.FileHandle, uint32, syscall.Errno) {
	return nil, nil, 0, syscall.ENOENT
}

func (*dirNode) Unlink(context.Context, string) syscall.Errno { return syscall.EPERM }
func (*dirNode) Rmdir(context.Context, string) syscall.Errno  { return syscall.EPERM }

type linkNode struct {
	node
	target Link
}

var _ fs.NodeReadlinker = (*linkNode)(nil)

func (l *linkNode) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	l.describe(&out.Attr, 0o777, int64(len(l.target)))
	return 0
}

func (l *linkNode) Readlink(context.Context) ([]byte, syscall.Errno) { return []byte(l.target), 0 }

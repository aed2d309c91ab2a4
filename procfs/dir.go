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

func (d *dirNode) Getattr(ctx context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	d.server.walkers.enter(ctx)
	d.attributes(&out.Attr)
	return 0
}

func (d *dirNode) attributes(out *fuse.Attr) { d.describe(out, 0o555, 0) }

// inodeNumber is the same for every lookup of a path, or cp would think the file replaced.
func (d *dirNode) inodeNumber(name string) uint64 {
	return maphash.String(d.server.seed, d.path+"/"+name)>>2 + 2
}

func (d *dirNode) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	d.server.walkers.step(ctx)
	entry := d.dir.Lookup(name)
	if entry == nil {
		d.server.walkers.leave(ctx)
		return nil, syscall.ENOENT
	}
	// A new generation makes a new kernel inode, with a lock of its own.
	id := fs.StableAttr{Mode: entry.fileType(), Ino: d.inodeNumber(name), Gen: d.server.generation.Add(1)}
	path, generation := d.path+"/"+name, d.recordLookup(name, entry)
	var child interface {
		fs.InodeEmbedder
		attributes(*fuse.Attr)
	}
	switch entry := entry.(type) {
	case Dir:
		id.Gen = generation.number
		child = &dirNode{node: node{server: d.server, path: path}, dir: entry, parentIno: d.StableAttr().Ino, generation: generation}
	case File:
		child = &fileNode{node: node{server: d.server, path: path}, file: entry}
	case Stream:
		child = &streamNode{node: node{server: d.server}, serve: entry}
	case Link:
		child = &linkNode{node: node{server: d.server}, target: func(int) string { return string(entry) }, size: len(entry)}
	case UserLink:
		child = &linkNode{node: node{server: d.server}, target: entry}
	default:
		return nil, syscall.EIO
	}
	child.attributes(&out.Attr)
	return d.NewInode(ctx, child, id), 0
}

// Create answers as /proc does, so that an echo into a misspelt name fails.
func (*dirNode) Create(context.Context, string, uint32, uint32, *fuse.EntryOut) (*fs.Inode, fs.FileHandle, uint32, syscall.Errno) {
	return nil, nil, 0, syscall.ENOENT
}

func (*dirNode) Unlink(context.Context, string) syscall.Errno { return syscall.EPERM }
func (*dirNode) Rmdir(context.Context, string) syscall.Errno  { return syscall.EPERM }

type linkNode struct {
	node
	target UserLink
	// size is 0 if the target varies, as in /proc.
	size int
}

var _ fs.NodeReadlinker = (*linkNode)(nil)

func (l *linkNode) Getattr(ctx context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	l.server.walkers.leave(ctx)
	l.attributes(&out.Attr)
	return 0
}

func (l *linkNode) attributes(out *fuse.Attr) { l.describe(out, 0o777, int64(l.size)) }

// Readlink chooses the target, and Lookup does not, because users who look a name up at once can share one inode.
func (l *linkNode) Readlink(ctx context.Context) ([]byte, syscall.Errno) {
	l.server.walkers.leave(ctx)
	caller, _ := fuse.FromContext(ctx)
	return []byte(l.target(int(caller.Uid))), 0
}

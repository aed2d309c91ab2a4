package procfs

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// writersSize is what a file open for writing claims as its size. The kernel lets writes on one
// descriptor overlap only if they do not extend the file.
const writersSize = 1 << 40

// A fileNode is one lookup of a File, and so as a rule one open of it.
type fileNode struct {
	node
	file   File
	opened atomic.Pointer[handle]
}

var _ interface {
	fs.NodeGetattrer
	fs.NodeSetattrer
	fs.NodeOpener
} = (*fileNode)(nil)

func (f File) readable() bool { return f.Snapshot != nil || f.Follow != nil }

func (n *fileNode) Getattr(ctx context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	n.server.walkers.leave(ctx)
	n.attributes(&out.Attr)
	return 0
}

func (n *fileNode) attributes(out *fuse.Attr) {
	var permissions uint32
	if n.file.readable() {
		permissions |= 0o444
	}
	if n.file.Write != nil {
		permissions |= 0o200
	}
	if n.file.Write != nil && n.file.Shared && n.server.hasGroup {
		permissions |= 0o020
	}
	var size int64
	if h := n.opened.Load(); h != nil {
		size = h.size()
	} else if n.file.Follow != nil {
		size = n.file.Follow().Size()
	}
	n.describe(out, permissions, size)
}

// Setattr ignores the size and the times, which is how O_TRUNC arrives.
func (n *fileNode) Setattr(ctx context.Context, h fs.FileHandle, in *fuse.SetAttrIn, out *fuse.AttrOut) syscall.Errno {
	if in.Valid&(fuse.FATTR_MODE|fuse.FATTR_UID|fuse.FATTR_GID) != 0 {
		return syscall.EPERM
	}
	return n.Getattr(ctx, h, out)
}

func (n *fileNode) Open(ctx context.Context, flags uint32) (fs.FileHandle, uint32, syscall.Errno) {
	reads, writes := flags&syscall.O_ACCMODE != syscall.O_WRONLY, flags&syscall.O_ACCMODE != syscall.O_RDONLY
	if reads && !n.file.readable() || writes && n.file.Write == nil {
		return nil, 0, syscall.EACCES // the mode bits do not stop root
	}
	// The opener counts, and not the writer, who could be a setuid program that was handed the file.
	caller, _ := fuse.FromContext(ctx)
	h := &handle{server: n.server, file: n.file, path: n.path, opener: int(caller.Uid)}
	var openFlags uint32 = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_NOFLUSH
	switch {
	case !reads:
		openFlags |= fuse.FOPEN_STREAM | fuse.FOPEN_PARALLEL_DIRECT_WRITES
		if flags&syscall.O_APPEND == 0 { // an append at that size would break ulimit -f
			h.claimedSize = writersSize
			n.announceSize(writersSize, 0)
		}
	case !writes:
		h.refresh()
		var last [1]byte
		if size := h.content.Size(); size > 0 {
			_, _ = h.content.ReadAt(last[:], size-1)
			n.announceSize(size, last[0]) // or sendfile, and so BusyBox cat, would get nothing
		}
	}
	n.opened.Store(h)
	return h, openFlags, 0
}

// announceSize stores the last byte in the kernel's cache, which is the only way to tell it the
// size at once.
func (n *fileNode) announceSize(size int64, last byte) {
	_ = n.WriteCache(size-1, []byte{last}) // plain reads and writes work without it
}

// A handle is an open file.
type handle struct {
	server      *Server
	file        File
	path        string
	opener      int
	claimedSize int64

	mu      sync.Mutex
	content Growing
	wasRead bool
	commands
}

var _ interface {
	fs.FileReader
	fs.FileWriter
	fs.FileFsyncer
	fs.FileReleaser
} = (*handle)(nil)

func (h *handle) refresh() {
	if h.file.Follow != nil {
		h.content = h.file.Follow()
		return
	}
	h.releaseSnapshot()
	h.content = h.server.snapshots.take(h.path, h.file.Snapshot)
}

func (h *handle) releaseSnapshot() {
	if s, ok := h.content.(*snapshot); ok {
		s.release()
	}
}

func (h *handle) size() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.content == nil {
		return h.claimedSize
	}
	return h.content.Size()
}

func (h *handle) Read(_ context.Context, into []byte, offset int64) (fuse.ReadResult, syscall.Errno) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.content == nil || offset == 0 && h.wasRead && h.file.Follow == nil {
		h.refresh()
	}
	// tail reads a file backwards, so coming to offset 0 does not always mean starting again.
	h.wasRead = h.wasRead || offset == 0
	n, err := h.content.ReadAt(into, offset)
	if offset == 0 && errors.Is(err, syscall.ESTALE) {
		h.refresh()
		n, err = h.content.ReadAt(into, offset)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, errno.Of(err)
	}
	return fuse.ReadResultData(into[:n]), 0
}

func (*handle) Fsync(context.Context, uint32) syscall.Errno { return 0 }

func (h *handle) Release(context.Context) syscall.Errno {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.releaseSnapshot()
	if start := strings.TrimSpace(h.splitter.carried); start != "" && h.server.beginWrite() {
		defer h.server.writes.Done()
		_ = h.refuse(h.file.Cut, start) // nobody hears how a release went
	}
	return 0
}

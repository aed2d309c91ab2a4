package procfs

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// A Stream is a file that works like a socket. It must be opened for both reading and writing, and each open is a
// connection that the function serves on a goroutine of its own. The members of [Options.Group] may open it too.
// [Writer] tells from ctx who did. ctx ends when the file is closed, or the tree is unmounted.
type Stream func(ctx context.Context, conn io.ReadWriteCloser)

func (Stream) fileType() uint32 { return syscall.S_IFREG }

type streamNode struct {
	node
	serve Stream
}

var _ interface {
	fs.NodeGetattrer
	fs.NodeOpener
} = (*streamNode)(nil)

func (n *streamNode) Getattr(ctx context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	n.server.walkers.leave(ctx)
	n.attributes(&out.Attr)
	return 0
}

func (n *streamNode) attributes(out *fuse.Attr) {
	permissions := uint32(0o600)
	if n.server.hasGroup {
		permissions |= 0o060
	}
	n.describe(out, permissions, 0)
}

func (n *streamNode) Open(request context.Context, flags uint32) (fs.FileHandle, uint32, syscall.Errno) {
	if flags&syscall.O_ACCMODE != syscall.O_RDWR {
		return nil, 0, syscall.EACCES
	}
	if !n.server.beginWrite() {
		return nil, 0, syscall.ESHUTDOWN
	}
	caller, _ := fuse.FromContext(request)
	ctx, cancel := context.WithCancel(context.WithValue(n.server.serving, writerKey{}, int(caller.Uid)))
	toServer, toOpener := make(chan []byte), make(chan []byte)
	served := &pipeEnd{in: toServer, out: toOpener, closed: ctx.Done(), end: cancel}
	go func() {
		defer n.server.writes.Done()
		defer cancel()
		_ = errno.Catch(func() error { // After a panic the opener sees the end of the stream.
			n.serve(ctx, served)
			return nil
		})
	}()
	opened := streamHandle{&pipeEnd{in: toOpener, out: toServer, closed: ctx.Done(), end: cancel}}
	return opened, fuse.FOPEN_DIRECT_IO | fuse.FOPEN_NOFLUSH | fuse.FOPEN_STREAM, 0
}

// A pipeEnd is one end of a connection that has no buffer. Unlike those of net.Pipe, each of its waits can be interrupted.
type pipeEnd struct {
	in     <-chan []byte
	out    chan<- []byte
	closed <-chan struct{}
	end    context.CancelFunc

	mu     sync.Mutex
	unread []byte
}

func (p *pipeEnd) Read(into []byte) (int, error)  { return p.read(nil, into) }
func (p *pipeEnd) Write(data []byte) (int, error) { return p.write(nil, data) }

func (p *pipeEnd) Close() error {
	p.end()
	return nil
}

func (p *pipeEnd) read(interrupted <-chan struct{}, into []byte) (int, error) {
	n := p.takeUnread(into, nil)
	if n > 0 {
		return n, nil
	}
	select {
	case data := <-p.in:
		return p.takeUnread(into, data), nil
	case <-p.closed:
		return 0, io.EOF
	case <-interrupted:
		return 0, syscall.EINTR
	}
}

func (p *pipeEnd) takeUnread(into, arrived []byte) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unread = append(p.unread, arrived...)
	n := copy(into, p.unread)
	p.unread = p.unread[n:]
	return n
}

func (p *pipeEnd) write(interrupted <-chan struct{}, data []byte) (int, error) {
	select {
	case p.out <- slices.Clone(data):
		return len(data), nil
	case <-p.closed:
		return 0, syscall.ECONNRESET
	case <-interrupted:
		return 0, syscall.EINTR
	}
}

// A streamHandle is the opener's end. A signal interrupts its waits, so that the opener can always be killed.
type streamHandle struct{ pipe *pipeEnd }

var _ interface {
	fs.FileReader
	fs.FileWriter
	fs.FileReleaser
} = streamHandle{}

func (h streamHandle) Read(request context.Context, into []byte, _ int64) (fuse.ReadResult, syscall.Errno) {
	n, err := h.pipe.read(request.Done(), into)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, errno.Of(err)
	}
	return fuse.ReadResultData(into[:n]), 0
}

func (h streamHandle) Write(request context.Context, data []byte, _ int64) (uint32, syscall.Errno) {
	n, err := h.pipe.write(request.Done(), data)
	if err != nil {
		return 0, errno.Of(err)
	}
	return uint32(n), 0
}

func (h streamHandle) Release(context.Context) syscall.Errno {
	h.pipe.end()
	return 0
}

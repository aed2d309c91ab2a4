package procfs

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// repeatWindow is how long a handle remembers a failed write. Buffered Python repeats one when it
// closes the file, which would run the command twice.
const repeatWindow = time.Second

// noRetryFS gives EBUSY for EAGAIN to a non-blocking writer, such as any Go program, which would
// otherwise wait for ever to try again.
type noRetryFS struct{ fuse.RawFileSystem }

func (f noRetryFS) Writev(cancel <-chan struct{}, in *fuse.WriteIn, data [][]byte) (uint32, fuse.Status) {
	n, status := f.RawFileSystem.Writev(cancel, in, data)
	if status == fuse.EAGAIN && in.Flags&syscall.O_NONBLOCK != 0 {
		status = fuse.EBUSY
	}
	return n, status
}

// commands is what a handle remembers between writes.
type commands struct {
	splitter splitter

	failed     string
	failedWith syscall.Errno
	failedAt   time.Time
}

func (h *handle) Write(request context.Context, data []byte, _ int64) (uint32, syscall.Errno) {
	h.mu.Lock()
	code := h.rejectRepeat(data)
	before := h.splitter
	after := before
	script := after.split(data)
	if code == 0 {
		h.splitter = splitter{begun: after.begun} // for others who write to this descriptor meanwhile
	}
	h.mu.Unlock()
	if code != 0 {
		return 0, code
	}

	code = h.server.runInterruptible(request, func(ctx context.Context) syscall.Errno { return h.run(ctx, script) })
	h.mu.Lock()
	defer h.mu.Unlock()
	if code == syscall.EINTR { // which asks for a repeat
		h.splitter = before
		return 0, code
	}
	after.settle(script, code)
	if after.isMidWrite() {
		h.splitter = after
	}
	if code != 0 {
		h.failed, h.failedWith, h.failedAt = string(data), code, time.Now()
		return 0, code
	}
	return uint32(len(data)), 0
}

// rejectRepeat refuses a write that only repeats one that failed.
func (c *commands) rejectRepeat(data []byte) syscall.Errno {
	if string(data) == c.failed && time.Since(c.failedAt) < repeatWindow {
		return c.failedWith
	}
	return 0
}

// run succeeds only if every line ran.
func (h *handle) run(ctx context.Context, s script) syscall.Errno {
	ctx = context.WithValue(ctx, writerKey{}, h.opener)
	for i, line := range s.lines {
		err, ranAll := context.Cause(ctx), false
		if err == nil {
			err = errno.Catch(func() error { return h.file.Write(ctx, line) })
			ranAll = i == len(s.lines)-1
		}
		switch {
		case errors.Is(err, ErrSignaled) && ranAll:
		case errors.Is(err, ErrSignaled):
			return syscall.ECANCELED
		case err != nil:
			return errno.Of(err)
		}
	}
	switch {
	case s.tooLong != "":
		return h.refuse(h.file.TooLong, s.tooLong)
	case s.cut != "":
		return h.refuse(h.file.Cut, s.cut)
	case s.continues:
		return syscall.E2BIG
	}
	return 0
}

// refuse gives the start of a line that will not run to tell, which may be nil.
func (h *handle) refuse(tell func(context.Context, string), start string) syscall.Errno {
	return errno.Of(errno.Catch(func() error {
		if tell != nil {
			tell(context.WithValue(h.server.serving, writerKey{}, h.opener), start)
		}
		return syscall.E2BIG
	}))
}

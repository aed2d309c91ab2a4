package procfs

import (
	"context"
	"errors"
	"strings"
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
	// inLongLine says that the next write continues a line that was refused.
	inLongLine bool

	failed     string
	failedWith syscall.Errno
	failedAt   time.Time
}

func (h *handle) Write(request context.Context, data []byte, _ int64) (uint32, syscall.Errno) {
	text := string(data)
	code := h.rejectRepeat(text)
	if code != 0 {
		return 0, code
	}
	if len(text) >= MaxCommand {
		code = syscall.E2BIG
		if h.file.TooLong != nil {
			h.file.TooLong(context.WithValue(h.server.serving, writerKey{}, h.opener), text[:MaxCommand])
		}
	} else {
		code = h.server.runInterruptible(request, func(ctx context.Context) syscall.Errno { return h.runLines(ctx, text) })
	}
	switch code {
	case 0:
		return uint32(len(data)), 0
	case syscall.EINTR: // which asks for a repeat
		return 0, code
	default:
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failed, h.failedWith, h.failedAt = text, code, time.Now()
	return 0, code
}

// rejectRepeat refuses a write that only repeats, or continues, one that failed.
func (h *handle) rejectRepeat(text string) syscall.Errno {
	h.mu.Lock()
	defer h.mu.Unlock()
	continues := h.inLongLine
	h.inLongLine = (continues || len(text) >= MaxCommand) && !strings.HasSuffix(text, "\n")
	switch {
	case continues:
		return syscall.E2BIG
	case text == h.failed && time.Since(h.failedAt) < repeatWindow:
		return h.failedWith
	}
	return 0
}

// runLines succeeds only if every line ran.
func (h *handle) runLines(ctx context.Context, text string) syscall.Errno {
	ctx = context.WithValue(ctx, writerKey{}, h.opener)
	// A write of nothing but white space is one empty command, which the file may want to refuse.
	lines := strings.Split(strings.TrimSpace(text), "\n")
	for i, line := range lines {
		line = strings.TrimSpace(line)
		if line == "" && i > 0 {
			continue
		}
		err, ranAll := context.Cause(ctx), false
		if err == nil {
			err = errno.Catch(func() error { return h.file.Write(ctx, line) })
			ranAll = i == len(lines)-1
		}
		switch {
		case errors.Is(err, ErrSignaled) && ranAll:
			return 0
		case errors.Is(err, ErrSignaled):
			return syscall.ECANCELED
		case err != nil:
			return errno.Of(err)
		}
	}
	return 0
}

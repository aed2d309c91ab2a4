package inet

// A new child process has a copy of every descriptor until it has started its program. A socket that is closed in that moment
// keeps its port a little longer. In a daemon that runs fabric, the next test on that port would then fail with EADDRINUSE.

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/timeout"
)

// childStartsWithin is how long a busy machine may take to start a child's program.
const childStartsWithin = time.Second

var lastChild atomic.Pointer[time.Time]

// NoteChild must be called just before a child is started, in a process that may run tests meanwhile.
func NoteChild() { lastChild.Store(new(time.Now())) }

// Bind calls open, which binds a socket. If the port is in use and a child may be the cause, it tries again for up to a second.
func Bind[Socket any](ctx context.Context, open func() (Socket, error)) (socket Socket, err error) {
	err = timeout.Retry(ctx, childStartsWithin, func() (bool, error) {
		socket, err = open()
		started := lastChild.Load()
		return errors.Is(err, unix.EADDRINUSE) && started != nil && time.Since(*started) < childStartsWithin, err
	})
	return socket, err
}

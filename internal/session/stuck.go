package session

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/session/guard"
)

// A call into a driver cannot be cancelled, and a driver under test may never return. So a session
// that is stuck gets its verdict without its job, which keeps what it holds until it comes back.

// Watch abandons the session if a call to its device outlasts ctx by [Limits.StuckTimeout]. doing names
// the call, as in "closing a QP".
func (s *Session) Watch(ctx context.Context, doing string) (returned func()) {
	limit := s.table.limits.StuckTimeout
	return timeout.AfterOverrun(ctx, limit, func() {
		s.end(guard.ErrStuck(limit, doing))
	})
}

// watchStop covers what Watch does not. It waits longer, because Watch can say more.
func (s *Session) watchStop(ctx context.Context) (returned func()) {
	limit := 3 * s.table.limits.StuckTimeout
	return timeout.AfterOverrun(ctx, limit, func() {
		s.end(errno.Errorf(unix.ETIMEDOUT, "the test is still stuck %v after it was stopped, so it is abandoned: see the kernel's log", limit))
	})
}

package fault

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

var errLost = errno.New(unix.ETIMEDOUT, "the peer left, and the disconnect event never came")

// Watch returns the context for the test. A test that is owed nothing cannot notice a lost disconnect,
// so this ends a second after its timeout would have, as a transport's keepalive does. 0 is forever.
func (in *Injector) Watch(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if in == nil || in.fault.Kind != LoseDisconnect || timeout == 0 {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	keepalive := time.AfterFunc(timeout, func() { cancel(errLost) })
	keepalive.Stop()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.onLoss = func() { keepalive.Reset(timeout + time.Second) }
	return ctx, func() {
		keepalive.Stop()
		cancel(nil)
	}
}

func (in *Injector) noteLoss() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.lost.Swap(true) && in.onLoss != nil {
		in.onLoss()
	}
}

package fault

import (
	"context"
	"fmt"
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

// Verdict returns the result of a test with a note of the fault. A test that passed because its fault
// never happened gets an EINVAL, or a harness would seem to have coped with it.
func (in *Injector) Verdict(result error) error {
	if in == nil {
		return result
	}
	happened := in.happened.Load()
	if happened && in.server != nil {
		in.server.happened.Store(true)
	}
	if result == nil && in.lost.Load() {
		result = errLost
	}
	switch {
	case result == nil && !happened:
		return errno.Errorf(unix.EINVAL, "the fault %v never happened: the test ended first, or this end has no such step", in.fault)
	case result != nil && happened && (!in.standing || in.fault.Kind == NoDevice): // else a client's error has the note
		return fmt.Errorf("%w [after the injected fault %v]", result, in.fault)
	}
	return result
}

// Package timeout has waits that are bounded, and that can be cancelled.
package timeout

import (
	"context"
	"math/rand/v2"
	"time"
)

// Limited returns ctx, made to end with cause after limit unless that is 0.
func Limited(ctx context.Context, limit time.Duration, cause error) (context.Context, context.CancelFunc) {
	if limit == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, limit, cause)
}

// Sleep returns nil after d, or the cause of ctx if that ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Retry calls try until it asks for no more, or wait has passed, and returns its last error. The
// pause between tries doubles from 2 ms to 200 ms.
func Retry(ctx context.Context, wait time.Duration, try func() (again bool, err error)) error {
	giveUp := time.Now().Add(wait)
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		again, err := try()
		left := time.Until(giveUp)
		if !again || left <= 0 {
			return err
		}
		if err := Sleep(ctx, min(pause, left)); err != nil {
			return err
		}
	}
}

// Jitter returns a random time from a half to one and a half times d, so that hosts that start together do not stay together.
func Jitter(d time.Duration) time.Duration { return d/2 + rand.N(d) }

// AfterOverrun calls act once limit has passed since the end of ctx, unless cancel comes first.
func AfterOverrun(ctx context.Context, limit time.Duration, act func()) (cancel func()) {
	cancelled := make(chan struct{})
	detach := context.AfterFunc(ctx, func() {
		const parts = 4 // A process that is suspended loses only one part.
		for range parts {
			select {
			case <-cancelled:
				return
			case <-time.After(limit / parts):
			}
		}
		act()
	})
	return func() {
		detach()
		close(cancelled)
	}
}

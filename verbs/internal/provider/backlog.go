package provider

import (
	"context"
	"sync"
)

// A Backlog is the requests that wait for a listener's Next. When it is full it refuses the newest.
type Backlog[Request any] struct {
	requests chan Request
	open     context.Context
	end      context.CancelCauseFunc

	mu     sync.Mutex
	closed bool
}

// NewBacklog returns a backlog of so many requests, which fails when life ends.
func NewBacklog[Request any](life context.Context, size int) *Backlog[Request] {
	b := &Backlog[Request]{requests: make(chan Request, size)}
	b.open, b.end = context.WithCancelCause(life)
	return b
}

// Context ends when the backlog fails or is closed.
func (b *Backlog[Request]) Context() context.Context { return b.open }

// Offer queues a request, and reports false if the caller must refuse it. It never waits.
func (b *Backlog[Request]) Offer(r Request) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed || len(b.requests) == cap(b.requests) {
		return false
	}
	b.requests <- r
	return true
}

// Next waits for the oldest request, until ctx ends or the backlog fails or is closed.
func (b *Backlog[Request]) Next(ctx context.Context) (r Request, err error) {
	select {
	case r = <-b.requests:
		return r, nil
	case <-b.open.Done():
		return r, context.Cause(b.open)
	case <-ctx.Done():
		return r, context.Cause(ctx)
	}
}

// Fail makes Next give cause. The backlog must still be closed.
func (b *Backlog[Request]) Fail(cause error) { b.end(cause) }

// Close returns the requests that still wait, for the caller to refuse. A second call gives an error.
func (b *Backlog[Request]) Close() (waiting []Request, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil, ErrListenerClosed
	}
	b.closed = true
	b.end(ErrListenerClosed)
	for {
		select {
		case r := <-b.requests:
			waiting = append(waiting, r)
		default:
			return waiting, nil
		}
	}
}

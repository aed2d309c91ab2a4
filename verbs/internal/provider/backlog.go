package provider

import (
	"context"
	"sync"
)

// A Backlog is the requests that wait for a listener's Next. When it is full it refuses the newest.
type Backlog[Request any] struct {
	// queued has a token for each request. Room for the requests themselves would cost every idle listener 32 KiB.
	queued chan struct{}
	open   context.Context
	end    context.CancelCauseFunc

	mu       sync.Mutex
	requests []Request
	closed   bool
}

// NewBacklog returns a backlog of so many requests, which fails when life ends.
func NewBacklog[Request any](life context.Context, size int) *Backlog[Request] {
	b := &Backlog[Request]{queued: make(chan struct{}, size)}
	b.open, b.end = context.WithCancelCause(life)
	return b
}

// Context ends when the backlog fails or is closed.
func (b *Backlog[Request]) Context() context.Context { return b.open }

// Offer queues a request, and reports false if the caller must refuse it. It never waits.
func (b *Backlog[Request]) Offer(r Request) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed || len(b.requests) == cap(b.queued) {
		return false
	}
	b.requests = append(b.requests, r)
	b.queued <- struct{}{}
	return true
}

// Next waits for the oldest request, until ctx ends or the backlog fails or is closed.
func (b *Backlog[Request]) Next(ctx context.Context) (r Request, err error) {
	select {
	case <-b.queued:
		return b.take()
	case <-b.open.Done():
		return r, context.Cause(b.open)
	case <-ctx.Done():
		return r, context.Cause(ctx)
	}
}

func (b *Backlog[Request]) take() (r Request, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return r, context.Cause(b.open)
	}
	r, b.requests[0] = b.requests[0], r
	b.requests = b.requests[1:]
	return r, nil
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
	waiting, b.requests = b.requests, nil
	return waiting, nil
}

package krping

// With qps= a client makes its connections one after another, and starts once it has all. Each hello
// has the same group number, by which the server tells them from those of other clients.

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// A joiner waits for the next connection of a server's client.
type joiner func(ctx context.Context) (verbs.Request, error)

func membershipOf(request verbs.Request) membership {
	return tailOf(request.Info().PrivateData).membership
}

// joinFrom is for a server that takes one client. It closes the listener as soon as it has all that one's
// connections, so that a second client is refused at once, and the next server can have the port.
func joinFrom(listener verbs.Listener, first membership) joiner {
	left := int(first.Count) - 1
	if left <= 0 {
		_ = listener.Close()
	}
	return func(ctx context.Context) (verbs.Request, error) {
		for {
			request, err := listener.Next(ctx)
			if err != nil {
				return nil, err
			}
			if membershipOf(request).Group != first.Group {
				_ = reject(request, errors.New("the server has another client"))
				continue
			}
			left--
			if left == 0 {
				_ = listener.Close()
			}
			return request, nil
		}
	}
}

// A joinTable hands the requests that a standing server gets to the tests that await them.
type joinTable struct {
	mu     sync.Mutex
	groups map[uint64]chan verbs.Request
}

// expect makes room for a client's further connections, until its test calls forget.
func (t *joinTable) expect(first membership) (next joiner, forget func()) {
	if first.Count <= 1 || first.Index != 0 {
		return nil, func() {}
	}
	requests := make(chan verbs.Request, 1)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.groups == nil {
		t.groups = make(map[uint64]chan verbs.Request)
	}
	t.groups[first.Group] = requests
	next = func(ctx context.Context) (verbs.Request, error) {
		select {
		case request := <-requests:
			return request, nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return next, func() {
		t.mu.Lock()
		delete(t.groups, first.Group)
		t.mu.Unlock()
		if len(requests) > 0 {
			_ = reject(<-requests, errors.New("the server's test has ended"))
		}
	}
}

// hand reports whether a test has taken the request.
func (t *joinTable) hand(request verbs.Request) bool {
	member := membershipOf(request)
	if member.Index == 0 {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	select {
	case t.groups[member.Group] <- request:
		return true
	default:
		return false
	}
}

// awaitJoin gives up if the client's first connection ends.
func (r *run) awaitJoin(next joiner, first verbs.QP) (verbs.Request, error) {
	limited, cancel := r.config.UntilTimeout(r.stop)
	defer cancel()
	ctx, abandon := context.WithCancelCause(limited)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer abandon(nil)
	watcher.Go(func() {
		select {
		case <-first.Done():
			abandon(errno.New(unix.ECONNRESET, "the client went away: see its log"))
		case <-ctx.Done():
		}
	})
	return next(ctx)
}

package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// ErrTimeout is the error for a peer that has owed an answer for too long.
func (o *Options) ErrTimeout() error {
	return errno.Errorf(unix.ETIMEDOUT, "no answer from the peer in %v (%s sets this)", o.Timeout, o.spell("timeout"))
}

// UntilTimeout returns ctx, limited for one call in which the peer owes an answer.
func (o *Options) UntilTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return timeout.Limited(ctx, o.Timeout, o.ErrTimeout())
}

// UntilFirstClient returns ctx, limited by a server's wait. local is where it listens, if that is one place.
func (o *Options) UntilFirstClient(ctx context.Context, local netip.AddrPort) (context.Context, context.CancelFunc) {
	wait, where := *cmp.Or(o.Wait, new(time.Duration)), ""
	if local.IsValid() {
		where = " to " + local.String()
	}
	return timeout.Limited(ctx, wait, errno.Errorf(unix.ETIMEDOUT, "no client came%s in %v (%s sets this)", where, wait, o.spell("wait")))
}

// RetryRefused calls try again while nobody listens, for as long as a client's wait allows. So a
// script needs no sleep after starting a server.
func (o *Options) RetryRefused(ctx context.Context, try func() (refused bool, err error)) error {
	wait := *cmp.Or(o.Wait, new(defaultClientWait))
	return timeout.Retry(ctx, wait, func() (bool, error) {
		refused, err := try()
		if refused {
			err = fmt.Errorf("%w; is a server listening there? (tried for %v; %s sets this)", err, wait, o.spell("wait"))
		}
		return refused, err
	})
}

// otherFamilyLimit is how long an attempt at a name's second address may take. Where IPv6 leads nowhere,
// it keeps the client from the first for no longer than this.
const otherFamilyLimit = 5 * time.Second

// RetryRefusedAt is RetryRefused for a server whose name may have an address in each family, and that
// listens on one. It tries them in turn. try must give up after limit, unless that is 0.
func (o *Options) RetryRefusedAt(ctx context.Context, addrs []netip.Addr, try func(addr netip.Addr, limit time.Duration) (refused bool, err error)) error {
	return o.RetryRefused(ctx, func() (bool, error) {
		refused, err := try(addrs[0], 0)
		if !refused || len(addrs) == 1 {
			return refused, err
		}
		refused, second := try(addrs[1], min(cmp.Or(o.Timeout, otherFamilyLimit), otherFamilyLimit))
		_, rejected := errors.AsType[*verbs.RejectError](second)
		switch {
		case refused:
			return true, fmt.Errorf("%w, as at %v", err, addrs[1])
		case second == nil || rejected || ctx.Err() != nil:
			return false, second
		}
		addrs = addrs[:1]
		return try(addrs[0], 0)
	})
}

// A Watch is the context for one goroutine's waits on a peer. It ends once its watchdog has been
// armed for longer than the timeout.
type Watch struct {
	context.Context
	*timeout.Watchdog
}

// Watch returns a watch that lasts as long as ctx and the scope.
func (o *Options) Watch(ctx context.Context, scope *Scope) Watch {
	ctx, cancel := context.WithCancelCause(ctx)
	late := o.ErrTimeout()
	w := Watch{Context: ctx, Watchdog: timeout.NewWatchdog(o.Timeout, func() { cancel(late) })}
	scope.Add(func() error {
		w.Stop()
		cancel(nil)
		return nil
	})
	return w
}

// ErrNoDriver is for a NIC whose RDMA driver has not loaded. A standing test waits for that.
var ErrNoDriver = errno.New(unix.ENODEV, "the kernel has no RDMA device")

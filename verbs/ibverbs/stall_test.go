//go:build ibverbs && lab

package ibverbs

import (
	"context"
	"net/netip"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func newQP(t *testing.T, d *device) *qp {
	domain, err := d.CreatePD()
	testenv.Must(t, err)
	testenv.CloseLater(t, domain)
	queue, err := d.CreateCQ(2)
	testenv.Must(t, err)
	testenv.CloseLater(t, queue)
	q, err := d.CreateQP(verbs.QPConfig{PD: domain, SendCQ: queue, RecvCQ: queue, SendDepth: 1, RecvDepth: 1})
	testenv.Must(t, err)
	testenv.CloseLater(t, q)
	return q.(*qp)
}

func newPair(t *testing.T, d *device, addr netip.Addr) (active, passive *qp) {
	ctx := testenv.Context(t)
	active, passive = newQP(t, d), newQP(t, d)
	l, err := d.Listen(netip.AddrPortFrom(addr, 0))
	testenv.Must(t, err)
	testenv.CloseLater(t, l)
	connected := make(chan error, 1)
	go func() {
		_, err := active.Connect(ctx, verbs.Route{Remote: l.Addr()}, verbs.ConnParams{})
		connected <- err
	}()
	r, err := l.Next(ctx)
	testenv.Must(t, err)
	_, err = r.Accept(ctx, passive, verbs.ConnParams{})
	testenv.Must(t, err)
	testenv.Must(t, <-connected)
	return active, passive
}

func ended(t *testing.T, q *qp) error {
	select {
	case <-q.Done():
	case <-testenv.Context(t).Done():
	}
	return q.Err()
}

// stick holds a QP's lock, as a call that is stuck in the driver does, until unstick.
func stick(t *testing.T, q *qp) (unstick func()) {
	q.mu.Lock()
	unlock := sync.OnceFunc(q.mu.Unlock)
	stop := context.AfterFunc(testenv.Context(t), unlock)
	return func() {
		if !stop() {
			t.Error("other calls waited for the QP that is stuck")
		}
		unlock()
	}
}

func TestAStuckQPHoldsUpNoOtherConnection(t *testing.T) {
	d, addr := guestDevice(t)
	a, b := newPair(t, d, addr)
	unstick := stick(t, b)
	a.Disconnect()
	otherA, otherB := newPair(t, d, addr)
	otherA.Disconnect()
	testenv.Fails(t, ended(t, otherB), unix.ECONNRESET)
	unstick()
	testenv.Fails(t, ended(t, b), unix.ECONNRESET)
}

func TestAStuckDeviceHoldsUpNoListing(t *testing.T) {
	d, addr := guestDevice(t)
	q := newQP(t, d)
	unstick := stick(t, q)
	d.die(errno.New(unix.ENODEV, "it has failed"))
	reopened, err := d.provider.Serving(addr)
	unstick()
	testenv.Must(t, err)
	testenv.Equal(t, "being the device that failed", reopened == verbs.Device(d), false)
	testenv.Fails(t, ended(t, q), unix.ENODEV)
}

func TestAPanicFailsOneConnection(t *testing.T) {
	d, addr := guestDevice(t)
	t.Run("Timer", func(t *testing.T) {
		a, _ := newPair(t, d, addr)
		a.afterFunc(0, func() { panic("oops") })
		testenv.Fails(t, ended(t, a), unix.EIO, "panic: oops")
	})
	t.Run("Event", func(t *testing.T) {
		a, b := newPair(t, d, addr)
		b.id.handOver(func(event cmEvent) bool {
			if event.kind != eventPanic {
				panic("oops")
			}
			return b.handleEvent(event)
		})
		a.Disconnect()
		testenv.Fails(t, ended(t, b), unix.EIO, "panic: oops")
		newPair(t, d, addr)
	})
}

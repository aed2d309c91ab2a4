package perftest

// With -R a client's data connections come to the same port as its side channel did. Those of perftest look just
// like that, so they are told by their source address, and by a test's being ready for them. Those of krpingd say what they are.

import (
	"bytes"
	"context"
	"encoding/binary"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

const dataMark = "krpingd data"

// markFor is the private data of the data connections of the client that has that number.
func markFor(client uint64) []byte { return binary.BigEndian.AppendUint64([]byte(dataMark), client) }

// A dispatcher listens through the connection manager, and hands each request to the test that awaits it, or else to the server.
type dispatcher struct {
	listeners []verbs.Listener
	callers   chan verbs.Request
	life      context.Context
	end       context.CancelCauseFunc
	running   sync.WaitGroup
	closing   sync.Once
	isFull    atomic.Bool

	mu      sync.Mutex
	awaited []*awaited
}

// awaited is the data connections of one test.
type awaited struct {
	from netip.Addr
	// mark is nil if they have none.
	mark     []byte
	left     int
	requests chan verbs.Request
}

func listenCM(device verbs.Device, local netip.AddrPort, a *args) (*dispatcher, error) {
	d := &dispatcher{callers: make(chan verbs.Request, 16)}
	d.life, d.end = context.WithCancelCause(context.Background())
	kinds := []verbs.ListenOption{verbs.ListenWithTOS(a.typeOfService())}
	if a.datagrams && a.byCM {
		kinds = append(kinds, verbs.ListenForDatagrams())
	}
	for i, kind := range kinds {
		l, err := device.Listen(local, kind)
		if err != nil {
			d.close()
			return nil, err
		}
		local, d.listeners = l.Addr(), append(d.listeners, l)
		d.running.Go(func() {
			d.end(errno.Catch(func() error { return d.dispatch(l, i > 0, a.datagrams && a.byCM) }))
		})
	}
	return d, nil
}

func (d *dispatcher) dispatch(l verbs.Listener, isDatagram, dataIsDatagram bool) error {
	for {
		request, err := l.Next(d.life)
		switch {
		case err != nil:
			return err
		case isDatagram == dataIsDatagram && d.hand(request):
		case isDatagram, d.isFull.Load(), len(d.callers) == cap(d.callers), bytes.HasPrefix(request.Info().PrivateData, []byte(dataMark)):
			_ = request.Reject(nil)
		default:
			d.callers <- request
		}
	}
}

func (d *dispatcher) hand(request verbs.Request) bool {
	info := request.Info()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, a := range d.awaited {
		isUnmarked := a.mark == nil && !bytes.HasPrefix(info.PrivateData, []byte(dataMark))
		if a.left > 0 && a.from == info.Remote.Addr() && (isUnmarked || a.mark != nil && bytes.HasPrefix(info.PrivateData, a.mark)) {
			a.left--
			a.requests <- request
			return true
		}
	}
	return false
}

// expect makes room for so many requests, until the test calls forget.
func (d *dispatcher) expect(from netip.Addr, mark []byte, count int) (requests <-chan verbs.Request, forget func()) {
	a := &awaited{from: from, mark: mark, left: count, requests: make(chan verbs.Request, count)}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.awaited = append(d.awaited, a)
	return a.requests, func() {
		d.mu.Lock()
		d.awaited = slices.DeleteFunc(d.awaited, func(other *awaited) bool { return other == a })
		d.mu.Unlock()
		rejectAll(a.requests)
	}
}

func rejectAll(requests chan verbs.Request) {
	for len(requests) > 0 {
		_ = (<-requests).Reject(nil)
	}
}

// refuseCallers is for a server that has its one client.
func (d *dispatcher) refuseCallers() {
	d.isFull.Store(true)
	rejectAll(d.callers)
}

func (d *dispatcher) addr() netip.AddrPort { return d.listeners[0].Addr() }

func (d *dispatcher) next(ctx context.Context) (caller, error) {
	select {
	case request := <-d.callers:
		return caller{request: request}, nil
	case <-d.life.Done():
		return caller{}, context.Cause(d.life)
	case <-ctx.Done():
		return caller{}, context.Cause(ctx)
	}
}

func (d *dispatcher) close() {
	d.closing.Do(func() {
		d.end(nil)
		d.running.Wait()
		rejectAll(d.callers)
		for _, l := range d.listeners {
			_ = l.Close() // only a second call fails
		}
	})
}

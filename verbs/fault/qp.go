package fault

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

var errCut = errno.New(unix.ECONNRESET, "the connection was cut")

// A qp has a goroutine that passes on the end of the real one, unless the fault is to hide that.
type qp struct {
	verbs.QP
	in      *Injector
	done    chan struct{}
	report  func()
	passing sync.WaitGroup
	// cause, once set, takes the place of that of the real one.
	cause     atomic.Pointer[error]
	connected atomic.Bool
}

func (d *device) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	if p, ok := config.PD.(*pd); ok {
		config.PD = p.PD
	}
	config.SendCQ, config.RecvCQ = unwrap(config.SendCQ), unwrap(config.RecvCQ)
	inner, err := d.Device.CreateQP(config)
	if err != nil {
		return nil, err
	}
	q := &qp{QP: inner, in: d.in, done: make(chan struct{})}
	q.report = sync.OnceFunc(func() { close(q.done) })
	q.passing.Go(func() {
		defer provider.Recover(q.fail)
		<-inner.Done()
		if !q.endIsHidden() {
			q.report()
		} else if !d.in.stalled() && errors.Is(inner.Err(), unix.ECONNRESET) {
			d.in.noteLoss()
		}
	})
	d.in.mu.Lock()
	defer d.in.mu.Unlock()
	d.in.qps[q] = struct{}{}
	return q, nil
}

// endIsHidden leaves alone a QP that failed, since only an orderly end is a disconnect.
func (q *qp) endIsHidden() bool {
	if q.in.stalled() {
		return true
	}
	err := q.QP.Err()
	return q.connected.Load() && (errors.Is(err, verbs.ErrDisconnected) || errors.Is(err, unix.ECONNRESET)) && q.in.happens(LoseDisconnect)
}

func (q *qp) cut() {
	if q.QP.Err() == nil {
		q.cause.Store(&errCut)
	}
	q.Disconnect()
}

// fail ends the QP after a panic of its goroutine.
func (q *qp) fail(cause error) {
	q.cause.Store(&cause)
	defer q.report()
	q.Disconnect()
}

func (q *qp) Done() <-chan struct{} { return q.done }

func (q *qp) Err() error {
	if cause := q.cause.Load(); cause != nil {
		return *cause
	}
	return q.QP.Err()
}

func (q *qp) Close() error {
	q.connected.Store(false)
	q.in.mu.Lock()
	delete(q.in.qps, q)
	q.in.mu.Unlock()
	err := q.QP.Close()
	q.passing.Wait()
	q.report()
	return err
}

// Connect goes through with a connection that it will call rejected, so that the server's test ends too.
func (q *qp) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	info, err := q.QP.Connect(ctx, route, params)
	if err == nil && q.in.happens(Reject) {
		q.Disconnect()
		return verbs.ConnInfo{}, &verbs.RejectError{}
	}
	q.connected.Store(err == nil)
	return info, err
}

func (q *qp) ConnectTo(peer verbs.QPAddress, params verbs.ConnParams) (verbs.ConnInfo, error) {
	if q.in.happens(Reject) {
		q.Disconnect()
		return verbs.ConnInfo{}, &verbs.RejectError{}
	}
	return q.QP.ConnectTo(peer, params)
}

func (q *qp) PostSend(requests []verbs.SendRequest) (int, error) {
	switch {
	case q.in.stalled():
		return len(requests), nil
	case q.in.due(BadRKey):
		requests = q.in.corruptKey(requests)
	}
	return q.QP.PostSend(requests)
}

// wrong has another index than key, so that no tag can make it right.
func wrong(key verbs.Key) verbs.Key { return key ^ 0x80000000 }

// corruptKey changes the key of a Read or a Write, or else one that a Send is advertising.
func (in *Injector) corruptKey(requests []verbs.SendRequest) []verbs.SendRequest {
	in.mu.Lock()
	defer in.mu.Unlock()
	for i, r := range requests {
		switch op := provider.Op(r.Op); {
		case !op.IsPostable():
			return requests // the device refuses it, and takes nothing after it
		case op.GrantsKey:
			in.keys[r.Remote.Key] = struct{}{}
		case op.RemoteAccess != 0:
			if !in.happened.Swap(true) {
				requests = slices.Clone(requests)
				requests[i].Remote.Key = wrong(r.Remote.Key)
			}
			return requests
		case op.UsesReceive:
			if len(r.Local) == 1 && in.corruptAdvert(r.Local[0].Bytes) {
				return requests
			}
		}
	}
	return requests
}

func (in *Injector) corruptAdvert(message []byte) bool {
	const longestAdvert = 32
	for at := 0; len(message) <= longestAdvert && at+4 <= len(message); at += 4 {
		key := verbs.Key(binary.BigEndian.Uint32(message[at:]))
		if _, known := in.keys[key]; known && !in.happened.Swap(true) {
			binary.BigEndian.PutUint32(message[at:], uint32(wrong(key)))
			return true
		}
	}
	return false
}

func (q *qp) AwaitByte(ctx context.Context, wait verbs.ByteWait) error {
	err := q.QP.AwaitByte(ctx, wait)
	switch {
	case err == nil:
		q.in.delivered()
	case ctx.Err() != nil:
	case q.in.stalled():
		<-ctx.Done()
		err = context.Cause(ctx)
	default:
		err = cmp.Or(q.Err(), err)
	}
	return err
}

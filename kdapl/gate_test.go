package kdapl

import (
	"context"
	"net/netip"
	"sync"

	"github.com/krpingd/krpingd/verbs"
)

// A gatedDevice makes the two passing states last: an acceptance waits for its QP's gate, and Sends
// stay in the queue until the connection ends. It also counts the objects that are open.
type gatedDevice struct {
	verbs.Device
	// rejecting, if set, runs just before a peer is turned away.
	rejecting func()

	mu   sync.Mutex
	open int
}

func (d *gatedDevice) count(change int, err error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil {
		d.open += change
	}
	return err
}

type gatedQP struct {
	verbs.QP
	device *gatedDevice
	gate   chan struct{}

	mu   sync.Mutex
	held []verbs.SendRequest
}

func (d *gatedDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := d.Device.CreateQP(config)
	return &gatedQP{QP: qp, device: d, gate: make(chan struct{})}, d.count(1, err)
}

func (q *gatedQP) PostSend(requests []verbs.SendRequest) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if requests[0].Op != verbs.OpSend || q.Err() != nil {
		return q.QP.PostSend(requests)
	}
	q.held = append(q.held, requests...)
	return len(requests), nil
}

func (q *gatedQP) Disconnect() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.QP.Disconnect()
	_, _ = q.QP.PostSend(q.held)
	q.held = nil
}

func (q *gatedQP) Close() error { return q.device.count(-1, q.QP.Close()) }

type gatedListener struct {
	verbs.Listener
	device *gatedDevice
}

func (d *gatedDevice) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	listener, err := d.Device.Listen(local, options...)
	return gatedListener{listener, d}, d.count(1, err)
}

func (l gatedListener) Close() error { return l.device.count(-1, l.Listener.Close()) }

func (l gatedListener) Next(ctx context.Context) (verbs.Request, error) {
	request, err := l.Listener.Next(ctx)
	return gatedRequest{request, l.device}, err
}

type gatedRequest struct {
	verbs.Request
	device *gatedDevice
}

func (r gatedRequest) Reject(privateData []byte) error {
	if r.device.rejecting != nil {
		r.device.rejecting()
	}
	return r.Request.Reject(privateData)
}

func (r gatedRequest) Accept(ctx context.Context, with verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	qp, _ := with.(*gatedQP)
	select {
	case <-qp.gate:
		return r.Request.Accept(ctx, qp.QP, params)
	case <-ctx.Done():
		return verbs.ConnInfo{}, ctx.Err()
	}
}

// Package bylid makes connections between InfiniBand ports that have no IP address.
//
// The kernel's connection manager needs IPoIB. This package takes its place with a handshake of datagrams, so that
// any test that listens and connects also runs on such ports:
//
//  1. A listener opens a datagram QP, its mailbox. The caller brings the mailbox's address to the client's host.
//  2. The client sends a request with the address of its reliable QP, and repeats it until an answer comes.
//  3. The server connects its own QP by hand, and answers with that QP's address. The client then connects its QP.
//  4. The end that leaves first says so once. If that datagram is lost, the other end runs into its own timeout.
//
// A port's GID stands in wherever the verbs interface has an IP address.
package bylid

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

// A Route says through which port a device connects.
type Route struct {
	// Local must have a GID.
	Local verbs.LocalPath
	// MTU is that of the port.
	MTU int
	// Server is the mailbox of the listener to which a client connects.
	Server verbs.QPAddress `json:",omitzero"`
}

// Wrap returns a device whose connections take the route. onListen is told the mailbox of each listener, and may be nil for a client.
func Wrap(inner verbs.Device, route Route, onListen func(mailbox verbs.QPAddress)) verbs.Device {
	return &device{Device: inner, route: route, onListen: onListen}
}

type device struct {
	verbs.Device
	route    Route
	onListen func(verbs.QPAddress)
}

func (d *device) Resolve(_ context.Context, _ netip.Addr, remote netip.AddrPort) (verbs.Route, error) {
	return verbs.Route{Source: d.route.Local.GID.Addr, Remote: remote}, nil
}

func (d *device) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	inner, err := d.Device.CreateQP(config)
	if err != nil {
		return nil, err
	}
	return &qp{QP: inner, device: d, release: func() {}}, nil
}

// A qp is a reliable QP, with the mailbox through which it has made its connection.
type qp struct {
	verbs.QP
	device      *device
	peerHasLeft atomic.Bool

	// mu guards the fields below.
	mu sync.Mutex
	// box is nil before the handshake, and after this end has left.
	box *mailbox
	id  uint64
	// release undoes what listens for the peer's messages.
	release func()
}

// NewLoop lets the provider's own benchmark loop be found.
func (q *qp) NewLoop(config loop.Config) (loop.Loop, error) { return loop.New(q.QP, config) }

// greeting prepares the QP, and returns the message that describes it to the peer.
func (q *qp) greeting(k kind, id uint64, params verbs.ConnParams) (*message, error) {
	route := q.device.route
	own, err := q.Prepare(route.Local)
	m := &message{
		Kind: k, ID: id, IRD: uint8(max(params.IRD, 1)), ORD: uint8(max(params.ORD, 1)), MTU: uint16(cmp.Or(params.MTU, route.MTU)),
		LID: own.LID, GID: own.GID.As16(), QPN: own.QPN, PSN: own.PSN,
	}
	m.setData(params.PrivateData)
	return m, err
}

// connectTo uses the smaller of each value that the two greetings have.
func (q *qp) connectTo(own, peer *message, params verbs.ConnParams) (verbs.ConnInfo, error) {
	params.PrivateData, params.CRC, params.MTU = nil, false, int(min(own.MTU, peer.MTU))
	params.IRD, params.ORD = int(own.IRD), int(min(own.ORD, peer.IRD))
	info, err := q.ConnectTo(peer.qp(), params)
	info.Local, info.Remote = netip.AddrPortFrom(own.qp().GID, 0), netip.AddrPortFrom(peer.qp().GID, 0)
	info.PrivateData, info.RequestMTU = peer.data(), params.MTU
	return info, err
}

func (q *qp) Connect(ctx context.Context, _ verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	info, err := q.connect(ctx, params)
	if err != nil {
		q.Disconnect()
		return info, fmt.Errorf("cannot connect to LID %d: %w", q.device.route.Server.LID, err)
	}
	return info, nil
}

const (
	// clientDepth is room for the answers to several copies of a request.
	clientDepth = 8
	repeatAfter = 100 * time.Millisecond
)

func (q *qp) connect(ctx context.Context, params verbs.ConnParams) (none verbs.ConnInfo, _ error) {
	own, err := q.greeting(request, rand.Uint64(), params)
	if err != nil {
		return none, err
	}
	box, err := openMailbox(q.device.Device, q.device.route.Local, clientDepth)
	if err != nil {
		return none, err
	}
	own.MailboxQPN, own.QKey = box.addr.QPN, box.addr.QKey
	answers := q.follow(box, own.ID)
	err = box.aimAt(q.device.route.Server)
	for err == nil {
		if err = q.tell(own); err != nil {
			break
		}
		select {
		case answer := <-answers:
			if answer.Kind == reject {
				return none, &verbs.RejectError{PrivateData: answer.data()}
			}
			return q.connectTo(own, &answer, params)
		case <-time.After(repeatAfter):
		case <-q.Done():
			err = q.Err()
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	return none, err
}

// follow reads a client's mailbox until the QP leaves. It passes on the first answer to the request.
func (q *qp) follow(box *mailbox, id uint64) <-chan message {
	answers := make(chan message, 1)
	ctx, stop := context.WithCancel(context.Background())
	var reader sync.WaitGroup
	reader.Go(func() {
		for m, err := box.receive(ctx); err == nil; m, err = box.receive(ctx) {
			switch {
			case m.ID != id:
			case m.Kind == disconnect:
				q.notePeerLeft()
			case len(answers) == 0:
				answers <- m
			}
		}
	})
	q.adopt(box, id, func() {
		stop()
		reader.Wait()
	})
	return answers
}

func (q *qp) adopt(box *mailbox, id uint64, release func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.box, q.id, q.release = box, id, release
}

func (q *qp) tell(m *message) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.box == nil {
		return verbs.ErrDisconnected
	}
	return q.box.send(m)
}

func (q *qp) notePeerLeft() {
	if q.QP.Err() == nil {
		q.peerHasLeft.Store(true)
	}
	q.QP.Disconnect()
}

func (q *qp) Err() error {
	err := q.QP.Err()
	if err != nil && q.peerHasLeft.Load() {
		return verbs.ErrPeerDisconnected
	}
	return err
}

func (q *qp) Disconnect() {
	q.QP.Disconnect()
	q.mu.Lock()
	box, id, release := q.box, q.id, q.release
	q.box = nil
	q.mu.Unlock()
	if box == nil {
		return
	}
	if !q.peerHasLeft.Load() {
		_ = box.send(&message{Kind: disconnect, ID: id}) // The peer has a timeout too.
	}
	release()
	box.close()
}

func (q *qp) Close() error {
	q.Disconnect()
	return q.QP.Close()
}

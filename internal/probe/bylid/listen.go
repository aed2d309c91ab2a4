package bylid

import (
	"context"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// backlog is how many requests may wait. A client whose request finds no room sends it again.
	backlog = 64
	// maxConnections bounds the requests and the connections that a listener remembers.
	maxConnections = 4096
	// anyPort is the port of every listener, because a mailbox is found by its QP number.
	anyPort = 1
)

// A listener must stay open for as long as its connections need to hear that their clients have left.
type listener struct {
	verbs.Listener // This nil value only seals the interface.
	device         *device
	box            *mailbox
	requests       chan *pending
	life           context.Context
	end            context.CancelCauseFunc
	reader         sync.WaitGroup
	closing        sync.Once

	mu sync.Mutex
	// known has each request until it is rejected, or its connection ends.
	known map[uint64]*pending
}

func (d *device) Listen(netip.AddrPort, ...verbs.ListenOption) (verbs.Listener, error) {
	box, err := openMailbox(d.Device, d.route.Local, backlog)
	if err != nil {
		return nil, err
	}
	l := &listener{device: d, box: box, requests: make(chan *pending, backlog), known: make(map[uint64]*pending)}
	l.life, l.end = context.WithCancelCause(context.Background())
	l.reader.Go(func() {
		m, err := box.receive(l.life)
		for ; err == nil; m, err = box.receive(l.life) {
			l.handle(m)
		}
		l.end(err)
	})
	d.onListen(box.addr)
	return l, nil
}

func (l *listener) handle(m message) {
	l.mu.Lock()
	p, accepted, answer := l.known[m.ID], (*qp)(nil), (*message)(nil)
	if p != nil {
		accepted, answer = p.accepted, p.answer
	} else if m.Kind == request && len(l.known) < maxConnections && len(l.requests) < backlog {
		p = &pending{listener: l, asked: m}
		l.known[m.ID] = p
		l.requests <- p
	}
	l.mu.Unlock()
	switch {
	case accepted == nil:
	case m.Kind == disconnect:
		accepted.notePeerLeft()
	case m.Kind == request: // The answer was lost.
		_ = accepted.tell(answer) // The client asks again.
	}
}

func (l *listener) forget(id uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.known, id)
}

func (l *listener) Addr() netip.AddrPort { return netip.AddrPortFrom(l.box.addr.GID, anyPort) }

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	select {
	case p := <-l.requests:
		return p, nil
	case <-l.life.Done():
		return nil, context.Cause(l.life)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (l *listener) Close() error {
	l.closing.Do(func() {
		l.end(net.ErrClosed)
		l.reader.Wait()
		l.box.close()
	})
	return nil
}

// A pending is a request for a connection.
type pending struct {
	verbs.Request // This nil value only seals the interface.
	listener      *listener
	asked         message
	// The listener's lock guards these two, which are set once the request is accepted.
	accepted *qp
	answer   *message
}

func (p *pending) Device() verbs.Device { return p.listener.device }

func (p *pending) Info() verbs.ConnInfo {
	return verbs.ConnInfo{
		Local: p.listener.Addr(), Remote: netip.AddrPortFrom(p.asked.qp().GID, 0), PrivateData: p.asked.data(),
		IRD: int(p.asked.ORD), ORD: int(p.asked.IRD), RequestMTU: min(int(p.asked.MTU), p.listener.device.route.MTU),
	}
}

// replyBox opens a mailbox that sends to the client.
func (p *pending) replyBox() (*mailbox, error) {
	d := p.listener.device
	box, err := openMailbox(d.Device, d.route.Local, 1)
	if err != nil {
		return nil, err
	}
	if err := box.aimAt(p.asked.mailbox()); err != nil {
		box.close()
		return nil, err
	}
	return box, nil
}

func (p *pending) Accept(_ context.Context, with verbs.QP, params verbs.ConnParams) (none verbs.ConnInfo, _ error) {
	q, isOwn := with.(*qp)
	if !isOwn {
		return none, errno.New(unix.EINVAL, "the accepting QP is not on the device of the request")
	}
	forget := func() { p.listener.forget(p.asked.ID) }
	box, err := p.replyBox()
	if err != nil {
		forget()
		return none, err
	}
	q.adopt(box, p.asked.ID, forget)
	own, err := q.greeting(accept, p.asked.ID, params)
	if err != nil {
		return none, err
	}
	info, err := q.connectTo(own, &p.asked, params)
	if err != nil {
		return none, err
	}
	p.listener.mu.Lock()
	p.accepted, p.answer = q, own
	p.listener.mu.Unlock()
	return info, q.tell(own)
}

func (p *pending) Reject(privateData []byte) error {
	defer p.listener.forget(p.asked.ID)
	box, err := p.replyBox()
	if err != nil {
		return err
	}
	defer box.close()
	m := &message{Kind: reject, ID: p.asked.ID}
	m.setData(privateData)
	return box.send(m)
}

// Package guard keeps the sessions of a daemon within its limits, and within their users' rights. It
// also has them watch the calls in which a driver can hang.
package guard

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/headroom"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

// A Guard is what all sessions share. A nil one limits nothing.
type Guard struct {
	memory, listeners budget
	room              *headroom.Headroom
	// admitting makes the checks of room and of memory one step.
	admitting sync.Mutex
}

// New returns a guard of so many bytes of buffers and queues, and so many listeners.
func New(maxMemory, maxListeners int64) *Guard {
	return &Guard{memory: budget{most: maxMemory}, listeners: budget{most: maxListeners}}
}

type budget struct {
	most int64
	used atomic.Int64
}

// take returns nil if there is too little left, and otherwise what gives the amount back.
func (b *budget) take(amount int64) (giveBack func()) {
	for {
		used := b.used.Load()
		if amount > b.most-used {
			return nil
		}
		if b.used.CompareAndSwap(used, used+amount) {
			return sync.OnceFunc(func() { b.used.Add(-amount) })
		}
	}
}

// A Session is the user of a device.
type Session interface {
	// IsGuest says that it has none of the daemon's privileges.
	IsGuest() bool
	// Watch is told of a call that should return once ctx has ended.
	Watch(ctx context.Context, doing string) (returned func())
	// Connecting is told of each connection that is about to be asked for.
	Connecting(params verbs.ConnParams)
	// Connected is told of each connection that has been made.
	Connected(device verbs.Device, conn verbs.ConnInfo)
}

// Wrap returns d as one session may use it.
func (g *Guard) Wrap(d verbs.Device, session Session) verbs.Device {
	if g == nil {
		return d
	}
	return &device{Device: d, guard: g, session: session}
}

type device struct {
	verbs.Device
	guard   *Guard
	session Session
	qps     openQPs
}

func (d *device) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	q := &qp{device: d}
	var err error
	q.giveBack, err = d.guard.allocate(qpCost(d.Info(), config), headroom.OnHeap, func() (err error) {
		q.QP, err = d.Device.CreateQP(config)
		return err
	})
	if err != nil {
		return nil, err
	}
	q.closed = d.qps.add()
	return q, nil
}

type qp struct {
	verbs.QP
	device           *device
	giveBack, closed func()
}

func (q *qp) Close() error {
	defer q.giveBack()
	defer q.closed()
	defer q.device.watch("closing a QP")()
	return q.QP.Close()
}

// NewLoop lets the provider's own loop be found, since no limit concerns it.
func (q *qp) NewLoop(config loop.Config) (loop.Loop, error) { return loop.New(q.QP, config) }

// firstOpenPort is the lowest that any user may listen on.
func firstOpenPort() (port uint16) {
	text, _ := os.ReadFile("/proc/sys/net/ipv4/ip_unprivileged_port_start")
	if _, err := fmt.Sscan(string(text), &port); err != nil {
		return 1024
	}
	return port
}

func (d *device) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	giveBack, err := d.guard.TakePort(local.Port(), d.session)
	if err != nil {
		return nil, err
	}
	defer d.watch("listening")()
	inner, err := d.Device.Listen(local, options...)
	if err != nil {
		giveBack()
		return nil, err
	}
	return &listener{Listener: inner, device: d, giveBack: giveBack}, nil
}

// TakePort lets a session listen on a port of any kind, until it gives that back.
func (g *Guard) TakePort(port uint16, session Session) (giveBack func(), err error) {
	if err := checkPort(port, session.IsGuest()); err != nil || g == nil {
		return func() {}, err
	}
	giveBackPort := g.listeners.take(1)
	if giveBackPort == nil {
		return nil, errno.Errorf(unix.EAGAIN, "the daemon has its limit of %d listeners (--max-sessions sets this)", g.listeners.most)
	}
	giveBackMemory, err := g.TakeMemory(listenerCost)
	if err != nil {
		giveBackPort()
		return nil, err
	}
	return func() {
		giveBackPort()
		giveBackMemory()
	}, nil
}

// checkPort refuses a guest a port that needs privilege.
func checkPort(port uint16, guest bool) error {
	if guest && port != 0 && port < firstOpenPort() {
		return errno.Errorf(unix.EACCES, "port %d needs privilege, and only the daemon's user has the daemon's", port)
	}
	return nil
}

type listener struct {
	verbs.Listener
	device   *device
	giveBack func()
}

func (l *listener) Close() error {
	defer l.giveBack()
	defer l.device.watch("closing a listener")()
	return l.Listener.Close()
}

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	inner, err := l.Listener.Next(ctx)
	if err != nil {
		return nil, err
	}
	return l.device.guard.wrapRequest(inner, l.device.session), nil
}

type request struct {
	verbs.Request
	device *device
}

// HandOver returns a listener's request as another session may use it.
func HandOver(r verbs.Request, to Session) verbs.Request {
	guarded, ok := r.(*request)
	if !ok {
		return r
	}
	return guarded.device.guard.wrapRequest(guarded.Request, to)
}

// HandOverDevice is HandOver for a device.
func HandOverDevice(d verbs.Device, to Session) verbs.Device {
	if guarded, ok := d.(*device); ok {
		return guarded.guard.Wrap(guarded.Device, to)
	}
	return d
}

func (g *Guard) wrapRequest(r verbs.Request, session Session) verbs.Request {
	return &request{Request: r, device: &device{Device: r.Device(), guard: g, session: session}}
}

func (r *request) Device() verbs.Device { return r.device }

func (r *request) Accept(ctx context.Context, with verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	if q, ok := with.(*qp); ok {
		with = q.QP
	}
	defer r.device.session.Watch(ctx, "accepting")()
	return r.device.note(r.Request.Accept(ctx, with, params))
}

func (d *device) note(conn verbs.ConnInfo, err error) (verbs.ConnInfo, error) {
	if err == nil {
		d.session.Connected(d.Device, conn)
	}
	return conn, err
}

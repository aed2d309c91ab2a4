//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/listen"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// backlog is how many requests may wait for Next. Past it they are refused.
const backlog = 1024

type listener struct {
	seal.Provider
	provider *Provider
	// only is the one device to take requests from, or nil for all.
	only     *device
	id       *cmID
	addr     netip.AddrPort
	requests *provider.Backlog[cmEvent]
}

func (d *device) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	params := listen.NewParams(options)
	if err := d.checkAnyPort(); err != nil {
		return nil, err
	}
	if err := d.info.Require(verbs.Datagrams); err != nil && params.Datagram {
		return nil, err
	}
	return d.provider.listen(d, local, params)
}

func (p *Provider) listen(only *device, local netip.AddrPort, params listen.Params) (verbs.Listener, error) {
	if !local.IsValid() {
		return nil, errno.New(unix.EINVAL, "there is no address to listen on")
	}
	if err := checkConnectionManager(); err != nil {
		return nil, err
	}
	p.mu.Lock()
	life := p.populated
	p.mu.Unlock()
	if only != nil {
		if err := only.acquire(); err != nil {
			return nil, err
		}
		life = only.alive
	}
	l := &listener{provider: p, only: only, requests: provider.NewBacklog[cmEvent](life, backlog)}
	if err := l.start(local, params); err != nil {
		_ = l.Close()
		return nil, fmt.Errorf("cannot listen on %v: %w", local, err)
	}
	return l, nil
}

func (l *listener) start(local netip.AddrPort, params listen.Params) (err error) {
	if l.id, err = l.provider.cm.newID(params.Datagram); err != nil {
		return err
	}
	l.id.handOver(l.handleEvent)
	if err := l.id.setTOS(params.TOS); err != nil {
		return err
	}
	err = l.id.bind(local)
	if d := l.only; d != nil && !local.Addr().IsUnspecified() {
		if errors.Is(err, unix.ENODEV) || err == nil && l.id.deviceName() != d.info.Name {
			return d.doesNotServe(local.Addr())
		}
		if err == nil {
			err = d.checkPort(l.id.port())
		}
	}
	if err != nil {
		return err
	}
	l.addr = netip.AddrPortFrom(local.Addr(), l.id.local().Port())
	result, err := C.rdma_listen(l.id.c, backlog)
	return callError(result, err)
}

func (l *listener) handleEvent(event cmEvent) (keptChild bool) {
	switch event.kind {
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL, eventPanic:
		l.requests.Fail(handshakeError(event))
	case C.RDMA_CM_EVENT_ADDR_CHANGE: // it would hear only the device that had the address
		l.requests.Fail(errno.New(unix.ENETRESET, "the listener's address has moved to another port, as in a bond's failover"))
	}
	return event.child != nil && l.requests.Offer(event)
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	for {
		event, err := l.requests.Next(ctx)
		if err != nil {
			return nil, err
		}
		d := l.provider.deviceOf(event.child)
		if d == nil || l.only != nil && d != l.only || d.acquire() != nil {
			event.child.destroy()
			continue
		}
		event.child.tos = l.id.tos
		mtu := d.pathOf(event.child, verbs.ConnParams{}).MTU
		return &request{device: d, id: event.child, port: event.child.port(), isDatagram: event.child.isDatagram(), info: verbs.ConnInfo{
			Local: event.child.local(), Remote: event.child.remote(), PrivateData: event.data, RequestMTU: mtu,
			IRD: min(event.ird, d.info.Limits.Reads), ORD: min(event.ord, d.info.Limits.Reads),
		}}, nil
	}
}

func (l *listener) Close() error {
	waiting, err := l.requests.Close()
	if err != nil {
		return err
	}
	l.id.destroy()
	for _, event := range waiting {
		event.child.destroy()
	}
	if l.only != nil {
		l.only.usage.Release()
	}
	return nil
}

type request struct {
	seal.Provider
	device     *device
	info       verbs.ConnInfo
	id         *cmID
	port       int
	isDatagram bool
	answer     provider.Answer
}

func (r *request) Device() verbs.Device { return r.device }
func (r *request) Info() verbs.ConnInfo { return r.info }

func (r *request) Accept(ctx context.Context, with verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	q, _ := with.(*qp)
	badParams := cmp.Or(r.device.checkParams(params, r.device.info.Limits.AcceptData), r.device.checkMTU(params.MTU, r.port))
	if q != nil && q.isDatagram != r.isDatagram {
		badParams = provider.ErrWrongKindOfQP
	} else if r.isDatagram {
		badParams = cmp.Or(badParams, provider.CheckPrivateData(params.PrivateData, 0))
	}
	if err := r.answer.Accept(q != nil && q.device == r.device, badParams, q.claim); err != nil {
		return verbs.ConnInfo{}, err
	}
	defer r.device.usage.Release()
	if r.isDatagram {
		return q.acceptResolution(r)
	}
	ctx, cancel := q.untilEnded(ctx)
	defer cancel()

	id, info := r.id, r.info
	params.SourcePort = 0 // An accepting end has the flow label of the request.
	info.IRD, info.ORD = max(params.IRD, info.IRD, 1), max(params.ORD, 1)
	if r.info.IRD == 0 && r.device.info.Transport == verbs.IWARP { // irdma does not tell what the peer wants
		info.IRD = r.device.info.Limits.Reads
	}
	if r.info.ORD > 0 || r.device.info.Transport != verbs.IWARP { // a revision 1 request names no depths
		info.ORD = min(info.ORD, r.info.ORD)
	}
	r.device.describePath(&info, id, params)
	err := q.handshake(id, true, info, params)
	if err == nil {
		_, err = id.await(ctx, C.RDMA_CM_EVENT_ESTABLISHED)
		err = provider.Stalled(err, "the client did not confirm the acceptance")
	}
	if err != nil && ctx.Err() == nil {
		//exhaustive:ignore // the default is for every other errno
		switch errno.Of(err) {
		case unix.ECONNREFUSED, unix.ECONNRESET, unix.ECONNABORTED, unix.ENOTCONN, unix.EPIPE:
			err = errno.Errorf(unix.ECONNRESET, "the peer left before it was accepted: %v", err)
		case unix.EINVAL: // which from here must not read as a bad argument
			err = errno.Wrap(unix.EPROTO, r.device.cannot("accept the connection", err))
		default:
			err = r.device.cannot("accept the connection", err)
		}
	}
	return q.finishHandshake(id, info, err)
}

func (r *request) Reject(privateData []byte) error {
	if err := r.answer.Reject(privateData, r.device.info.Limits.RejectData); err != nil {
		return err
	}
	defer r.device.usage.Release()
	C.rdma_reject(r.id.c, unsafe.Pointer(unsafe.SliceData(privateData)), C.uint8_t(len(privateData))) // a peer that has left needs none
	r.id.destroy()
	return nil
}

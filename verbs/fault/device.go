package fault

import (
	"context"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

type device struct {
	verbs.Device
	in *Injector
}

func (d *device) CreatePD() (verbs.PD, error) {
	inner, err := d.Device.CreatePD()
	if err != nil {
		return nil, err
	}
	return &pd{PD: inner, in: d.in}, nil
}

type pd struct {
	verbs.PD
	in *Injector
}

func (p *pd) Register(memory []byte, access verbs.Access) (verbs.MR, error) {
	return p.register(access, func() (verbs.MR, error) { return p.PD.Register(memory, access) })
}

func (p *pd) RegisterGPU(buffer verbs.GPUBuffer, part []byte, access verbs.Access, mapping verbs.GPUMapping) (verbs.MR, error) {
	return p.register(access, func() (verbs.MR, error) { return p.PD.RegisterGPU(buffer, part, access, mapping) })
}

func (p *pd) register(access verbs.Access, inner func() (verbs.MR, error)) (verbs.MR, error) {
	if p.in.happens(NoRegister) {
		return nil, errno.New(unix.EOPNOTSUPP, "memory registration is not implemented")
	}
	mr, err := inner()
	if err == nil && access&(verbs.RemoteRead|verbs.RemoteWrite) != 0 {
		p.in.mu.Lock()
		defer p.in.mu.Unlock()
		p.in.keys[mr.Remote().Key] = struct{}{}
	}
	return mr, err
}

func (d *device) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	inner, err := d.Device.Listen(local, options...)
	if err != nil {
		return nil, err
	}
	return &listener{Listener: inner, in: d.in}, nil
}

type listener struct {
	verbs.Listener
	in *Injector
}

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	inner, err := l.Listener.Next(ctx)
	if err != nil {
		return nil, err
	}
	return l.in.Admit(inner), nil
}

// Admit is Open for a request that came to a listener with no fault.
func (in *Injector) Admit(r verbs.Request) verbs.Request {
	if in == nil {
		return r
	}
	return &request{Request: r, in: in}
}

type request struct {
	verbs.Request
	in *Injector
}

func (r *request) Device() verbs.Device { return &device{Device: r.Request.Device(), in: r.in} }

func (r *request) Accept(ctx context.Context, with verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	if q, ok := with.(*qp); ok {
		q.connected.Store(true) // before, since the peer may leave at once
		with = q.QP
	}
	if r.in.happens(Reject) {
		with.Disconnect()
		// With no data, a NIC's peer could not tell this from an absent server.
		_ = r.Reject([]byte("injected")) // a peer that has left needs none
		return verbs.ConnInfo{}, errno.New(unix.ECONNREFUSED, "the device rejected the request")
	}
	return r.Request.Accept(ctx, with, params)
}

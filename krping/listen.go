package krping

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// serve is the whole life of a server.
func (r *run) serve() error {
	listener, err := r.listen()
	if err != nil {
		return r.verdict(err)
	}
	if r.config.persist {
		return r.servePersistent(listener)
	}
	request, err := r.awaitClient(listener)
	// From here on a second client is refused at once, and the next server can have the port.
	_ = listener.Close()
	if err == nil {
		err = r.serveClient(request)
	}
	return r.verdict(err)
}

func (r *run) listen() (verbs.Listener, error) {
	local, device, err := r.locate()
	if err != nil {
		return nil, err
	}
	info := device.Info()
	if _, err := r.config.modeOn(info); err != nil {
		return nil, err
	}
	r.update(func(s *Status) { s.Device = info.Name })
	listener, err := device.Listen(local)
	switch {
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return nil, fmt.Errorf("%w; a server's addr= must be one of this machine's, or 0.0.0.0", err)
	case err != nil:
		return nil, err
	}
	r.trace("rdma_bind_addr successful")
	r.trace("rdma_listen")
	r.update(func(s *Status) { s.Local = listener.Addr() })
	if local.Port() == 0 {
		r.log(fmt.Sprintf("listening on %v", listener.Addr()))
	}
	r.ready()
	return listener, nil
}

func (r *run) awaitClient(listener verbs.Listener) (verbs.Request, error) {
	ctx, cancel := timeout.Limited(r.stop, r.config.wait,
		errno.Errorf(unix.ETIMEDOUT, "no client came to %v in %v (wait= sets this)", listener.Addr(), r.config.wait))
	defer cancel()
	return listener.Next(ctx)
}

// serveClient answers a request, one way or the other, and runs the test with its client.
func (r *run) serveClient(request verbs.Request) (err error) {
	conn := request.Info()
	r.update(func(s *Status) { s.Local, s.Peer = conn.Local, conn.Remote })
	r.traceEvent(connectRequest, request)
	r.trace("child cma " + pointer(request))

	if fromKrpingd(conn.PrivateData) {
		if err := r.config.adopt(conn.PrivateData); err != nil {
			return reject(request, err)
		}
		r.update(func(s *Status) { s.Kind, s.Size = r.config.kind(), r.config.size })
	}
	e, err := r.checkDevice(request.Device())
	if err != nil {
		return reject(request, err)
	}
	e.request = request
	defer func() { err = e.close(err) }()
	if err := e.open(); err != nil {
		return reject(request, err)
	}

	r.trace("accepting client connection request")
	ctx, cancel := timeout.Limited(r.stop, r.config.timeout, r.errTimeout())
	defer cancel()
	var greeting []byte
	if fromKrpingd(conn.PrivateData) {
		greeting = e.config.welcome()
	}
	if conn, err = request.Accept(ctx, e.qp, e.connParams(greeting)); err != nil {
		return reject(request, err)
	}
	e.noteEstablished(conn)
	if e.config.kind() != Ping {
		return e.runConnected(e.benchmark)
	}
	return e.runConnected(e.answerPings)
}

// reject turns a client away, unless a failed Accept has done so, and returns why.
func reject(request verbs.Request, why error) error {
	var reason []byte
	if fromKrpingd(request.Info().PrivateData) {
		reason = rejection(why, request.Device().Info().Limits.RejectData)
	}
	_ = request.Reject(reason)
	return why
}

package krping

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/pingstep"
	"github.com/krpingd/krpingd/verbs"
)

// runServer is the whole life of a server.
func (r *run) runServer() error {
	listener, err := r.listen()
	if err != nil {
		return err
	}
	if r.config.persist {
		return r.servePersistent(listener)
	}
	request, err := r.awaitClient(listener)
	// From here on a second client is refused at once, and the next server can have the port.
	_ = listener.Close()
	if err != nil {
		return err
	}
	return r.serveClient(request)
}

func (r *run) listen() (verbs.Listener, error) {
	addrs, err := r.lookUp()
	if err != nil {
		return nil, err
	}
	local := netip.AddrPortFrom(addrs[0], uint16(r.config.port))
	device, err := r.open(local.Addr())
	if err != nil {
		return nil, err
	}
	info := device.Info()
	if _, err := r.config.modeOn(info); err != nil {
		return nil, err
	}
	r.progress.update(func(s *Status) { s.Device = info.Name })
	listener, err := device.Listen(local)
	if errors.Is(err, unix.EADDRNOTAVAIL) {
		err = fmt.Errorf("%w; a server's addr= must be one of this machine's, or 0.0.0.0", err)
	}
	if err != nil {
		return nil, pingstep.Mark(pingstep.Bind, err)
	}
	r.log.trace("rdma_bind_addr successful")
	r.log.trace("rdma_listen")
	r.progress.update(func(s *Status) { s.Local = listener.Addr() })
	if local.Port() == 0 {
		r.log.print(fmt.Sprintf("listening on %v", listener.Addr()))
	}
	r.ready()
	return listener, nil
}

func (r *run) awaitClient(listener verbs.Listener) (verbs.Request, error) {
	ctx, cancel := r.config.UntilFirstClient(r.stop, listener.Addr())
	defer cancel()
	return listener.Next(ctx)
}

// serveClient answers a request, one way or the other, and runs the test with its client.
func (r *run) serveClient(request verbs.Request) (err error) {
	conn := request.Info()
	r.progress.update(func(s *Status) { s.Local, s.Peer = conn.Local, conn.Remote })
	r.log.traceEvent(connectRequest, request)
	r.log.trace("child cma " + pointer(request))

	peer := peerKindOf(conn.PrivateData, helloLen)
	if peer != foreignPeer {
		if err := r.config.adopt(conn.PrivateData); err != nil {
			return reject(request, err)
		}
		r.progress.update(func(s *Status) { s.Kind, s.Size = r.config.kind(), r.config.size })
	}
	e, err := r.newEndpoint(request.Device())
	if err != nil {
		return reject(request, err)
	}
	defer e.close(&err)
	if err := e.open(); err != nil {
		return reject(request, err)
	}

	r.log.trace("accepting client connection request")
	ctx, cancel := r.config.UntilTimeout(r.stop)
	defer cancel()
	if conn, err = request.Accept(ctx, e.work.qp, r.connParams(r.config.welcome(peer))); err != nil {
		return pingstep.Mark(pingstep.Connect, reject(request, err))
	}
	r.noteEstablished(conn, peer, request)
	return e.run(r.stop, peer, request)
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

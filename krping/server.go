package krping

import (
	"fmt"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

// runServer is the whole life of a server.
func (r *run) runServer() error {
	l := &listening{run: r}
	defer l.closeGPU()
	if err := l.open(); err != nil {
		return err
	}
	defer l.close()
	if r.config.persist {
		return r.servePersistent(l)
	}
	request, err := l.awaitFirst()
	if err != nil {
		return err
	}
	return r.serveClient(request, joinFrom(l.listener, membershipOf(request)))
}

// serveClient answers a request, one way or the other, and runs the test with its client.
func (r *run) serveClient(request verbs.Request, join joiner) error {
	return r.runGroup(func(g *group) (peerKind, error) { return r.acceptGroup(g, request, join) })
}

// acceptGroup accepts all the connections of a client, or rejects the client.
func (r *run) acceptGroup(g *group, request verbs.Request, join joiner) (peerKind, error) {
	asked := request.Info()
	r.progress.update(func(s *Status) { s.Local, s.Peer = asked.Local, asked.Remote })
	r.log.traceEvent(connectRequest, request)
	r.log.trace("child cma " + pointer(request))

	peer := peerKindOf(asked.PrivateData)
	if err := r.adopt(asked, peer); err != nil {
		return 0, reject(request, err)
	}
	mode, err := r.modeOn(request.Device())
	if err != nil {
		return 0, reject(request, err)
	}
	if err := g.open(r, request.Device(), mode); err != nil {
		return 0, reject(request, err)
	}
	if err := g.reserveBuffers(peer); err != nil {
		return 0, reject(request, err)
	}

	r.log.trace("accepting client connection request")
	conn, err := r.accept(g.endpoints[0], request, peer)
	if err != nil {
		return 0, atStep(StepConnect, err)
	}
	for _, e := range g.endpoints[1:] {
		further, err := r.awaitJoin(join, g.endpoints[0].work.qp)
		if err == nil {
			_, err = r.accept(e, further, peer)
		}
		if err != nil {
			return 0, fmt.Errorf("connection %d of %d: %w", e.index+1, len(g.endpoints), err)
		}
	}
	r.noteEstablished(conn, peer, request)
	g.window = loop.NewWindow(conn.Path.Gbps)
	return peer, nil
}

// adopt fits the test to the client, or returns why it cannot.
func (r *run) adopt(asked verbs.ConnInfo, peer peerKind) (err error) {
	c := r.config
	if peer == foreignPeer {
		err = c.errNeedsKrpingd()
	} else {
		err = c.adopt(asked.PrivateData)
	}
	if err == nil && tailOf(asked.PrivateData).MTU == 0 && asked.RequestMTU != 0 {
		err = c.checkMTU(asked)
	}
	r.progress.update(func(s *Status) { s.describe(c) })
	return err
}

func (r *run) accept(e *endpoint, request verbs.Request, peer peerKind) (verbs.ConnInfo, error) {
	ctx, cancel := r.config.UntilTimeout(r.stop)
	defer cancel()
	e.request = request
	conn, err := request.Accept(ctx, e.work.qp, e.connParams(r.config.welcome(peer)))
	if err != nil {
		return conn, reject(request, err)
	}
	return conn, nil
}

// reject turns a client away, unless a failed Accept has done so, and returns why.
func reject(request verbs.Request, why error) error {
	var reason []byte
	if fromKrpingd(request.Info().PrivateData) {
		reason = harness.Rejection(why, request.Device().Info().Limits.RejectData)
	}
	_ = request.Reject(reason)
	return why
}

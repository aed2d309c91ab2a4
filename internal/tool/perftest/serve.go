package perftest

import (
	"cmp"
	"context"
	"net"
	"net/netip"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/verbs"
)

// A caller has come to open a side channel, in one of the two ways.
type caller struct {
	conn    *net.TCPConn
	request verbs.Request
}

// turnAway does nothing to one that has been taken, and closed.
func (c caller) turnAway() {
	if c.conn != nil {
		_ = c.conn.Close()
	} else {
		_ = c.request.Reject(nil)
	}
}

type listener interface {
	addr() netip.AddrPort
	next(ctx context.Context) (caller, error)
	// close may be called again.
	close()
}

// A server is the end that has no host, until it has a peer.
type server struct {
	*job
	listener listener
	// device is that of the tests, unless the connection manager chooses. data is set for -R.
	device verbs.Device
	data   *dispatcher
}

// serve is the whole life of that end.
func (j *job) serve(ctx context.Context) error {
	s := &server{job: j}
	if err := s.listen(); err != nil {
		return err
	}
	defer s.listener.close()
	j.update(func(p *session.Progress) { p.State, p.Local = session.Listening, s.listener.addr() })
	j.printBanner()
	j.session.Ready()

	waiting, cancel := j.UntilFirstClient(ctx, s.listener.addr())
	first, err := s.listener.next(waiting)
	cancel()
	switch {
	case j.args.persist:
		return s.serveAll(ctx, first, err)
	case err != nil:
		return err
	case s.data == nil:
		s.listener.close()
	default:
		s.data.refuseCallers()
	}
	defer first.turnAway()
	return s.answer(ctx, j, first)
}

func (s *server) listen() (err error) {
	a := &s.args
	local := netip.AddrPortFrom(cmp.Or(a.source, netip.IPv4Unspecified()), uint16(a.port))
	if a.ipv6 && !a.source.IsValid() {
		local = netip.AddrPortFrom(netip.IPv6Unspecified(), local.Port())
	}
	if s.device, err = s.chooseDevice(local.Addr()); err != nil {
		return err
	}
	if a.sideByCM {
		s.data, err = listenCM(s.device, local, a)
		s.listener = s.data
		return err
	}
	if _, err := s.prepareToMeet(s.device); err != nil {
		return err
	}
	s.listener, err = s.listenTCP(local)
	return err
}

// answer runs a test with a caller, in the session of a job.
func (s *server) answer(ctx context.Context, in *job, c caller) error {
	if c.conn != nil {
		return in.runTest(ctx, guard.HandOverDevice(s.device, in.session), newTCPChannel(c.conn), nil)
	}
	request := guard.HandOver(c.request, in.session)
	accepting, cancel := s.UntilTimeout(ctx)
	defer cancel()
	side, err := openControl(request.Device(), func(qp verbs.QP) (verbs.ConnInfo, error) { return request.Accept(accepting, qp, verbs.ConnParams{}) })
	if err != nil {
		_ = request.Reject(harness.Rejection(err, request.Device().Info().Limits.RejectData)) // It fails if the accept has been tried.
		return harness.During("accepting the side channel", err)
	}
	return in.runTest(ctx, request.Device(), side, s.data)
}

// serveAll gives each client a session of its own.
func (s *server) serveAll(ctx context.Context, c caller, err error) error {
	for ; err == nil; c, err = s.listener.next(ctx) {
		child, c := s.newJob(), c
		child.faults = s.faults.ForClient()
		child.run = func(ctx context.Context) error { return child.faults.Verdict(s.answer(ctx, child, c)) }
		s.clients.Go(ctx, func() error {
			defer c.turnAway()
			defer func() { s.meter.AddTest(child.meter.Figures()) }()
			return s.session.RunChild(ctx, child)
		})
	}
	return s.clients.Wait(ctx, err)
}

package iwarp

import (
	"context"
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/verbstest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var loopback = netip.MustParseAddr("127.0.0.1")

func TestConformance(t *testing.T) {
	verbstest.Run(t, verbstest.Target{Device: New(Config{}), Addr: loopback, ChoosesFlows: true})
}

func TestConformanceOverIPv6PeerToPeer(t *testing.T) {
	verbstest.Run(t, verbstest.Target{Device: New(Config{Handshake: PeerToPeer}), Addr: testenv.NeedIPv6(t), ChoosesFlows: true})
}

func TestConformanceWithCRC(t *testing.T) {
	verbstest.Run(t, verbstest.Target{Device: crcDevice{New(Config{})}, Addr: loopback, ChoosesFlows: true})
}

// A crcDevice asks for CRCs on every connection.
type crcDevice struct{ verbs.Device }

type crcQP struct{ verbs.QP }

type crcListener struct{ verbs.Listener }

type crcRequest struct{ verbs.Request }

func (d crcDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	q, err := d.Device.CreateQP(config)
	return crcQP{q}, err
}

func (q crcQP) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	params.CRC = true
	return q.QP.Connect(ctx, route, params)
}

func (d crcDevice) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	l, err := d.Device.Listen(local, options...)
	return crcListener{l}, err
}

func (l crcListener) Next(ctx context.Context) (verbs.Request, error) {
	r, err := l.Listener.Next(ctx)
	return crcRequest{r}, err
}

func (r crcRequest) Accept(ctx context.Context, q verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	wrapped, _ := q.(crcQP)
	return r.Request.Accept(ctx, wrapped.QP, params)
}

func TestServerCanHaveThePortOfAClient(t *testing.T) {
	d, ctx := New(Config{}), testenv.Context(t)
	own := testenv.NeedRoCEAddr(t) // where no other program's client can have the port too
	first, err := d.Listen(netip.AddrPortFrom(own, 0))
	testenv.Must(t, err)
	testenv.CloseLater(t, first)
	rejected := make(chan error)
	go func() {
		var params verbs.ConnParams
		_, _, err := initiate(ctx, verbs.Route{Source: own, Remote: first.Addr()}, requestFor(Revision2, params), params)
		rejected <- err
	}()
	request, err := first.Next(ctx)
	testenv.Must(t, err)
	second, err := d.Listen(request.Info().Remote)
	testenv.Must(t, errors.Join(err, request.Reject(nil)))
	testenv.CloseLater(t, second)
	testenv.Fails(t, <-rejected, unix.ECONNREFUSED)
}

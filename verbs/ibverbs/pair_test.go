//go:build ibverbs && lab

package ibverbs

import (
	"net/netip"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

type connectedEnd struct {
	*qp
	info verbs.ConnInfo
}

// connectPair returns two QPs of the device that have been connected to each other. params are those of the active end.
func connectPair(t *testing.T, d *device, addr netip.Addr, params verbs.ConnParams) (active, passive connectedEnd) {
	t.Helper()
	ctx := testenv.Context(t)
	for _, end := range []*connectedEnd{&active, &passive} {
		domain, err := d.CreatePD()
		testenv.Must(t, err)
		testenv.CloseLater(t, domain)
		queue, err := d.CreateCQ(8)
		testenv.Must(t, err)
		testenv.CloseLater(t, queue)
		created, err := d.CreateQP(verbs.QPConfig{PD: domain, SendCQ: queue, RecvCQ: queue, SendDepth: 4, RecvDepth: 1})
		testenv.Must(t, err)
		testenv.CloseLater(t, created)
		end.qp, _ = created.(*qp)
	}
	listener, err := d.Listen(netip.AddrPortFrom(addr, 0))
	testenv.Must(t, err)
	testenv.CloseLater(t, listener)
	connected := make(chan error, 1)
	go func() {
		var err error
		active.info, err = active.Connect(ctx, verbs.Route{Remote: listener.Addr()}, params)
		connected <- err
	}()
	request, err := listener.Next(ctx)
	testenv.Must(t, err)
	passive.info, err = request.Accept(ctx, passive.qp, verbs.ConnParams{})
	testenv.Must(t, err)
	testenv.Must(t, <-connected)
	return active, passive
}

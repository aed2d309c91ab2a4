package kdapl

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func TestPrivateDataAndReuse(t *testing.T) {
	r := newRig(t)
	a, b := r.end(), r.end()
	requests, params := r.listen(PSPConsumer)
	params.PrivateData = []byte("hello")
	r.must(a.PostRecv(nil, 1))
	r.must(a.Connect(params))
	cr := r.expect(requests, ConnectionRequest).CR
	info := must(cr.Query())
	testenv.Equal(t, "the request", string(info.PrivateData) == "hello" && info.Qualifier == params.Qualifier && info.Remote.Addr() == loopback, true)
	r.must(cr.Reject([]byte("bye")))
	testenv.Equal(t, "the rejection", string(r.expect(a.ConnectEVD, ConnectionPeerRejected).PrivateData), "bye")

	r.must(a.Reset())
	r.completes(a.RecvEVD, 1, DTOFlushed)
	r.must(a.Connect(params))
	cr = r.expect(requests, ConnectionRequest).CR
	r.gives(0x80060026, cr.Accept(b.EP, make([]byte, 252)))
	r.must(cr.Accept(b.EP, []byte("ok")))
	testenv.Equal(t, "the acceptance", string(r.expect(a.ConnectEVD, ConnectionEstablished).PrivateData), "ok")
	testenv.Equal(t, "the acceptor's private data", len(r.expect(b.ConnectEVD, ConnectionEstablished).PrivateData), 0)
	testenv.Equal(t, "the addresses", must(a.EP.Query()).Local, must(b.EP.Query()).Remote)
}

func TestRejectionHasTheHeaderOfOpenFabrics(t *testing.T) {
	r := newRig(t)
	requests, params := r.listen(PSPConsumer)
	conn := must(net.Dial("tcp", netip.AddrPortFrom(loopback, params.Qualifier.port()).String()))
	testenv.CloseLater(t, conn)
	must(conn.Write([]byte("MPA ID Req Frame\x10\x02\x00\x09\x00\x04\x00\x04hello")))
	r.must(r.expect(requests, ConnectionRequest).CR.Reject([]byte("bye")))
	testenv.Equal(t, "the reply's private data", string(must(io.ReadAll(conn))[24:]), "\x02\x00\x02\x00bye")
}

func TestUsageDropsARequestBeforeItsPeerIsRejected(t *testing.T) {
	device, usage := &gatedDevice{Device: iwarp.New(iwarp.Config{})}, make(chan Usage, 1)
	r := rigOn(t, device, IAConfig{})
	device.rejecting = func() { usage <- r.ia.registry.Usage()[0] }
	requests, params := r.listen(PSPProvider)
	active := r.end()
	before := r.ia.registry.Usage()[0]

	r.must(active.Connect(params))
	r.must(r.expect(requests, ConnectionRequest).CR.Reject(nil))
	r.expect(active.ConnectEVD, ConnectionPeerRejected)
	testenv.Equal(t, "the usage", <-usage, before)
}

func TestFailuresToConnect(t *testing.T) {
	r := newRig(t)
	a := r.end()
	requests, params := r.listen(PSPConsumer)
	changed := func(change func(*ConnectParams)) error {
		p := params
		change(&p)
		return a.Connect(p)
	}
	r.gives(0x80060027, changed(func(p *ConnectParams) { p.Timeout = 0 }))
	r.gives(0x80090000, changed(func(p *ConnectParams) { p.QoS = 1 }))
	r.gives(0x80120061, changed(func(p *ConnectParams) { p.Addr = netip.Addr{} }))
	r.gives(0x80060028, changed(func(p *ConnectParams) { p.PrivateData = make([]byte, 252) }))
	testenv.Fails(t, errorOf(r.ia.CreatePSP(params.Qualifier, requests, PSPConsumer)), unix.EADDRINUSE, "DAT_CONN_QUAL_IN_USE")
	r.gives(0x80050014, errorOf(r.ia.CreatePSP(0, a.ConnectEVD, PSPConsumer)))

	for number, change := range map[EventNumber]func(*ConnectParams){
		ConnectionTimedOut:        func(p *ConnectParams) { p.Timeout = 10 * time.Millisecond },
		ConnectionNonPeerRejected: func(p *ConnectParams) { p.Addr = loopback.Next() },
		ConnectionUnreachable:     func(p *ConnectParams) { p.Addr = netip.IPv6Loopback() },
	} {
		r.must(changed(change))
		r.expect(a.ConnectEVD, number)
		testenv.Equal(t, "the state", must(a.EP.Query()).State, Disconnected)
		r.must(a.Reset())
	}
}

func TestGracefulDisconnectLetsRequestsFinish(t *testing.T) { gracefulDisconnect(newRig(t)) }

func gracefulDisconnect(r *rig) {
	t, size := r.T, min(32<<20, must(r.ia.Query()).MaxMessageSize) // more than the sockets hold
	for _, flags := range []CompletionFlags{0, Suppress} {
		a, b := r.pair()
		r.must(b.PostRecv(all(must(r.pz.CreateLMR(size, LocalWrite))), 1))
		r.must(b.PostRecv(nil, 2))
		r.must(a.PostSend(all(must(r.pz.CreateLMR(size, LocalRead))), 3, flags))
		r.must(a.Disconnect(Graceful))
		r.expect(a.ConnectEVD, ConnectionDisconnected)
		r.expect(b.ConnectEVD, ConnectionDisconnected)
		testenv.Equal(t, "the length", r.completes(b.RecvEVD, 1, DTOSuccess).Length, size)
		r.completes(b.RecvEVD, 2, DTOFlushed)
		if flags == 0 {
			r.completes(a.RequestEVD, 3, DTOSuccess)
		}
		r.empty(a.RequestEVD)
	}
}

func TestModifyKeepsReceives(t *testing.T) { modifyKeepsReceives(newRig(t)) }

func modifyKeepsReceives(r *rig) {
	a, b := r.end(), r.end()
	for cookie := range uint64(2) {
		r.must(b.PostRecv(all(r.blank(1)), cookie))
	}
	r.gives(0x80070000, b.Modify(EPConfig{PZ: r.pz, RecvEVD: b.RecvEVD, Attr: &EPAttr{RecvDTOs: 1}}), "receives posted")
	old := b.RecvEVD
	b.RecvEVD = r.evd(8, EVDDTO)
	r.must(b.Modify(b.EPConfig))
	r.empty(old)
	r.must(old.Free())
	r.connect(a, b)
	for cookie := range uint64(2) {
		r.must(a.PostSend(all(r.blank(1)), 0, 0))
		r.completes(b.RecvEVD, cookie, DTOSuccess)
	}
}

func TestHandoff(t *testing.T) {
	r := newRig(t)
	a, b := r.end(), r.end()
	front, params := r.listen(PSPProvider)
	back := r.evd(8, EVDCR)
	reserved := must(must(r.ia.CreateRSP(0, b.EP, back)).Query()).Qualifier
	r.must(a.Connect(params))
	cr := r.expect(front, ConnectionRequest).CR
	provided := must(cr.Query()).EP
	r.gives(0x80060025, cr.Handoff(1))
	r.must(cr.Handoff(reserved))
	r.gives(0x8005000c, errorOf(provided.Query()))
	r.gives(0x80050012, cr.Reject(nil))
	r.must(r.expect(back, ConnectionRequest).CR.Accept(nil, nil))
	r.expect(b.ConnectEVD, ConnectionEstablished)
	r.expect(a.ConnectEVD, ConnectionEstablished)
}

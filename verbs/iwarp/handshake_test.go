package iwarp

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

func afterKey(h wire.Handshake) string { return hex.EncodeToString(h.Append(nil)[16:]) }

func TestRequests(t *testing.T) {
	for _, c := range []struct {
		kind   Handshake
		params verbs.ConnParams
		want   string
	}{
		{Revision2, verbs.ConnParams{}, "1002000400010001"},
		{Revision2, verbs.ConnParams{CRC: true, IRD: 4, ORD: 2, PrivateData: []byte("A")}, "500200050004000241"},
		{PeerToPeer, verbs.ConnParams{}, "1002000480014001"},
		{Revision1, verbs.ConnParams{}, "00010000"},
	} {
		_, request, err := newSubject(t, Config{Handshake: c.kind}).connect(c.params, usualReply())
		testenv.Must(t, err)
		testenv.Equal(t, "the request", afterKey(request), c.want)
	}
}

func TestRepliesAreInKind(t *testing.T) {
	enhanced := func(ird, ord uint16, rtr wire.RTR) wire.Handshake {
		return wire.Handshake{Revision: 2, Enhanced: true, IRD: ird, ORD: ord, PeerToPeer: rtr != 0, RTR: rtr}
	}
	for _, c := range []struct {
		request wire.Handshake
		params  verbs.ConnParams
		want    string
	}{
		{usualRequest(), verbs.ConnParams{}, "1002000400010001"},
		{usualRequest(), verbs.ConnParams{CRC: true}, "5002000400010001"},
		{wire.Handshake{Revision: 1, CRC: true}, verbs.ConnParams{}, "40010000"},
		{wire.Handshake{Revision: 2}, verbs.ConnParams{}, "00020000"},
		{enhanced(2, 9, 0), verbs.ConnParams{IRD: 4, ORD: 4}, "1002000400090002"},
		{enhanced(1, 500, 0), verbs.ConnParams{}, "1002000400800001"},
		{enhanced(wire.Unnegotiated, wire.Unnegotiated, 0), verbs.ConnParams{}, "100200043fff3fff"},
		{enhanced(1, 1, wire.RTRWrite|wire.RTRRead), verbs.ConnParams{}, "1002000480018001"},
		{enhanced(1, 1, wire.RTRSend), verbs.ConnParams{}, "10020004c0010001"},
	} {
		_, reply := newSubject(t, Config{}).accept(c.request, c.params)
		testenv.Equal(t, "the reply", afterKey(reply), c.want)
	}
}

func TestFallsBackToRevision1(t *testing.T) {
	next, result := newSubject(t, Config{}).startConnect(verbs.ConnParams{})
	for _, peerToPeer := range []bool{false, true} {
		p := next()
		request := p.handshake(false)
		testenv.Equal(t, "the revision", request.Revision, 2)
		testenv.Equal(t, "being peer-to-peer", request.PeerToPeer, peerToPeer)
		testenv.Must(t, p.conn.Close())
	}
	last := next()
	testenv.Equal(t, "the last revision", last.handshake(false).Revision, 1)
	last.write(wire.Handshake{Reply: true, Revision: 1}.Append(nil))
	testenv.Must(t, <-result)
}

// Intel's driver resets a request that is not peer-to-peer, and sends nothing until it has an FPDU. Chelsio's
// answers "Read" to an offer of both, and then expects a Write.
func TestMeetsTheRulesOfIntelAndChelsio(t *testing.T) {
	next, result := newSubject(t, Config{}).startConnect(verbs.ConnParams{})
	first := next()
	first.handshake(false)
	testenv.Must(t, first.conn.SetLinger(0))
	testenv.Must(t, first.conn.Close())

	p, reply := next(), usualReply()
	testenv.Equal(t, "the RTR on offer", p.handshake(false).RTR, wire.RTRRead)
	reply.PeerToPeer, reply.RTR = true, wire.RTRRead
	p.write(reply.Append(nil))
	testenv.Must(t, <-result)
	h, _ := p.frame()
	testenv.Equal(t, "the first FPDU", h.Opcode, wire.OpReadRequest)
}

func TestRepliesThatCannotBeAgreed(t *testing.T) {
	reply := usualReply()
	reply.Markers = true
	p, _, err := newSubject(t, Config{}).connect(verbs.ConnParams{}, reply)
	testenv.Fails(t, err, unix.EOPNOTSUPP, "markers")
	p.expectEOF()

	reply = usualReply()
	reply.ORD = 200
	p, _, err = newSubject(t, Config{}).connect(verbs.ConnParams{}, reply)
	testenv.Fails(t, err, unix.EPROTO, "too little IRD")
	testenv.Equal(t, "the cause", p.terminate().Cause, wire.CauseTooLittleIRD)

	reply = usualReply()
	reply.PeerToPeer, reply.RTR = true, wire.RTRSend
	p, _, err = newSubject(t, Config{Handshake: PeerToPeer}).connect(verbs.ConnParams{}, reply)
	testenv.Fails(t, err, unix.EPROTO, "RTR")
	testenv.Equal(t, "the cause", p.terminate().Cause, wire.CauseNoCommonRTR)

	next, result := newSubject(t, Config{}).startConnect(verbs.ConnParams{})
	next().write([]byte("SSH-2.0-OpenSSH_9.2p1 Debian\r\n"))
	testenv.Fails(t, <-result, unix.EPROTO, "does not speak iWARP", "SSH-2.0")
}

func TestBadInitiatorsDoNotReachTheApplication(t *testing.T) {
	s := newSubject(t, Config{})
	l := s.listen()
	silent := dialRaw(t, l.Addr())
	for _, frame := range []string{"GET / HTTP/1.0\r\n\r\n\r\n", "MPA ID Req Frame\x00\x03\x00\x00", "MPA ID Rep Frame\x00\x01\x00\x00"} {
		p := dialRaw(t, l.Addr())
		p.write([]byte(frame))
		p.expectEOF()
	}
	wantsMarkers := dialRaw(t, l.Addr())
	wantsMarkers.write(wire.Handshake{Revision: 1, Markers: true}.Append(nil))
	testenv.Equal(t, "the reply to markers", afterKey(wantsMarkers.handshake(true)), "20010000")

	slow := dialRaw(t, l.Addr())
	for _, b := range usualRequest().Append(nil) {
		slow.write([]byte{b})
	}
	r, err := l.Next(s.ctx)
	testenv.Must(t, err)
	testenv.Equal(t, "the initiator", r.Info().Remote, inet.AddrPortOf(slow.conn.LocalAddr()))
	testenv.Must(t, r.Reject(nil))
	testenv.Equal(t, "the rejection", afterKey(slow.handshake(true)), "3002000400010001")
	testenv.Must(t, silent.conn.Close())
}

func TestSilentConnectionsMakeWayForARealOne(t *testing.T) {
	s := newSubject(t, Config{MaxHandshakes: 2})
	l := s.listen()
	oldest := dialRaw(t, l.Addr())
	dialRaw(t, l.Addr()).write([]byte("MPA ID Req"))
	initiator := dialRaw(t, l.Addr())
	initiator.write(usualRequest().Append(nil))
	r, err := l.Next(s.ctx)
	testenv.Must(t, err)
	testenv.Equal(t, "the initiator", r.Info().Remote, inet.AddrPortOf(initiator.conn.LocalAddr()))
	testenv.Must(t, r.Reject(nil))
	oldest.expectEOF()
}

func TestNudgesFollowAnUnansweredFirstMessage(t *testing.T) {
	s := newSubject(t, Config{})
	p, _, err := s.connect(verbs.ConnParams{}, usualReply())
	testenv.Must(t, err)
	s.post(verbs.SendRequest{Op: verbs.OpSend})
	for i, want := range []wire.Header{{Opcode: wire.OpSend, Last: true, MSN: 1}, emptyWrite, emptyWrite} {
		got, _ := p.frame()
		testenv.Equal(t, fmt.Sprint("FPDU ", i), got, want)
	}
}

func TestResponderWaitsForTheRTR(t *testing.T) {
	emptyRead := wire.ReadRequest{SinkSTag: 7}.Append(nil)
	for _, c := range []struct {
		kind    wire.RTR
		header  wire.Header
		payload []byte
		nextMSN uint32
	}{
		{wire.RTRWrite, wire.Header{Opcode: wire.OpWrite, Last: true, STag: 0xdead}, nil, 1},
		{wire.RTRRead, wire.Header{Opcode: wire.OpReadRequest, Last: true, MSN: 1}, emptyRead, 1},
		{wire.RTRSend, wire.Header{Opcode: wire.OpSend, Last: true, MSN: 1}, nil, 2},
	} {
		s, request := newSubject(t, Config{}), usualRequest()
		request.PeerToPeer, request.RTR = true, c.kind
		s.postRecv(8)
		p, _ := s.accept(request, verbs.ConnParams{})
		s.post(verbs.SendRequest{Op: verbs.OpSend})
		n, err := s.cq.Poll(make([]verbs.Completion, 1))
		testenv.Must(t, err)
		testenv.Equal(t, "the work done before the RTR", n, 0)

		p.send(c.header, c.payload)
		if c.kind == wire.RTRRead {
			response, _ := p.frame()
			testenv.Equal(t, "the response", response, wire.Header{Opcode: wire.OpReadResponse, Last: true, STag: 7})
		}
		testenv.Equal(t, "the first completion", s.wait().Op, verbs.OpSend)
		p.send(wire.Header{Opcode: wire.OpSend, Last: true, MSN: c.nextMSN}, []byte("hello"))
		testenv.Equal(t, "the first length received", s.wait().Length, 5)
	}
}

func TestInitiatorSendsTheChosenRTR(t *testing.T) {
	reply := usualReply()
	reply.PeerToPeer, reply.RTR = true, wire.RTRRead
	s := newSubject(t, Config{Handshake: PeerToPeer})
	p, _, err := s.connect(verbs.ConnParams{}, reply)
	testenv.Must(t, err)
	s.post(verbs.SendRequest{ID: 5, Op: verbs.OpRead, Local: s.first(2), Remote: verbs.Remote{Key: 0x100}})
	for msn, data := range []string{"", "ok"} {
		h, payload := p.message()
		testenv.Equal(t, "the MSN", h.MSN, uint32(msn+1))
		request := wire.ParseReadRequest(payload)
		testenv.Equal(t, "the length", int(request.Length), len(data))
		p.send(wire.Header{Opcode: wire.OpReadResponse, Last: true, STag: request.SinkSTag, Offset: request.SinkOffset}, []byte(data))
	}
	testenv.Equal(t, "the completed work", s.wait().ID, 5)
	testenv.Equal(t, "the data", string(s.memory[:2]), "ok")
}

func TestTOSReachesTheSocket(t *testing.T) {
	s := newSubject(t, Config{})
	_, _, err := s.connect(verbs.ConnParams{TOS: new(uint8(0x68))}, usualReply())
	testenv.Must(t, err)
	q, _ := s.qp.(*qp)
	tos, err := unix.GetsockoptInt(int(q.socket), unix.IPPROTO_IP, unix.IP_TOS)
	testenv.Must(t, err)
	testenv.Equal(t, "the TOS", tos, 0x68)
}

// overdue is a context whose deadline has passed, and whose timer is yet to fire.
type overdue struct{ context.Context }

func (overdue) Deadline() (time.Time, bool) { return time.Unix(1, 0), true }

func TestSocketThatTimesOutFirstGivesTheContextsCause(t *testing.T) {
	s, errLate := newSubject(t, Config{}), errors.New("late")
	ctx, cancel := context.WithTimeoutCause(s.ctx, 20*time.Millisecond, errLate)
	defer cancel()
	s.ctx = overdue{ctx}
	_, result := s.startConnect(verbs.ConnParams{})
	testenv.Fails(t, <-result, errLate)
}

func TestAddressesThatCannotWork(t *testing.T) {
	device, ctx := New(Config{}), testenv.Context(t)
	foreign := netip.MustParseAddr("203.0.113.1")
	_, err := device.Listen(netip.AddrPortFrom(foreign, 0))
	testenv.Fails(t, err, unix.EADDRNOTAVAIL, "cannot listen on 203.0.113.1")
	_, err = device.Resolve(ctx, foreign, netip.AddrPortFrom(loopback, 1))
	testenv.Fails(t, err, unix.EADDRNOTAVAIL)
	_, err = device.Resolve(ctx, netip.IPv6Loopback(), netip.AddrPortFrom(loopback, 1))
	testenv.Fails(t, err, unix.EINVAL, "families")
	_, err = device.Resolve(ctx, netip.Addr{}, netip.AddrPortFrom(loopback, 0))
	testenv.Fails(t, err, unix.EINVAL)
}

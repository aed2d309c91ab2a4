package verbstest

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

const (
	smallMTU = 256
	qkey     = 0x1234
)

func manualCases() []testCase {
	return []testCase{
		{name: "ByHand", run: byHand},
		{name: "Datagrams", needs: verbs.Datagrams, run: datagrams},
		{name: "DatagramsByPort", run: datagramsByPort},
	}
}

// localPath is that of the target's address.
func (s *suite) localPath() verbs.LocalPath {
	ports, err := s.Device.Ports()
	s.must(err)
	local := verbs.LocalPath{Port: 1, QKey: qkey}
	if s.info.Transport == verbs.RoCE {
		local.GID.Addr = s.Addr
	}
	for _, port := range ports {
		for _, gid := range port.GIDs {
			if gid.Addr.Unmap() == s.Addr && local.GID.Type != "RoCE v2" {
				local.Port, local.GID = port.Number, gid
			}
		}
	}
	return local
}

func (e *end) prepare() verbs.QPAddress {
	own, err := e.qp.Prepare(e.localPath())
	e.must(err)
	return own
}

func (e *end) connectTo(peer verbs.QPAddress) {
	info, err := e.qp.ConnectTo(peer, verbs.ConnParams{MTU: smallMTU, IRD: 2, ORD: 2})
	e.must(err)
	testenv.Equal(e, "the path MTU", info.Path.MTU, smallMTU)
}

func byHand(s *suite) {
	a, b := s.newEnd(), s.newEnd()
	_, err := a.qp.ConnectTo(verbs.QPAddress{QPN: 5}, verbs.ConnParams{MTU: smallMTU})
	if !s.info.Features.Has(verbs.ManualConnect) {
		testenv.Fails(s, err, unix.EOPNOTSUPP, "manual-connect")
		_, err = a.qp.Prepare(verbs.LocalPath{Port: 1})
		testenv.Fails(s, err, unix.EOPNOTSUPP, "manual-connect")
		return
	}
	testenv.Fails(s, err, unix.EINVAL, "after Prepare")
	atA, atB := a.prepare(), b.prepare()
	a.cannotPost(verbs.SendRequest{Op: verbs.OpSend}, unix.ENOTCONN)
	a.connectTo(atB)
	b.connectTo(atA)
	for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead} {
		a.performs(op, b)
		b.performs(op, a)
	}
	_, err = a.qp.ConnectTo(atB, verbs.ConnParams{MTU: smallMTU})
	testenv.Fails(s, err, unix.EINVAL, "comes once")
	a.postRecv(1)
	a.qp.Disconnect()
	a.expect(1, verbs.Flushed)
}

func (s *suite) newDatagramEnd() (*end, error) {
	e := &end{suite: s, pd: s.newPD(), cq: s.newCQ(4 * depth)}
	qp, err := s.Device.CreateQP(verbs.QPConfig{PD: e.pd, SendCQ: e.cq, RecvCQ: e.cq, SendDepth: depth, RecvDepth: depth, Datagram: true})
	if err == nil {
		e.qp = qp
		testenv.CloseLater(s, qp)
	}
	return e, err
}

// sendsDatagram returns the completion of its receive.
func (e *end) sendsDatagram(to *end, size int) verbs.Completion {
	source, inbox := e.register(size, 0).filled(byte(size)), to.register(verbs.GRHLen+size, verbs.LocalWrite)
	to.postRecv(1, inbox.all()...)
	e.do(verbs.SendRequest{Op: verbs.OpSendImmediate, Local: source.all(), Immediate: [4]byte{1, 2, 3, 4}})
	c := to.expect(1, verbs.Success)
	testenv.Equal(e, "the length", c.Length, len(inbox.bytes))
	testenv.Equal(e, "having the immediate data", c.SendImmediate && c.Immediate == [4]byte{1, 2, 3, 4}, true)
	e.sameBytes(inbox.bytes[verbs.GRHLen:], source.bytes)
	return c
}

func datagrams(s *suite) {
	var ends [3]*end
	var at [3]verbs.QPAddress
	for i := range ends {
		var err error
		ends[i], err = s.newDatagramEnd()
		s.must(err)
		at[i] = ends[i].prepare()
	}
	a, b, stranger := ends[0], ends[1], ends[2]
	a.connectTo(at[1])
	testenv.Equal(s, "the sender", a.sendsDatagram(b, smallMTU).SourceQPN, at[0].QPN)
	a.cannotPost(verbs.SendRequest{Op: verbs.OpSend, Local: a.register(smallMTU+1, 0).all()}, unix.EINVAL)
	a.cannotPost(verbs.SendRequest{Op: verbs.OpWrite}, unix.EINVAL)

	at[1].QKey++
	stranger.connectTo(at[1])
	b.postRecv(2, b.register(verbs.GRHLen, verbs.LocalWrite).all()...)
	stranger.do(verbs.SendRequest{Op: verbs.OpSend})
	a.do(verbs.SendRequest{Op: verbs.OpSend})
	testenv.Equal(s, "the sender that has the Q_Key", b.expect(2, verbs.Success).SourceQPN, at[0].QPN)
}

func datagramsByPort(s *suite) {
	a, err := s.newDatagramEnd()
	listener, cannotListen := s.Device.Listen(netip.AddrPortFrom(s.Addr, 0), verbs.ListenForDatagrams())
	if !s.info.Features.Has(verbs.Datagrams) {
		testenv.Fails(s, err, unix.EOPNOTSUPP, "datagrams")
		testenv.Fails(s, cannotListen, unix.EOPNOTSUPP, "datagrams")
		return
	}
	s.must(err)
	s.must(cannotListen)
	b, err := s.newDatagramEnd()
	s.must(err)
	result := a.startConnect(listener.Addr(), verbs.ConnParams{})
	request := s.next(listener)
	_, err = request.Accept(s.ctx, s.newEnd().qp, verbs.ConnParams{})
	testenv.Fails(s, err, unix.EINVAL, "datagram QP")
	info, err := request.Accept(s.ctx, b.qp, verbs.ConnParams{})
	s.must(err)
	s.must((<-result).err)

	first := a.sendsDatagram(b, 1)
	const resolvedQKey = 0x01234567
	b.connectTo(verbs.QPAddress{QPN: first.SourceQPN, LID: first.SourceLID, GID: netip.AddrFrom16(info.Remote.Addr().As16()), QKey: resolvedQKey})
	b.sendsDatagram(a, 100)

	s.must(listener.Close())
	s.listen() // which keeps a software device's socket open
	late, err := s.newDatagramEnd()
	s.must(err)
	testenv.Fails(s, (<-late.startConnect(listener.Addr(), verbs.ConnParams{})).err, unix.ECONNREFUSED)
}

package verbstest

import (
	"bytes"
	"context"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func connectionCases() []testCase {
	return []testCase{
		{name: "PrivateDataAndAddresses", run: privateDataAndAddresses},
		{name: "TooMuchPrivateData", run: tooMuchPrivateData},
		{name: "Reject", run: reject},
		{name: "NobodyListens", run: nobodyListens},
		{name: "PortInUse", run: portInUse},
		{name: "CancelConnect", run: cancelConnect},
		{name: "CancelNext", run: cancelNext},
		{name: "RequestOutlivesListener", run: requestOutlivesListener},
		{name: "AcceptorSendsFirst", run: acceptorSendsFirst},
		{name: "DisconnectFlushesBothEnds", run: disconnectFlushesBothEnds},
		{name: "LastSendSurvivesClose", run: lastSendSurvivesClose},
		{name: "OneConnectionForEachQP", run: oneConnectionForEachQP},
	}
}

// hasData allows for the zeros with which some transports pad private data.
func (s *suite) hasData(got, want []byte) {
	s.Helper()
	s.sameBytes(bytes.TrimRight(got, "\x00"), want)
}

func privateDataAndAddresses(s *suite) {
	asked := bytes.Repeat([]byte{'a'}, s.info.Limits.ConnectData)
	answered := bytes.Repeat([]byte{'b'}, s.info.Limits.AcceptData)
	listener := s.listen()
	result := s.newEnd().startConnect(listener.Addr(), verbs.ConnParams{PrivateData: asked, IRD: 2, ORD: 3})

	request := s.next(listener)
	offer := request.Info()
	s.hasData(offer.PrivateData, asked)
	testenv.Equal(s, "the request's device", request.Device().Info().Name, s.info.Name)
	testenv.Equal(s, "the matching IRD and ORD", [2]int{offer.IRD, offer.ORD}, [2]int{3, 2})
	passive, err := request.Accept(s.ctx, s.newEnd().qp, verbs.ConnParams{PrivateData: answered, IRD: 3, ORD: 2})
	s.must(err)

	active := <-result
	s.must(active.err)
	s.hasData(active.info.PrivateData, answered)
	testenv.Equal(s, "the agreed IRD and ORD", [2]int{active.info.IRD, active.info.ORD}, [2]int{2, 3})
	testenv.Equal(s, "the active end's peer", active.info.Remote, listener.Addr())
	testenv.Equal(s, "the passive end's address", passive.Local, listener.Addr())
	testenv.Equal(s, "the passive end's peer", passive.Remote, active.info.Local)
}

func tooMuchPrivateData(s *suite) {
	limits, listener, active, passive := s.info.Limits, s.listen(), s.newEnd(), s.newEnd()
	refused := <-active.startConnect(listener.Addr(), verbs.ConnParams{PrivateData: make([]byte, limits.ConnectData+1)})
	testenv.Fails(s, refused.err, unix.EINVAL, "private data")

	result := active.startConnect(listener.Addr(), verbs.ConnParams{})
	request := s.next(listener)
	testenv.Fails(s, request.Reject(make([]byte, limits.RejectData+1)), unix.EINVAL, "private data")
	_, err := request.Accept(s.ctx, passive.qp, verbs.ConnParams{PrivateData: make([]byte, limits.AcceptData+1)})
	testenv.Fails(s, err, unix.EINVAL, "private data")
	_, err = request.Accept(s.ctx, passive.qp, verbs.ConnParams{})
	s.must(err)
	s.must((<-result).err)
}

func reject(s *suite) {
	listener, active := s.listen(), s.newEnd()
	active.postRecv(1)
	result := active.startConnect(listener.Addr(), verbs.ConnParams{})
	request := s.next(listener)
	s.must(request.Reject([]byte("no room")))
	testenv.Fails(s, request.Reject(nil), unix.EINVAL)

	err := (<-result).err
	testenv.Fails(s, err, unix.ECONNREFUSED)
	rejection, ok := errors.AsType[*verbs.RejectError](err)
	testenv.Equal(s, "being a RejectError", ok, true)
	s.hasData(rejection.PrivateData, []byte("no room"))
	active.expect(1, verbs.Flushed)
}

func nobodyListens(s *suite) {
	listener := s.listen()
	s.must(listener.Close())
	active := s.newEnd()
	err := (<-active.startConnect(listener.Addr(), verbs.ConnParams{})).err
	testenv.Fails(s, err, unix.ECONNREFUSED)
	_, rejected := errors.AsType[*verbs.RejectError](err)
	testenv.Equal(s, "being a RejectError", rejected, false)
	testenv.Fails(s, active.ended(), unix.ECONNREFUSED)
}

func portInUse(s *suite) {
	first := s.listen()
	_, err := s.Device.Listen(first.Addr())
	testenv.Fails(s, err, unix.EADDRINUSE)

	s.must(first.Close())
	second, err := s.Device.Listen(first.Addr())
	s.must(err)
	s.must(second.Close())
}

func cancelConnect(s *suite) {
	errGaveUp := errors.New("gave up")
	s.each("ByContext", func(s *suite) {
		listener, patient := s.listen(), s.ctx
		ctx, cancel := context.WithCancelCause(patient)
		s.ctx = ctx
		result := s.newEnd().startConnect(listener.Addr(), verbs.ConnParams{})
		request := s.next(listener)
		cancel(errGaveUp)
		testenv.Fails(s, (<-result).err, errGaveUp)
		s.must(request.Reject(nil))
	})
	s.each("ByDisconnect", func(s *suite) {
		listener, active := s.listen(), s.newEnd()
		result := active.startConnect(listener.Addr(), verbs.ConnParams{})
		request := s.next(listener)
		active.qp.Disconnect()
		testenv.Fails(s, (<-result).err, verbs.ErrDisconnected)
		s.must(request.Reject(nil))
	})
}

func cancelNext(s *suite) {
	listener := s.listen()
	ctx, cancel := context.WithCancel(s.ctx)
	go cancel()
	_, err := listener.Next(ctx)
	testenv.Fails(s, err, context.Canceled)

	closed := make(chan error)
	go func() { closed <- listener.Close() }()
	_, err = listener.Next(s.ctx)
	testenv.Fails(s, err, unix.EINVAL, "closed")
	s.must(<-closed)
}

func requestOutlivesListener(s *suite) {
	listener, active, passive := s.listen(), s.newEnd(), s.newEnd()
	result := active.startConnect(listener.Addr(), verbs.ConnParams{})
	request := s.next(listener)
	s.must(listener.Close())
	_, err := request.Accept(s.ctx, passive.qp, verbs.ConnParams{})
	s.must(err)
	s.must((<-result).err)
	active.tell(passive)
}

// The greetings race the end of the initiator's handshake, so there are many tries.
func acceptorSendsFirst(s *suite) {
	const pairs = 32
	listener := s.listen()
	var checks []func()
	for range pairs {
		active, passive := s.newEnd(), s.newEnd()
		inbox, greeting := active.register(12, verbs.LocalWrite), passive.register(12, 0).filled(1)
		active.postRecv(1, inbox.part(0, 5))
		active.postRecv(2, inbox.part(5, 12))
		result := active.startConnect(listener.Addr(), verbs.ConnParams{})
		_, err := s.next(listener).Accept(s.ctx, passive.qp, verbs.ConnParams{})
		s.must(err)
		passive.post(verbs.SendRequest{ID: 1, Op: verbs.OpSend, Local: []verbs.SGE{greeting.part(0, 2), greeting.part(2, 5)}})
		passive.post(verbs.SendRequest{ID: 2, Op: verbs.OpSend, Local: []verbs.SGE{greeting.part(5, 12)}})
		s.must((<-result).err)
		checks = append(checks, func() {
			for _, e := range []*end{passive, active} {
				e.expect(1, verbs.Success)
				e.expect(2, verbs.Success)
			}
			s.sameBytes(inbox.bytes, greeting.bytes)
		})
	}
	for _, check := range checks {
		check()
	}
}

func disconnectFlushesBothEnds(s *suite) {
	active, passive := s.newPair()
	s.must(active.qp.Err())
	for _, e := range []*end{active, passive} {
		e.postRecv(1)
		e.postRecv(2)
	}
	active.qp.Disconnect()
	active.qp.Disconnect()
	for _, e := range []*end{active, passive} {
		e.expect(1, verbs.Flushed)
		e.expect(2, verbs.Flushed)
	}
	testenv.Fails(s, active.ended(), verbs.ErrDisconnected)
	testenv.Fails(s, passive.ended(), verbs.ErrPeerDisconnected)

	passive.postRecv(3)
	passive.expect(3, verbs.Flushed)
	passive.post(verbs.SendRequest{ID: 4, Op: verbs.OpSend, Flags: verbs.Unsignaled})
	passive.expect(4, verbs.Flushed)
}

func lastSendSurvivesClose(s *suite) {
	active, passive := s.newPair()
	inbox, message := passive.register(1<<20, verbs.LocalWrite), active.register(1<<20, 0).filled(1)
	passive.postRecv(1, inbox.all()...)
	active.do(verbs.SendRequest{Op: verbs.OpSend, Local: message.all()})
	active.qp.Disconnect()
	passive.expect(1, verbs.Success)
	s.sameBytes(inbox.bytes, message.bytes)
}

func oneConnectionForEachQP(s *suite) {
	_, err := s.newEnd().qp.PostSend([]verbs.SendRequest{{Op: verbs.OpSend}})
	testenv.Fails(s, err, unix.ENOTCONN)

	active, passive := s.newPair()
	again := <-active.startConnect(netip.AddrPortFrom(s.Addr, 1), verbs.ConnParams{})
	testenv.Fails(s, again.err, unix.EINVAL)
	active.tell(passive)
}

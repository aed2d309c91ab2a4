package roce

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce/internal/rc"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

func TestPassiveEndUnderLoss(t *testing.T) {
	s := newScene(t, Config{})
	l := s.listen()
	q, _ := s.newQP()
	asked := s.request(rawID)
	asked.TOS = 0x68
	s.tell(asked)
	s.tell(asked)
	testenv.Equal(t, "whom the MRA is for", s.awaitMessage(wire.MRA).RemoteID, rawID)

	result := s.accept(s.next(l), q)
	reply := s.awaitMessage(wire.REP)
	testenv.Equal(t, "the repeated REP", s.awaitMessage(wire.REP).LocalID, reply.LocalID)
	s.ping(reply.QPN, reply.PSN) // in the place of the RTU
	testenv.Must(t, <-result)
	testenv.Equal(t, "the TOS", s.tos, 0x68)

	for range 2 {
		s.tell(wire.Message{Attribute: wire.DREQ, LocalID: rawID, RemoteID: reply.LocalID, QPN: reply.QPN})
		testenv.Equal(t, "whom the DREP is for", s.awaitMessage(wire.DREP).RemoteID, rawID)
	}
	testenv.Fails(t, q.Err(), verbs.ErrPeerDisconnected)

	s.tell(asked) // too late to be a new request
	s.tell(s.request(rawID + 1))
	testenv.Must(t, s.next(l).Reject([]byte("no")))
	for range 2 {
		refusal := s.awaitMessage(wire.REJ)
		testenv.Equal(t, "the REJ", [2]uint32{refusal.RemoteID, uint32(refusal.PrivateData[0])}, [2]uint32{rawID + 1, 'n'})
		s.tell(s.request(rawID + 1))
	}
}

func TestActiveEndUnderLoss(t *testing.T) {
	s := newScene(t, Config{})
	q, cq := s.newQP()
	result := s.connect(q, verbs.ConnParams{TOS: new(uint8(0x6a))})
	asked := s.awaitMessage(wire.REQ)
	testenv.Equal(t, "the repeated REQ", s.awaitMessage(wire.REQ).LocalID, asked.LocalID)
	s.tell(wire.Message{Attribute: wire.REJ, RemoteID: asked.LocalID, Reason: wire.ReasonMTU})
	for asked.MTU != 2048 {
		asked = s.awaitMessage(wire.REQ)
	}
	s.tell(wire.Message{Attribute: wire.MRA, RemoteID: asked.LocalID, Timeout: 24})
	for range 2 {
		s.tell(wire.Message{Attribute: wire.REP, LocalID: rawID, RemoteID: asked.LocalID, QPN: rawQPN, PSN: 5, IRD: 1})
		testenv.Equal(t, "whom the RTU is for", s.awaitMessage(wire.RTU).RemoteID, rawID)
	}
	testenv.Must(t, <-result)

	s.postSend(q)
	send, _ := s.await(wire.SendOnly)
	testenv.Equal(t, "the Send", [3]int{int(send.QPN), int(send.PSN), int(s.tos)}, [3]int{rawQPN, 5, 0x6a})
	// The ACK is lost, but the DREQ has it too.
	s.tell(wire.Message{
		Attribute: wire.DREQ, LocalID: rawID, RemoteID: asked.LocalID, QPN: asked.QPN,
		PrivateData: binary.BigEndian.AppendUint32([]byte(finalAckMark), uint32(wire.ACK)<<24|5),
	})
	testenv.Equal(t, "the status", s.status(cq), verbs.Success)
}

func TestUnfitRequestsAreRejected(t *testing.T) {
	s := newScene(t, Config{})
	s.listen()
	for reason, spoil := range map[wire.Reason]func(*wire.Message){
		wire.ReasonNoListener: func(m *wire.Message) { m.Dest = netip.AddrPortFrom(s.ours, 2) },
		wire.ReasonGID:        func(m *wire.Message) { m.Source = netip.MustParseAddrPort("10.0.0.1:2") },
		wire.ReasonMTU:        func(m *wire.Message) { m.MTU = 8192 },
	} {
		m := s.request(rawID)
		spoil(&m)
		s.tell(m)
		testenv.Equal(t, "the reason", s.awaitMessage(wire.REJ).Reason, reason)
	}
}

func TestClientThatGaveUpFailsItsAccept(t *testing.T) {
	s := newScene(t, Config{})
	l := s.listen()
	q, _ := s.newQP()
	s.tell(s.request(rawID))
	result := s.accept(s.next(l), q)
	s.tell(wire.Message{Attribute: wire.REJ, LocalID: rawID, Reason: wire.ReasonTimeout})
	testenv.Fails(t, <-result, unix.ECONNRESET, "left before")
}

func TestUnansweredRequestsHoldBoundedMemory(t *testing.T) {
	s := newScene(t, Config{MaxHandshakes: 8})
	l := s.listen()
	const flood = 3 * pastRequests
	for id := uint32(1); id <= flood; id++ {
		s.tell(s.request(id))
		s.tell(s.request(id))
		s.awaitMessage(wire.MRA)
		if id%2 == 0 {
			testenv.Must(t, s.next(l).Reject(nil))
		}
	}
	s.device.mu.Lock()
	defer s.device.mu.Unlock()
	testenv.Equal(t, "the requests that are kept", len(s.device.requests), pastRequests+7)
}

func TestBadPacketsAreCountedAndDisturbNothing(t *testing.T) {
	s := newScene(t, Config{})
	q, _, reply := s.connected()
	fatal := wire.Header{Opcode: wire.WriteMiddle, QPN: reply.QPN, PSN: reply.PSN}
	goodbye := wire.Message{Attribute: wire.DREQ, LocalID: rawID, RemoteID: reply.LocalID, QPN: reply.QPN}

	s.write(nil)
	s.write(make([]byte, 16))
	s.write(make([]byte, 60000))
	damaged := s.packet(fatal)
	damaged[len(damaged)-1] ^= 1
	s.write(damaged)
	forger := s.withNewPeer()
	forger.write(forger.packet(fatal))
	forger.tell(goodbye)
	forger.awaitMessage(wire.DREP)
	fatal.QPN ^= 1
	s.write(s.packet(fatal))
	s.tell(wire.Message{Attribute: wire.REJ, LocalID: rawID + 1, RemoteID: reply.LocalID})
	goodbye.QPN ^= 1
	s.tell(goodbye)

	s.ping(reply.QPN, reply.PSN)
	testenv.Must(t, q.Err())
	counters, _ := q.Packets()
	testenv.Equal(t, "the counters", counters, verbs.PacketCounters{Sent: 1, Received: 1, ICRCErrors: 1})
	ports, err := s.device.Ports()
	testenv.Must(t, err)
	testenv.Equal(t, "the drops", *ports[0].Drops, verbs.Drops{Malformed: 3, Stray: 5, ICRCErrors: 1})
}

func TestCongestionMarkDrawsACNP(t *testing.T) {
	s := newScene(t, Config{})
	q, _, reply := s.connected()
	s.set(unix.IP_TOS, 3)
	s.write(s.packet(wire.Header{Opcode: wire.WriteOnly, QPN: reply.QPN, PSN: reply.PSN}))
	cnp, _ := s.await(wire.CNP)
	testenv.Equal(t, "whom it is for", cnp.QPN, rawQPN)
	testenv.Equal(t, "its DSCP", s.tos>>2, 48)
	counters, _ := q.Packets()
	testenv.Equal(t, "the counters", counters, verbs.PacketCounters{Sent: 1, Received: 1, ECNMarks: 1, CNPsSent: 1})
}

func TestMarksAreSeenOnASocketThatHadDoneWithout(t *testing.T) {
	s := newScene(t, Config{})
	l := s.listen()
	first, reply := s.acceptFrom(l, rawID)
	s.ping(reply.QPN, reply.PSN)
	first.socket.mu.Lock()
	testenv.Equal(t, "reading control messages", first.socket.mode.wantsControl(), false)
	first.socket.mu.Unlock()

	second, reply := s.acceptFrom(l, rawID+1)
	s.write(s.packet(wire.Header{Opcode: wire.CNP, QPN: reply.QPN}))
	testenv.Eventually(t, "the CNP", func() bool {
		counters, _ := second.Packets()
		return counters.CNPsReceived == 1
	})
	testenv.Equal(t, "the QPs that may yet use ECN", second.socket.mode.unheard.Load(), 1)
	for i, tos := range []int{2, 2, 3} {
		s.set(unix.IP_TOS, tos)
		s.ping(reply.QPN, reply.PSN.Add(i))
	}
	counters, _ := second.Packets()
	testenv.Equal(t, "the marks", counters.ECNMarks, 1)
}

func TestPeerThatVanishesIsATimeout(t *testing.T) {
	s := newScene(t, Config{})
	q, cq, _ := s.connected()
	testenv.Must(t, s.socket.Close())
	s.postSend(q)
	testenv.Equal(t, "the status", s.status(cq), verbs.RetriesExceeded)
	testenv.Fails(t, q.Err(), unix.ETIMEDOUT, "sent 8 times")
}

func TestSocketIsBoundOnlyWhileItIsNeeded(t *testing.T) {
	s := newScene(t, Config{})
	_, err := s.device.Listen(netip.AddrPortFrom(s.theirs, 1))
	testenv.Fails(t, err, unix.EADDRINUSE, "4791", "another krpingd", "rdma_rxe", "src=")

	testenv.Must(t, s.socket.Close())
	q, _ := s.newQP()
	testenv.Fails(t, <-s.connect(q, verbs.ConnParams{}), unix.ECONNREFUSED)
	free, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(s.ours, wire.Port)))
	testenv.Must(t, err)
	testenv.Must(t, free.Close())
}

// A server admits others to its port only after it has bound, and a client may come in between.
func TestClientWaitsToBeAdmittedToAPort(t *testing.T) {
	s := newScene(t, Config{})
	server, err := s.socket.SyscallConn()
	testenv.Must(t, err)
	admit := func(on int) {
		_ = server.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, on) })
	}
	testenv.Eventually(t, "a bind", func() bool { // a busy machine may admit too late
		admit(0)
		var late sync.WaitGroup
		defer late.Wait()
		late.Go(func() {
			time.Sleep(bindMoment / 2)
			admit(1)
		})
		client, err := s.device.acquire(s.theirs, true)
		if err == nil {
			client.release()
		}
		return err == nil
	})
}

func TestPastRequestsKeepNoSocket(t *testing.T) {
	s := newScene(t, Config{})
	l := s.listen()
	q, _ := s.acceptFrom(l, rawID)
	q.Disconnect()
	s.tell(s.request(rawID + 1))
	testenv.Must(t, s.next(l).Reject(nil))
	s.device.mu.Lock()
	defer s.device.mu.Unlock()
	testenv.Equal(t, "the requests", len(s.device.requests), 2)
	for _, r := range s.device.requests {
		testenv.Equal(t, "the socket", r.socket, nil)
	}
}

func TestDeadConnectionsLeaveTheWindowToOthers(t *testing.T) {
	s := newScene(t, Config{})
	l := s.listen()
	var qps []verbs.QP
	for id := range uint32(20) {
		q, _ := s.newQP()
		s.tell(s.request(id + 1))
		result := s.accept(s.next(l), q)
		reply := s.awaitMessage(wire.REP)
		for reply.RemoteID != id+1 {
			reply = s.awaitMessage(wire.REP)
		}
		s.tell(wire.Message{Attribute: wire.RTU, LocalID: id + 1, RemoteID: reply.LocalID})
		testenv.Must(t, <-result)
		qps = append(qps, q)
	}
	testenv.Must(t, s.socket.Close())
	const localDMAKey = 0xff
	for _, q := range qps {
		_, err := q.PostSend([]verbs.SendRequest{{Op: verbs.OpWrite, Local: []verbs.SGE{{Bytes: make([]byte, 1<<20), Key: localDMAKey}}}})
		testenv.Must(t, err)
	}
	testenv.Eventually(t, "a timeout on each", func() bool {
		return !slices.ContainsFunc(qps, func(q verbs.QP) bool {
			counters, _ := q.Packets()
			return counters.Timeouts == 0
		})
	})
	first, _ := qps[0].(*qp)
	// The last to time out serves the line only after it has let go of its lock.
	testenv.Eventually(t, "a window that is all free", func() bool {
		allowance := first.window.take(false)
		first.window.adjust(-allowance, nil, rc.Feedback{}, 0)
		return allowance == first.window.Size()
	})
	testenv.Must(t, first.Err()) // so it is not their end that has freed it
}

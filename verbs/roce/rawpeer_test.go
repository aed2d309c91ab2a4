package roce

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const rawID, rawQPN = 7, 9

// A scene is a device, and a peer that the test plays on a plain socket.
type scene struct {
	*testing.T
	ctx          context.Context
	device       *device
	ours, theirs netip.Addr
	socket       *net.UDPConn
	batch        *wire.Batch
	// tos and sourcePort are those of the last packet that the peer has had.
	tos        uint8
	sourcePort uint16
}

func newScene(t *testing.T, config Config) *scene {
	t.Parallel()
	d, _ := New(config).(*device)
	s := &scene{T: t, ctx: testenv.Context(t), device: d, ours: testenv.NeedRoCEAddr(t)}
	return s.withNewPeer()
}

func (s scene) withNewPeer() *scene {
	var err error
	s.theirs, s.batch = testenv.NeedRoCEAddr(s), new(wire.Batch)
	s.socket, err = net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(s.theirs, wire.Port)))
	testenv.Must(s, err)
	s.Cleanup(func() { _ = s.socket.Close() })
	s.set(unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO)
	s.set(unix.IP_RECVTOS, 1)
	return &s
}

func (s *scene) set(option, value int) {
	raw, err := s.socket.SyscallConn()
	testenv.Must(s, err)
	testenv.Must(s, raw.Control(func(fd uintptr) { testenv.Must(s, unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, option, value)) }))
}

func (s *scene) write(packet []byte) {
	_, err := s.socket.WriteToUDPAddrPort(packet, netip.AddrPortFrom(s.ours, wire.Port))
	testenv.Must(s, err)
}

func (s *scene) packet(h wire.Header) []byte { return s.packetWith(h, nil) }

func (s *scene) packetWith(h wire.Header, payload []byte) []byte {
	s.batch.Reset(inet.AddrPortOf(s.socket.LocalAddr()), s.ours, false)
	s.batch.Add(&h, payload)
	return s.batch.Runs()[0].Bytes
}

func (s *scene) tell(m wire.Message) {
	s.batch.Reset(netip.AddrPortFrom(s.theirs, wire.Port), s.ours, false)
	s.batch.AddMessage(&m)
	s.write(s.batch.Runs()[0].Bytes)
}

// await skips other packets, since any may be repeated.
func (s *scene) await(op wire.Opcode) (h wire.Header, payload []byte) {
	s.Helper()
	testenv.Must(s, s.socket.SetReadDeadline(time.Now().Add(testenv.Patience)))
	for packet, control := make([]byte, wire.MaxPacket), make([]byte, 64); ; {
		n, _, _, from, err := s.socket.ReadMsgUDPAddrPort(packet, control)
		testenv.Must(s, err)
		payload, err = h.Parse(packet[:n])
		testenv.Must(s, err)
		if h.Opcode == op {
			s.tos, s.sourcePort = control[unix.CmsgLen(0)], from.Port()
			return h, payload
		}
	}
}

func (s *scene) awaitMessage(attribute wire.Attribute) wire.Message {
	s.Helper()
	for {
		_, mad := s.await(wire.Datagram)
		m, err := wire.ParseMessage(mad)
		testenv.Must(s, err)
		if m.Attribute == attribute {
			return m
		}
	}
}

func (s *scene) newQP() (verbs.QP, verbs.CQ) {
	pd, err := s.device.CreatePD()
	testenv.Must(s, err)
	cq, err := s.device.CreateCQ(8)
	testenv.Must(s, err)
	q, err := s.device.CreateQP(verbs.QPConfig{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: 4, RecvDepth: 4})
	testenv.Must(s, err)
	testenv.CloseLater(s, q)
	return q, cq
}

func (s *scene) listen() verbs.Listener {
	l, err := s.device.Listen(netip.AddrPortFrom(s.ours, 1))
	testenv.Must(s, err)
	testenv.CloseLater(s, l)
	return l
}

func (s *scene) request(id uint32) wire.Message {
	return wire.Message{
		Attribute: wire.REQ, LocalID: id, QPN: rawQPN, IRD: 1, ORD: 1,
		Path: wire.Path{Source: netip.AddrPortFrom(s.theirs, 2), Dest: netip.AddrPortFrom(s.ours, 1), MTU: 1024, AckTimeout: leastAckTimeout},
	}
}

func (s *scene) next(l verbs.Listener) verbs.Request {
	r, err := l.Next(s.ctx)
	testenv.Must(s, err)
	return r
}

func (s *scene) accept(r verbs.Request, q verbs.QP) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := r.Accept(s.ctx, q, verbs.ConnParams{})
		result <- err
	}()
	return result
}

func (s *scene) connect(q verbs.QP, params verbs.ConnParams) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := q.Connect(s.ctx, verbs.Route{Source: s.ours, Remote: netip.AddrPortFrom(s.theirs, 1)}, params)
		result <- err
	}()
	return result
}

// connected returns a QP that has accepted the peer, and its REP.
func (s *scene) connected() (verbs.QP, verbs.CQ, wire.Message) {
	l := s.listen()
	q, cq := s.newQP()
	s.tell(s.request(rawID))
	result := s.accept(s.next(l), q)
	reply := s.awaitMessage(wire.REP)
	s.tell(wire.Message{Attribute: wire.RTU, LocalID: rawID, RemoteID: reply.LocalID})
	testenv.Must(s, <-result)
	return q, cq, reply
}

// ping has the device acknowledge an empty Write, and so all that came before it.
func (s *scene) ping(qpn uint32, psn wire.PSN) {
	s.Helper()
	s.write(s.packet(wire.Header{Opcode: wire.WriteOnly, QPN: qpn, PSN: psn, AckRequest: true}))
	ack, _ := s.await(wire.Acknowledge)
	testenv.Equal(s, "the acknowledgement", [2]int{int(ack.PSN), int(ack.Syndrome)}, [2]int{int(psn), int(wire.ACK)})
}

func (s *scene) postSend(q verbs.QP) {
	_, err := q.PostSend([]verbs.SendRequest{{Op: verbs.OpSend}})
	testenv.Must(s, err)
}

func (s *scene) status(cq verbs.CQ) verbs.Status {
	var out [1]verbs.Completion
	_, err := cq.Wait(s.ctx, out[:])
	testenv.Must(s, err)
	return out[0].Status
}

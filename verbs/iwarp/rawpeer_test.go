package iwarp

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/netip"
	"testing"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// A subject is a QP under test, with one region that is open to everything.
type subject struct {
	*testing.T
	ctx    context.Context
	device verbs.Device
	pd     verbs.PD
	cq     verbs.CQ
	qp     verbs.QP
	mr     verbs.MR
	memory []byte
}

const subjectMemory, subjectDepth = 32 << 20, 2 * maxFrames

func newSubject(t *testing.T, config Config) *subject { return newSubjectOf(t, config, subjectMemory) }

func newSubjectOf(t *testing.T, config Config, size int) *subject {
	s := &subject{T: t, ctx: testenv.Context(t), device: New(config), memory: make([]byte, size)}
	var err error
	s.pd, err = s.device.CreatePD()
	testenv.Must(t, err)
	s.cq, err = s.device.CreateCQ(16)
	testenv.Must(t, err)
	s.mr, err = s.pd.Register(s.memory, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)
	testenv.Must(t, err)
	s.createQP()
	return s
}

func (s *subject) createQP() {
	var err error
	s.qp, err = s.device.CreateQP(verbs.QPConfig{PD: s.pd, SendCQ: s.cq, RecvCQ: s.cq, SendDepth: subjectDepth, RecvDepth: 8, MaxSGEs: 2})
	testenv.Must(s, err)
	testenv.CloseLater(s, s.qp)
}

func (s *subject) first(length int) []verbs.SGE {
	return []verbs.SGE{{Bytes: s.memory[:length], Key: s.mr.LocalKey()}}
}

func (s *subject) post(requests ...verbs.SendRequest) {
	_, err := s.qp.PostSend(requests)
	testenv.Must(s, err)
}

func (s *subject) postRecv(length int) {
	_, err := s.qp.PostRecv([]verbs.RecvRequest{{Local: s.first(length)}})
	testenv.Must(s, err)
}

func (s *subject) wait() verbs.Completion {
	var out [1]verbs.Completion
	_, err := s.cq.Wait(s.ctx, out[:])
	testenv.Must(s, err)
	return out[0]
}

func (s *subject) ended() error {
	select {
	case <-s.qp.Done():
	case <-s.ctx.Done():
	}
	return s.qp.Err()
}

func (s *subject) listen() verbs.Listener {
	l, err := s.device.Listen(netip.AddrPortFrom(loopback, 0))
	testenv.Must(s, err)
	testenv.CloseLater(s, l)
	return l
}

// A rawPeer is a TCP socket on which a test speaks iWARP by hand.
type rawPeer struct {
	*testing.T
	conn   *net.TCPConn
	reader *bufio.Reader
	crc    bool
}

func newRawPeer(t *testing.T, conn *net.TCPConn, err error) *rawPeer {
	testenv.Must(t, err)
	deadline, _ := testenv.Context(t).Deadline()
	testenv.Must(t, conn.SetDeadline(deadline))
	t.Cleanup(func() { _ = conn.Close() })
	return &rawPeer{T: t, conn: conn, reader: bufio.NewReaderSize(conn, wire.MaxFrameLen)}
}

func dialRaw(t *testing.T, to netip.AddrPort) *rawPeer {
	conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(to))
	return newRawPeer(t, conn, err)
}

func usualRequest() wire.Handshake {
	return wire.Handshake{Revision: 2, Enhanced: true, IRD: 1, ORD: 1}
}

func usualReply() wire.Handshake {
	reply := usualRequest()
	reply.Reply = true
	return reply
}

// accept has a raw initiator connect to the subject, and returns the subject's reply.
func (s *subject) accept(request wire.Handshake, params verbs.ConnParams) (*rawPeer, wire.Handshake) {
	l := s.listen()
	p := dialRaw(s.T, l.Addr())
	p.write(request.Append(nil))
	r, err := l.Next(s.ctx)
	testenv.Must(s, err)
	_, err = r.Accept(s.ctx, s.qp, params)
	testenv.Must(s, err)
	reply := p.handshake(true)
	p.crc = reply.CRC
	return p, reply
}

// startConnect has the subject connect to a raw listener. next takes its TCP connections.
func (s *subject) startConnect(params verbs.ConnParams) (next func() *rawPeer, result <-chan error) {
	l, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(loopback, 0)))
	testenv.Must(s, err)
	testenv.CloseLater(s, l)
	done := make(chan error, 1)
	go func() {
		_, err := s.qp.Connect(s.ctx, verbs.Route{Remote: inet.AddrPortOf(l.Addr())}, params)
		done <- err
	}()
	return func() *rawPeer {
		conn, err := l.AcceptTCP()
		return newRawPeer(s.T, conn, err)
	}, done
}

// connect has the subject connect to a raw responder, and returns its request and its result.
func (s *subject) connect(params verbs.ConnParams, reply wire.Handshake) (*rawPeer, wire.Handshake, error) {
	next, result := s.startConnect(params)
	p := next()
	request := p.handshake(false)
	p.write(reply.Append(nil))
	p.crc = request.CRC || reply.CRC
	return p, request, <-result
}

func (p *rawPeer) write(b []byte) {
	_, err := p.conn.Write(b)
	testenv.Must(p, err)
}

func (p *rawPeer) handshake(reply bool) wire.Handshake {
	h, err := readHandshake(p.conn, reply)
	testenv.Must(p, err)
	return h
}

func (p *rawPeer) send(h wire.Header, payload []byte) {
	p.write(wire.AppendFrame(nil, h, payload, p.crc))
}

func (p *rawPeer) frame() (wire.Header, []byte) {
	p.Helper()
	start, err := p.reader.Peek(wire.MinFrameLen)
	testenv.Must(p, err)
	frame := make([]byte, wire.FrameLen(start))
	_, err = io.ReadFull(p.reader, frame)
	testenv.Must(p, err)
	testenv.Equal(p, "having a good CRC", wire.GoodCRC(frame), p.crc)
	h, cause := wire.ParseHeader(frame[:wire.HeaderLen(frame)])
	testenv.Equal(p, "the cause", cause, wire.NoCause)
	return h, frame[wire.HeaderLen(frame):][:h.PayloadLen]
}

var emptyWrite = wire.Header{Opcode: wire.OpWrite, Last: true, STag: 1}

// message returns the next FPDU that is not a nudge.
func (p *rawPeer) message() (wire.Header, []byte) {
	p.Helper()
	for {
		if h, payload := p.frame(); h != emptyWrite {
			return h, payload
		}
	}
}

// terminate reads up to a Terminate in the standard form, which must be the last FPDU.
func (p *rawPeer) terminate() wire.Terminate {
	p.Helper()
	h, payload := p.frame()
	for h.Opcode != wire.OpTerminate {
		h, payload = p.frame()
	}
	testenv.Equal(p, "the header", h, wire.Header{Opcode: wire.OpTerminate, Last: true, MSN: 1, PayloadLen: len(payload)})
	message, err := wire.ParseTerminate(payload)
	testenv.Must(p, err)
	testenv.Equal(p, "being in siw's form", message.Siw, false)
	p.expectEOF()
	return message
}

func (p *rawPeer) expectEOF() {
	p.Helper()
	_, err := p.reader.ReadByte()
	testenv.Fails(p, err, io.EOF)
}

package verbstest

import (
	"bytes"
	"math/rand/v2"
	"net/netip"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

const (
	depth     = 64
	sges      = 4
	allAccess = verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite
)

// An end is a QP with its PD and its one CQ. Its objects are closed when the test ends.
type end struct {
	*suite
	pd verbs.PD
	cq verbs.CQ
	qp verbs.QP
}

func (s *suite) newPD() verbs.PD {
	pd, err := s.Device.CreatePD()
	s.must(err)
	testenv.CloseLater(s, pd)
	return pd
}

func (s *suite) newCQ(depth int) verbs.CQ {
	cq, err := s.Device.CreateCQ(depth)
	s.must(err)
	testenv.CloseLater(s, cq)
	return cq
}

func (s *suite) newEnd() *end { return s.newEndOn(s.newPD(), s.newCQ(4*depth), nil) }

func (s *suite) newEndOn(pd verbs.PD, cq verbs.CQ, srq verbs.SRQ) *end {
	qp, err := s.Device.CreateQP(verbs.QPConfig{
		PD: pd, SendCQ: cq, RecvCQ: cq, SRQ: srq, SendDepth: depth, RecvDepth: depth, MaxSGEs: sges,
	})
	s.must(err)
	testenv.CloseLater(s, qp)
	return &end{suite: s, pd: pd, cq: cq, qp: qp}
}

func (s *suite) listen() verbs.Listener {
	listener, err := s.Device.Listen(netip.AddrPortFrom(s.Addr, 0))
	s.must(err)
	s.Cleanup(func() { _ = listener.Close() }) // some tests close it themselves
	return listener
}

type connectResult struct {
	info verbs.ConnInfo
	err  error
}

func (e *end) startConnect(to netip.AddrPort, params verbs.ConnParams) <-chan connectResult {
	route, err := e.Device.Resolve(e.ctx, netip.Addr{}, to)
	e.must(err)
	result := make(chan connectResult, 1)
	go func() {
		info, err := e.qp.Connect(e.ctx, route, params)
		result <- connectResult{info, err}
	}()
	return result
}

func (s *suite) next(listener verbs.Listener) verbs.Request {
	request, err := listener.Next(s.ctx)
	s.must(err)
	return request
}

func (s *suite) connect(active, passive *end, params verbs.ConnParams) {
	listener := s.listen()
	result := active.startConnect(listener.Addr(), params)
	_, err := s.next(listener).Accept(s.ctx, passive.qp, params)
	s.must(err)
	s.must((<-result).err)
	s.must(listener.Close())
}

func (s *suite) newPair() (active, passive *end) {
	active, passive = s.newEnd(), s.newEnd()
	s.connect(active, passive, verbs.ConnParams{IRD: 4, ORD: 4})
	return active, passive
}

func (s *suite) alloc(size int) []byte {
	buffer, err := s.Device.Alloc(size)
	s.must(err)
	testenv.CloseLater(s, buffer)
	return buffer.Bytes()
}

// memory is a registered buffer.
type memory struct {
	verbs.MR
	bytes []byte
}

func (e *end) register(size int, access verbs.Access) memory {
	b := e.alloc(size)
	mr, err := e.pd.Register(b, access)
	e.must(err)
	testenv.CloseLater(e, mr)
	return memory{MR: mr, bytes: b}
}

// filled fills the memory with bytes that depend on seed alone.
func (m memory) filled(seed byte) memory {
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(m.bytes)
	return m
}

func (m memory) part(from, to int) verbs.SGE {
	return verbs.SGE{Bytes: m.bytes[from:to], Key: m.LocalKey()}
}
func (m memory) all() []verbs.SGE { return []verbs.SGE{m.part(0, len(m.bytes))} }

func (e *end) post(requests ...verbs.SendRequest) {
	e.Helper()
	n, err := e.qp.PostSend(requests)
	e.must(err)
	testenv.Equal(e, "the number posted", n, len(requests))
}

func (e *end) postRecv(id uint64, list ...verbs.SGE) {
	e.Helper()
	_, err := e.qp.PostRecv([]verbs.RecvRequest{{ID: id, Local: list}})
	e.must(err)
}

func (e *end) wait() verbs.Completion {
	e.Helper()
	var out [1]verbs.Completion
	_, err := e.cq.Wait(e.ctx, out[:])
	e.must(err)
	return out[0]
}

// expect waits for the next completion, which must be that of work id.
func (e *end) expect(id uint64, status verbs.Status) verbs.Completion {
	e.Helper()
	c := e.wait()
	if c.ID != id || c.Status != status || c.QP != e.qp.Number() {
		e.Fatalf("got %+v, want work %d of QP %d to end with %v (QP error: %v)", c, id, e.qp.Number(), status, e.qp.Err())
	}
	return c
}

// do posts a request and waits for its success.
func (e *end) do(request verbs.SendRequest) {
	e.Helper()
	e.post(request)
	testenv.Equal(e, "the opcode", e.expect(request.ID, verbs.Success).Op, request.Op)
}

// tell sends peer an empty message, after which it may look at what was written before.
func (e *end) tell(peer *end) {
	e.Helper()
	const id = 1 << 40
	peer.postRecv(id)
	e.do(verbs.SendRequest{ID: id, Op: verbs.OpSend})
	peer.expect(id, verbs.Success)
}

func (e *end) expectNothing() {
	e.Helper()
	var out [1]verbs.Completion
	if n, err := e.cq.Poll(out[:]); n != 0 || err != nil {
		e.Fatalf("got %+v and %v, want no completion", out[:n], err)
	}
}

// ended waits until the QP has ended, and returns why.
func (e *end) ended() error {
	e.Helper()
	select {
	case <-e.qp.Done():
	case <-e.ctx.Done():
		e.Fatal("the QP did not end")
	}
	if e.qp.Err() == nil {
		e.Fatal("the QP has ended without a cause")
	}
	return e.qp.Err()
}

func (s *suite) sameBytes(got, want []byte) {
	s.Helper()
	if !bytes.Equal(got, want) {
		s.Fatalf("the bytes differ: got %d starting % x, want %d starting % x",
			len(got), got[:min(len(got), 16)], len(want), want[:min(len(want), 16)])
	}
}

func (s *suite) untouched(b []byte) {
	s.Helper()
	s.sameBytes(b, make([]byte, len(b)))
}

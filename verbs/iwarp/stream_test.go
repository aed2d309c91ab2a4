package iwarp

import (
	"bytes"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

func (s *subject) readOf(offset, length int) []byte {
	at := s.mr.Remote().Add(offset)
	return wire.ReadRequest{SinkSTag: 0x100, SourceSTag: uint32(at.Key), SourceOffset: at.Addr, Length: uint32(length)}.Append(nil)
}

func (s *subject) writeAt(offset int) wire.Header {
	at := s.mr.Remote().Add(offset)
	return wire.Header{Opcode: wire.OpWrite, Last: true, STag: uint32(at.Key), Offset: at.Addr}
}

func untagged(opcode wire.Opcode, msn uint32) wire.Header {
	return wire.Header{Opcode: opcode, Last: true, MSN: msn}
}

func TestAnyFramingAndAnySegmentation(t *testing.T) {
	for _, crc := range []bool{false, true} {
		s := newSubject(t, Config{})
		p, _ := s.accept(usualRequest(), verbs.ConnParams{CRC: crc})
		var msn uint32
		rapid.Check(t, func(t *rapid.T) {
			msn++
			var stream, message []byte
			payloads := rapid.SliceOfN(rapid.OneOf(rapid.IntRange(0, 9), rapid.IntRange(0, 0xffff-18)), 1, 6).Draw(t, "payloads")
			for i, length := range payloads {
				payload := bytes.Repeat([]byte{byte(msn), byte(i), 0xa5}, length/3+1)[:length]
				h := wire.Header{Opcode: wire.OpSendSolicited, MSN: msn, Offset: uint64(len(message)), Last: i == len(payloads)-1}
				stream, message = wire.AppendFrame(stream, h, payload, crc), append(message, payload...)
				if !crc { // then the padding and the CRC field may hold anything
					copy(stream[len(stream)-wire.TrailerLen(length):], "garbage")
				}
			}
			s.postRecv(len(message))
			out := make([]verbs.Completion, 1)
			for _, cut := range rapid.SliceOf(rapid.OneOf(rapid.IntRange(1, 9), rapid.IntRange(1, 70000))).Draw(t, "cuts") {
				if cut < len(stream) {
					p.write(stream[:cut])
					stream = stream[cut:]
					if n, err := s.cq.Poll(out); n != 0 || err != nil { // which reads up to the cut
						t.Fatalf("got %+v and %v before the end", out, err)
					}
				}
			}
			p.write(stream)
			if c := s.wait(); c.Status != verbs.Success || !bytes.Equal(s.memory[:c.Length], message) {
				t.Fatalf("got %+v and %v", c, s.qp.Err())
			}
		})
	}
}

func TestAnyListOfWorkLeavesAsPosted(t *testing.T) {
	s := newSubject(t, Config{})
	p, _ := s.accept(usualRequest(), verbs.ConnParams{})
	for i := range 2 * copyLimit {
		s.memory[i] = byte(i % 251)
	}
	length := rapid.OneOf(rapid.IntRange(0, 9), rapid.IntRange(copyLimit-1, copyLimit+1))
	request := rapid.Custom(func(t *rapid.T) verbs.SendRequest {
		r := verbs.SendRequest{Op: rapid.SampledFrom([]verbs.Opcode{verbs.OpWrite, verbs.OpSend}).Draw(t, "op"), Flags: verbs.Unsignaled}
		for _, n := range rapid.SliceOfN(length, 0, 2).Draw(t, "SGEs") {
			r.Local = append(r.Local, s.first(n)...)
		}
		return r
	})
	rapid.Check(t, func(t *rapid.T) {
		kinds := rapid.SliceOfN(request, 1, 4).Draw(t, "requests")
		list := slices.Repeat(kinds, rapid.SampledFrom([]int{1, subjectDepth / len(kinds)}).Draw(t, "times")) // the latter fills batches
		for i := range list {
			list[i].Remote = verbs.Remote{Key: 7, Addr: uint64(i)}
		}
		list[len(list)-1].Flags = 0
		s.post(list...)
		for i, r := range list {
			var want []byte
			for _, sge := range r.Local {
				want = append(want, sge.Bytes...)
			}
			h, payload := p.message()
			isWrite := h == wire.Header{Opcode: wire.OpWrite, Last: true, STag: 7, Offset: uint64(i), PayloadLen: len(want)}
			if isWrite != (r.Op == verbs.OpWrite) || !bytes.Equal(payload, want) {
				t.Fatalf("%v %d of %d bytes came as %+v", r.Op, i, len(want), h)
			}
		}
		testenv.Equal(s, "the status", s.wait().Status, verbs.Success)
	})
}

func TestEachMistakeDrawsItsTerminate(t *testing.T) {
	for name, c := range map[string]struct {
		err    func(*subject, *rawPeer)
		cause  wire.Cause
		phrase string
	}{
		"no receive": {func(_ *subject, p *rawPeer) { p.send(untagged(wire.OpSend, 1), nil) }, wire.CauseNoReceive, "no receive"},
		"too long": {func(s *subject, p *rawPeer) {
			s.postRecv(2)
			p.send(untagged(wire.OpSend, 1), []byte("abc"))
		}, wire.CauseTooLong, "longer than the receive of 2"},
		"MSN 0": {func(_ *subject, p *rawPeer) { p.send(untagged(wire.OpSend, 0), nil) }, wire.CauseBadMSN, "MSN 0 where 1"},
		"gap": {func(_ *subject, p *rawPeer) {
			p.send(wire.Header{Opcode: wire.OpSend, MSN: 1, Offset: 4}, nil)
		}, wire.CauseBadOffset, "offset 4 where 0"},
		"write key": {func(_ *subject, p *rawPeer) { p.send(emptyWrite, []byte("a")) }, wire.CauseTargetSTag, "is not valid"},
		"write bounds": {func(s *subject, p *rawPeer) {
			p.send(s.writeAt(subjectMemory-1), []byte("ab"))
		}, wire.CauseTargetBounds, "does not cover"},
		"read bounds": {func(s *subject, p *rawPeer) {
			p.send(untagged(wire.OpReadRequest, 1), s.readOf(1, subjectMemory))
		}, wire.CauseSourceBounds, "does not cover"},
		"short read request": {func(_ *subject, p *rawPeer) {
			p.send(untagged(wire.OpReadRequest, 1), []byte("abc"))
		}, wire.CauseBrokenStream, "Read Request of 3 bytes"},
		"beyond IRD": {func(s *subject, p *rawPeer) {
			var burst []byte
			for msn := range uint32(3) {
				burst = wire.AppendFrame(burst, untagged(wire.OpReadRequest, msn+1), s.readOf(0, 8), true)
			}
			p.write(burst)
		}, wire.CauseBrokenStream, "IRD"},
		"stray response": {func(_ *subject, p *rawPeer) {
			p.send(wire.Header{Opcode: wire.OpReadResponse, Last: true}, nil)
		}, wire.CauseUnexpectedOpcode, "no Read asked for"},
		"long response": {func(s *subject, p *rawPeer) {
			s.post(verbs.SendRequest{Op: verbs.OpRead, Local: s.first(2)})
			h := s.writeAt(0)
			h.Opcode = wire.OpReadResponse
			p.send(h, []byte("abc"))
		}, wire.CauseTargetBounds, "does not match"},
		"invalidate": {func(s *subject, p *rawPeer) {
			s.postRecv(0)
			p.send(wire.Header{Opcode: wire.OpSendInvalidate, Last: true, MSN: 1, STag: uint32(s.mr.LocalKey())}, nil)
		}, wire.CauseCannotInvalidate, "Send with Invalidate"},
		"opcode 8": {func(_ *subject, p *rawPeer) { p.send(untagged(8, 1), nil) }, wire.CauseUnexpectedOpcode, "unexpected opcode"},
		"CRC": {func(s *subject, p *rawPeer) {
			p.write(wire.AppendFrame(nil, s.writeAt(0), []byte("abc"), false))
		}, wire.CauseBadCRC, "bad CRC"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSubject(t, Config{})
			p, _ := s.accept(usualRequest(), verbs.ConnParams{CRC: true})
			c.err(s, p)
			testenv.Equal(t, "the cause", p.terminate().Cause, c.cause)
			testenv.Fails(t, s.ended(), unix.EPROTO, c.phrase)
			testenv.Equal(t, "the memory", string(s.memory[:3])+string(s.memory[subjectMemory-1:]), "\x00\x00\x00\x00")
		})
	}
}

func TestTerminateFollowsWholeFPDUsOnAFullSocket(t *testing.T) {
	s := newSubject(t, Config{})
	p, _ := s.accept(usualRequest(), verbs.ConnParams{})
	s.post(verbs.SendRequest{Op: verbs.OpWrite, Local: s.first(subjectMemory)})
	p.send(untagged(wire.OpSend, 1), nil)
	testenv.Equal(t, "the status", s.wait().Status, verbs.Flushed)
	testenv.Equal(t, "the cause", p.terminate().Cause, wire.CauseNoReceive)
}

func TestSiwTerminateBlamesTheRead(t *testing.T) {
	s := newSubject(t, Config{})
	p, _ := s.accept(usualRequest(), verbs.ConnParams{})
	s.post(verbs.SendRequest{Op: verbs.OpRead, Local: s.first(8), Remote: verbs.Remote{Key: 0x4200}})
	h, request := p.message()
	p.send(untagged(wire.OpTerminate, 1), append(h.Append([]byte{0x10, 0, 7, 0}), request...))
	testenv.Equal(t, "the status", s.wait().Status, verbs.RemoteAccessError)
	testenv.Fails(t, s.ended(), unix.EPROTO, "invalid STag (0/1/0), bytes 10 00 07 00")
	for _, err := p.reader.Peek(1); err == nil; _, err = p.reader.Peek(1) {
		answer, _ := p.frame()
		testenv.Equal(t, "what follows", answer, emptyWrite)
	}
}

func TestClosedRegionStopsAResponseUnderWay(t *testing.T) {
	s := newSubject(t, Config{})
	p, _ := s.accept(usualRequest(), verbs.ConnParams{})
	p.send(untagged(wire.OpReadRequest, 1), s.readOf(0, subjectMemory))
	p.frame()
	testenv.Must(t, s.mr.Close())
	copy(s.memory, bytes.Repeat([]byte("secret"), subjectMemory/6))

	var rest bytes.Buffer
	_, err := rest.ReadFrom(p.reader)
	testenv.Must(t, err)
	testenv.Equal(t, "leaking what was stored after Close", bytes.Contains(rest.Bytes(), []byte("secret")), false)
	testenv.Fails(t, s.ended(), unix.EPROTO, "invalidated while the peer was reading")
}

func TestEarlyCloseIsNotAnOrderlyOne(t *testing.T) {
	unfinished := wire.AppendFrame(nil, wire.Header{Opcode: wire.OpSend, MSN: 1}, []byte("abcd"), false)
	for _, cut := range []int{1, 20, 22, len(unfinished)} {
		s := newSubject(t, Config{})
		s.postRecv(8)
		p, _ := s.accept(usualRequest(), verbs.ConnParams{})
		p.write(unfinished[:cut])
		testenv.Must(t, p.conn.Close())
		testenv.Equal(t, "the status", s.wait().Status, verbs.Flushed)
		testenv.Fails(t, s.ended(), unix.ECONNRESET, "in the middle of a message")
	}
}

func TestPeerWithoutReads(t *testing.T) {
	s := newSubject(t, Config{})
	s.accept(wire.Handshake{Revision: 2, Enhanced: true}, verbs.ConnParams{})
	_, err := s.qp.PostSend([]verbs.SendRequest{{Op: verbs.OpRead}})
	testenv.Fails(t, err, unix.EINVAL, "IRD is 0")
}

func TestCQOverflow(t *testing.T) {
	s := newSubject(t, Config{})
	s.accept(usualRequest(), verbs.ConnParams{})
	for range 17 {
		s.post(verbs.SendRequest{Op: verbs.OpWrite})
	}
	out := make([]verbs.Completion, 32)
	n, err := s.cq.Poll(out)
	testenv.Must(t, err)
	testenv.Equal(t, "the completions kept", n, 16)
	_, err = s.cq.Wait(s.ctx, out)
	testenv.Fails(t, err, unix.EOVERFLOW)
}

// newSubjectInCrowd returns a subject whose device has too many connections for it to keep its buffers.
func newSubjectInCrowd(t *testing.T) *subject {
	s := newSubject(t, Config{})
	for range 8 {
		other := *s
		other.createQP()
		other.accept(usualRequest(), verbs.ConnParams{})
	}
	return s
}

func TestIdleConnectionHoldsNoBuffer(t *testing.T) {
	s := newSubjectInCrowd(t)
	p, _ := s.accept(usualRequest(), verbs.ConnParams{})
	s.postRecv(8)
	s.post(verbs.SendRequest{Op: verbs.OpSend, Flags: verbs.Unsignaled})
	p.send(untagged(wire.OpSend, 1), nil)
	s.wait()
	q, _ := s.qp.(*qp)
	q.Mu.Lock()
	defer q.Mu.Unlock()
	testenv.Equal(t, "holding a buffer", q.rx.buffer != nil || q.tx.batch != nil || q.tx.spare != nil, false)
}

func TestHalfAHeaderHoldsNoBuffer(t *testing.T) {
	s := newSubjectInCrowd(t)
	p, _ := s.accept(usualRequest(), verbs.ConnParams{})
	s.postRecv(8)
	frame := wire.AppendFrame(nil, untagged(wire.OpSend, 1), []byte("whole"), false)
	p.write(frame[:3])
	q, _ := s.qp.(*qp)
	testenv.Eventually(t, "the first bytes, with no buffer", func() bool {
		q.Mu.Lock()
		defer q.Mu.Unlock()
		return q.rx.end == 3 && q.rx.buffer == nil
	})
	p.write(frame[3:])
	testenv.Equal(t, "the length received", s.wait().Length, len("whole"))
}

// A prompt that TCP joined to waiting work would draw no acknowledgement, and a short test would then include 40 ms of delay.
func TestAckPromptsWaitUntilTheWorkIsSent(t *testing.T) {
	s := newSubject(t, Config{})
	s.accept(usualRequest(), verbs.ConnParams{})
	q, _ := s.qp.(*qp)
	// The peer reads nothing, so its window closes. The loop ends long before this end's socket is full.
	for range 1000 {
		if q.socket.queued(unix.SIOCOUTQNSD) > 64<<10 {
			break
		}
		s.post(verbs.SendRequest{Op: verbs.OpWrite, Flags: verbs.Unsignaled, Local: s.first(8 << 10)})
	}
	testenv.Equal(t, "whether bytes are unacknowledged", s.qp.Unacknowledged() > 0, true)
	q.Mu.Lock()
	defer q.Mu.Unlock()
	testenv.Equal(t, "whether the socket is full", q.tx.socketFull, false)
	testenv.Equal(t, "the prompts", q.tx.ackPrompts, 0)
}

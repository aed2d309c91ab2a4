package iwarp

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"io"
	"slices"
	"testing"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// A live connection is fed any stream. It must end, complete all its work, and neither change nor
// show a byte outside what was offered.
func FuzzConnection(f *testing.F) {
	// Keys are unpredictable, so a stream has these in the place of the real one and of its address.
	const standInKey, standInAddr = 0x4b45595f, 0x414444525f5f0000
	request := wire.ReadRequest{SourceSTag: standInKey, SourceOffset: standInAddr, Length: 60}.Append(nil)
	var all []byte
	for _, frame := range [][]byte{
		wire.AppendFrame(nil, wire.Header{Opcode: wire.OpWrite, Last: true, STag: standInKey, Offset: standInAddr + 58}, []byte("abcdef"), false),
		wire.AppendFrame(nil, untagged(wire.OpReadRequest, 1), request, false),
		wire.AppendFrame(nil, wire.Header{Opcode: wire.OpReadResponse, Last: true, STag: standInKey, Offset: standInAddr}, []byte("12345678"), false),
		wire.AppendFrame(nil, wire.Header{Opcode: wire.OpSendInvalidate, Last: true, MSN: 1, STag: standInKey}, []byte("ping"), false),
		wire.AppendFrame(nil, untagged(wire.OpTerminate, 1), wire.Terminate{Cause: wire.CauseSourceSTag, HasRequest: true, Echo: request}.Append(nil), false),
	} {
		all = append(all, frame...)
		f.Add(frame, false)
		f.Add(all, false)
	}
	f.Add(wire.AppendFrame(nil, untagged(wire.OpSend, 1), []byte("ping"), true), true)

	f.Fuzz(func(t *testing.T, stream []byte, crc bool) {
		s := newSubjectOf(t, Config{}, 3*64)
		secret := []byte(rand.Text() + rand.Text() + rand.Text())[:64] // which no stream can hold
		copy(s.memory, secret)
		copy(s.memory[128:], secret)
		slot, err := s.pd.CreateFastMR(64)
		testenv.Must(t, err)
		at, offered := verbs.Remote{Addr: standInAddr, Key: slot.Key().Next()}, s.memory[64:128]
		p, _ := s.accept(usualRequest(), verbs.ConnParams{CRC: crc})
		testenv.Must(t, p.conn.SetLinger(0)) // or the ports run out
		s.post(
			verbs.SendRequest{Op: verbs.OpFastRegister, Local: []verbs.SGE{{Bytes: offered}}, Remote: at, Access: verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite},
			verbs.SendRequest{Op: verbs.OpRead, Local: []verbs.SGE{{Bytes: offered[:8], Key: at.Key}}},
		)
		_, err = s.qp.PostRecv([]verbs.RecvRequest{{Local: []verbs.SGE{{Bytes: offered[8:16], Key: at.Key}}}})
		testenv.Must(t, err)

		stream = bytes.ReplaceAll(stream, binary.BigEndian.AppendUint32(nil, standInKey), binary.BigEndian.AppendUint32(nil, uint32(at.Key)))
		_, _ = p.conn.Write(stream)
		_ = p.conn.CloseWrite() // the QP may have ended already
		answer, _ := io.ReadAll(p.reader)
		if why := s.ended(); errno.Name(why) != "EPROTO" && errno.Name(why) != "ECONNRESET" {
			t.Fatalf("the QP ended with %v", why)
		}
		for range 3 {
			s.wait()
		}
		if leaks(answer, stream, secret) || !bytes.Equal(s.memory[:64], secret) || !bytes.Equal(s.memory[128:], secret) {
			t.Fatalf("the memory is %q, and the peer got %q", s.memory, answer)
		}
	})
}

// leaks reports whether answer has a piece of secret that is too long for chance, or a Read Response
// with even one byte that the stream cannot have put in the offered memory.
func leaks(answer, stream, secret []byte) bool {
	const piece = 10
	for at := range len(secret) - piece + 1 {
		if bytes.Contains(answer, secret[at:][:piece]) {
			return true
		}
	}
	isForeign := func(b byte) bool { return b != 0 && bytes.IndexByte(stream, b) < 0 }
	for ; len(answer) >= wire.MinFrameLen && len(answer) >= wire.FrameLen(answer); answer = answer[wire.FrameLen(answer):] {
		h, _ := wire.ParseHeader(answer[:wire.HeaderLen(answer)])
		if h.Opcode == wire.OpReadResponse && slices.ContainsFunc(answer[wire.HeaderLen(answer):][:h.PayloadLen], isForeign) {
			return true
		}
	}
	return false
}

func TestTheFuzzerWouldSeeALeak(t *testing.T) {
	secret := []byte("ABCDEFGHIJKLMNOP")
	response := func(payload string) []byte {
		return wire.AppendFrame(nil, wire.Header{Opcode: wire.OpReadResponse, Last: true}, []byte(payload), false)
	}
	testenv.Equal(t, "a leak of what was written", leaks(response("ab\x00"), []byte("ab"), secret), false)
	testenv.Equal(t, "a leak of one byte", leaks(response("abA"), []byte("ab"), secret), true)
	testenv.Equal(t, "a leak whose bytes the stream has", leaks(response(string(secret[3:])), []byte("PONMLKJIHGFEDCBA"), secret), true)
}

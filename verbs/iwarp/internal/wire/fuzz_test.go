package wire

import (
	"reflect"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

func FuzzMPA(f *testing.F) {
	f.Add(Handshake{Revision: 1, CRC: true, PrivateData: []byte("hello")}.Append(nil))
	f.Add(Handshake{Reply: true, Revision: 2, Enhanced: true, PeerToPeer: true, RTR: RTRRead, IRD: 3, ORD: 4}.Append(nil))
	f.Fuzz(func(t *testing.T, frame []byte) {
		h, err := ParseHandshake(frame)
		if err != nil {
			return
		}
		if again, err := ParseHandshake(h.Append(nil)); err != nil || !reflect.DeepEqual(again, h) {
			t.Fatalf("%+v came back as %+v and %v", h, again, err)
		}
	})
}

func FuzzDDP(f *testing.F) {
	request := ReadRequest{SinkSTag: 1, SourceSTag: 2, Length: 3}.Append(nil)
	f.Add(AppendFrame(nil, Header{Opcode: OpWrite, STag: 7, Offset: 1 << 40}, []byte("abc"), true))
	f.Add(AppendFrame(nil, Header{Opcode: OpWrite, Last: true, STag: 7, Offset: 1 << 40}, []byte("abc"), false))
	f.Add(AppendFrame(nil, Header{Opcode: OpReadResponse, Last: true, STag: 7, Offset: 1 << 40}, []byte("abc"), false))
	f.Add(AppendFrame(nil, Header{Opcode: OpReadRequest, Last: true, MSN: 1}, request, false))
	f.Add(AppendFrame(nil, Header{Opcode: OpTerminate}, Terminate{Cause: CauseSourceSTag, Siw: true, HasRequest: true, Echo: request}.Append(nil), true))
	f.Fuzz(func(t *testing.T, frame []byte) {
		var quick Header
		var frameLen int
		for _, opcode := range []Opcode{OpWrite, OpReadResponse} {
			if EndsTagged(frame, opcode) {
				var payload []byte
				quick.STag, quick.Offset, payload, frameLen = ParseTagged(frame)
				quick.Opcode, quick.Last, quick.PayloadLen = opcode, true, len(payload)
			}
		}
		if len(frame) < MinFrameLen || len(frame) < FrameLen(frame) {
			testenv.Equal(t, "the length of an FPDU that is not whole", frameLen, 0)
			return
		}
		h, cause := ParseHeader(frame[:HeaderLen(frame)])
		if frameLen > 0 {
			testenv.Equal(t, "the header that ParseTagged gives", quick, h)
		}
		if cause != NoCause {
			testenv.Equal(t, "whether the cause has no meaning", cause.meaning() == "", false)
			return
		}
		payload := frame[HeaderLen(frame):][:h.PayloadLen]
		encoded := AppendFrame(nil, h, payload, true)
		again, _ := ParseHeader(encoded)
		if again != h || len(encoded) != FrameLen(frame) || !GoodCRC(encoded) {
			t.Fatalf("%+v came back as %+v, in % x", h, again, encoded)
		}
		if message, err := ParseTerminate(payload); err == nil {
			message.ReadRequest()
			testenv.Contains(t, message.String(), "bytes")
		}
	})
}

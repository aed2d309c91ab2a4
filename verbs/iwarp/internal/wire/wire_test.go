package wire

import (
	"encoding/hex"
	"reflect"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func unhex(t *testing.T, text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	testenv.Must(t, err)
	return b
}

func TestKnownFrames(t *testing.T) {
	testenv.Equal(t, "the check value", Checksum(0, []byte("123456789")), 0xe3069283)
	for _, c := range []struct {
		header        Header
		payload, want string
	}{
		{
			Header{Opcode: OpSend, Last: true, MSN: 1}, "00000000 00000000 00001101 00000040",
			"00224143 00000000 00000000 00000001 00000000 00000000 00000000 00001101 00000040 b349cc44",
		},
		{Header{Opcode: OpWrite, Last: true, STag: 1}, "", "000ec140 00000001 00000000 00000000 ebd34c5f"},
		{Header{Opcode: OpWrite, Last: true, STag: 0x2202}, "616263", "0011c140 00002202 00000000 00000000 61626300 fdeb796e"},
	} {
		got := AppendFrame(nil, c.header, unhex(t, c.payload), true)
		testenv.Equal(t, "the frame", hex.EncodeToString(got), hex.EncodeToString(unhex(t, c.want)))
	}
}

func TestBadHeaders(t *testing.T) {
	for frame, want := range map[string]Cause{
		"000ec040 00000001 00000000 00000000":          CauseTaggedVersion,
		"00124243 00000000 00000000 00000001 00000000": CauseUntaggedVersion,
		"00124183 00000000 00000000 00000001 00000000": CauseRDMAPVersion,
		"00124148 00000000 00000000 00000001 00000000": CauseUnexpectedOpcode,
		"00124140 00000000 00000000 00000001 00000000": CauseUnexpectedOpcode,
		"00124143 00000000 00000001 00000001 00000000": CauseBadQueue,
		"00114143 00000000 00000000 00000001 00000000": CauseBrokenStream,
		"00000000": CauseBrokenStream,
	} {
		b := unhex(t, frame)
		_, got := ParseHeader(b[:HeaderLen(b)])
		testenv.Equal(t, "the cause for "+frame, got, want)
	}
}

func TestBadHandshakes(t *testing.T) {
	for frame, want := range map[string]string{
		"GET / HTTP/1.1\r\nHost: x":          `"GET / HTTP/1.1\r\n" is not`,
		"MPA ID Req Frame\x00\x03\x00\x00":   "revision 3",
		"MPA ID Req Frame\x00\x02\x02\x01":   "513 bytes",
		"MPA ID Req Frame\x10\x02\x00\x02ab": "no IRD and ORD",
		"MPA ID Req Frame\x00\x01\x00\x02a":  "cut short",
		"MPA ID Req Frame\x00\x01\x00":       "cut short",
	} {
		_, err := ParseHandshake([]byte(frame))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %q", frame, err, want)
		}
	}
}

func TestTerminateIsReadInEitherForm(t *testing.T) {
	for payload, want := range map[string]string{
		"12 02 c0 00": "no receive for the message (1/2/2), bytes 12 02 c0 00",
		"21 02 03 00": "no receive for the message (1/2/2), bytes 21 02 03 00",
		"20 02 00 00": "bad CRC (2/0/2), bytes 20 02 00 00",
		"02 02 00 00": "bad CRC (2/0/2), bytes 02 02 00 00",
		"20 06 00 00": "too little IRD (2/0/6) or, from Linux's siw, unexpected opcode (0/2/6), bytes 20 06 00 00",
		"77 77 00 00": "unknown cause (7/7/119), bytes 77 77 00 00",
	} {
		message, err := ParseTerminate(unhex(t, payload))
		testenv.Must(t, err)
		testenv.Equal(t, "the reading", message.String(), want)
	}
}

func TestHandshakeRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := Handshake{
			Reply: rapid.Bool().Draw(t, "reply"), Markers: rapid.Bool().Draw(t, "markers"),
			CRC: rapid.Bool().Draw(t, "crc"), Reject: rapid.Bool().Draw(t, "reject"),
			Revision:    rapid.Uint8Range(1, 2).Draw(t, "revision"),
			PrivateData: rapid.SliceOfN(rapid.Byte(), 1, 508).Draw(t, "data"),
		}
		h.Enhanced = h.Revision == 2 && rapid.Bool().Draw(t, "enhanced")
		if h.Enhanced {
			h.PeerToPeer, h.RTR = rapid.Bool().Draw(t, "p2p"), RTR(rapid.Uint8Max(7).Draw(t, "rtr"))
			h.IRD, h.ORD = rapid.Uint16Max(Unnegotiated).Draw(t, "ird"), rapid.Uint16Max(Unnegotiated).Draw(t, "ord")
		}
		if got, err := ParseHandshake(h.Append(nil)); err != nil || !reflect.DeepEqual(got, h) {
			t.Fatalf("got %+v and %v", got, err)
		}
	})
}

func TestQuickFramesAgreeWithAppendFrame(t *testing.T) {
	used := func() []byte { return []byte(strings.Repeat("x", 64))[:3] }
	check := func(got []byte, h Header, payload []byte) {
		testenv.Equal(t, "the frame", hex.EncodeToString(got), hex.EncodeToString(AppendFrame([]byte("xxx"), h, payload, false)))
	}
	for _, opcode := range []Opcode{OpWrite, OpReadResponse} {
		h := Header{Opcode: opcode, Last: true, STag: 0x81828384, Offset: 0x9192939495969798}
		for length := range 10 {
			payload := []byte("123456789")[:length]
			check(AppendTagged(used(), opcode, h.STag, h.Offset, payload), h, payload)
		}
	}
	request := ReadRequest{SinkSTag: 0x81828384, SourceSTag: 0x85868788, SinkOffset: 1<<63 + 1, SourceOffset: 1<<63 + 2, Length: 1<<31 + 3}
	check(request.AppendFrame(used(), 0xa1a2a3a4), Header{Opcode: OpReadRequest, Last: true, MSN: 0xa1a2a3a4}, request.Append(nil))
}

func TestLongestFrameFitsItsSegment(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		mss, opcode := rapid.IntRange(536, 65495).Draw(t, "mss"), Opcode(rapid.Uint8Max(6).Draw(t, "opcode"))
		payload := opcode.MaxPayload(mss)
		frame := AppendFrame(nil, Header{Opcode: opcode}, make([]byte, payload), false)
		if len(frame) > mss || len(frame) < min(mss-3, 64768) || payload%4 != 0 || FrameLen(frame) != len(frame) {
			t.Fatalf("a payload of %d makes a frame of %d", payload, len(frame))
		}
	})
}

package wire

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/krpingd/krpingd/internal/testenv"
)

// streamsOf joins the TCP payload of a capture: the initiator's, then the responder's.
func streamsOf(t *testing.T, path string) (streams [2][]byte) {
	file, err := os.ReadFile(path)
	testenv.Must(t, err)
	reader, err := pcapgo.NewReader(bytes.NewReader(file))
	testenv.Must(t, err)
	var initiator layers.TCPPort
	var first [2]uint32
	for {
		data, _, err := reader.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return streams
		}
		testenv.Must(t, err)
		tcp, ok := gopacket.NewPacket(data, layers.LayerTypeEthernet, gopacket.Default).TransportLayer().(*layers.TCP)
		testenv.Equal(t, "being TCP", ok, true)
		if tcp.SYN && !tcp.ACK {
			initiator = tcp.SrcPort
		}
		side := 0
		if tcp.SrcPort != initiator {
			side = 1
		}
		if tcp.SYN {
			first[side] = tcp.Seq + 1
		} else if seen := len(streams[side]) - int(tcp.Seq-first[side]); seen >= 0 && seen < len(tcp.Payload) {
			streams[side] = append(streams[side], tcp.Payload[seen:]...)
		}
	}
}

func TestCapturesComeBackByteForByte(t *testing.T) {
	type summary struct {
		frames      int
		crc, reject bool
		terminate   string
	}
	want := map[string]summary{
		"iwarp-rping.pcap":             {frames: 21},
		"iwarp-krping-server-inv.pcap": {frames: 21},
		"iwarp-krping-segments.pcap":   {frames: 11},
		"iwarp-crc.pcap":               {frames: 14, crc: true},
		"iwarp-reject.pcap":            {reject: true},
		"iwarp-terminate-ddp.pcap":     {frames: 4, terminate: "out of bounds (1/1/1), bytes 11 01 03 00"},
		"iwarp-terminate-rdmap.pcap":   {frames: 10, terminate: "invalid STag (0/1/0), bytes 10 00 07 00"},
	}
	paths, err := filepath.Glob("testdata/*.pcap")
	testenv.Must(t, err)
	testenv.Equal(t, "the number of captures", len(paths), len(want))
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			var got summary
			var written [2][]byte
			streams := streamsOf(t, path)
			for side, stream := range streams {
				handshake, err := ParseHandshake(stream)
				testenv.Must(t, err)
				testenv.Equal(t, "being a reply", handshake.Reply, side == 1)
				got.crc, got.reject = got.crc || handshake.CRC, handshake.Reject
				written[side] = handshake.Append(nil)
			}
			for side, stream := range streams {
				for len(written[side]) < len(stream) {
					frame := stream[len(written[side]):]
					frame = frame[:FrameLen(frame)]
					header, cause := ParseHeader(frame[:HeaderLen(frame)])
					testenv.Equal(t, "the cause", cause, NoCause)
					testenv.Equal(t, "having a good CRC", GoodCRC(frame), got.crc)
					payload := frame[HeaderLen(frame):][:header.PayloadLen]
					switch header.Opcode {
					case OpReadRequest:
						payload = ParseReadRequest(payload).Append(nil)
					case OpTerminate:
						message, err := ParseTerminate(payload)
						testenv.Must(t, err)
						payload, got.terminate = message.Append(nil), message.String()
					case OpWrite, OpReadResponse, OpSend, OpSendInvalidate, OpSendSolicited, OpSendSolicitedInvalidate:
					}
					written[side] = AppendFrame(written[side], header, payload, got.crc)
					got.frames++
				}
				testenv.Equal(t, "the stream written back", string(written[side]), string(stream))
			}
			testenv.Equal(t, "the capture", got, want[filepath.Base(path)])
		})
	}
}

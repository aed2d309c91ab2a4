package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/krpingd/krpingd/internal/testenv"
)

var here, there = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")

type captured struct {
	flow   *Flow
	id     uint16
	packet []byte
}

func captures(t testing.TB) (all []captured) {
	paths, err := filepath.Glob("testdata/*.pcap")
	testenv.Must(t, err)
	for _, path := range paths {
		file, err := os.ReadFile(path)
		testenv.Must(t, err)
		reader, err := pcapgo.NewReader(bytes.NewReader(file))
		testenv.Must(t, err)
		for data, _, err := reader.ReadPacketData(); !errors.Is(err, io.EOF); data, _, err = reader.ReadPacketData() {
			testenv.Must(t, err)
			frame := gopacket.NewPacket(data, layers.LayerTypeEthernet, gopacket.Default)
			udp, _ := frame.TransportLayer().(*layers.UDP)
			from, to := frame.NetworkLayer().NetworkFlow().Endpoints()
			c := captured{flow: new(Flow), packet: udp.Payload}
			c.flow.Set(netip.AddrPortFrom(netip.MustParseAddr(from.String()), uint16(udp.SrcPort)), netip.MustParseAddr(to.String()))
			if ip, ok := frame.NetworkLayer().(*layers.IPv4); ok {
				c.id = ip.Id
			}
			all = append(all, c)
		}
	}
	return all
}

func TestCapturesComeBackByteForByte(t *testing.T) {
	opcodes := map[Opcode]bool{}
	for _, c := range captures(t) {
		var h Header
		payload, err := h.Parse(c.packet)
		testenv.Must(t, err)
		testenv.Equal(t, "having a good ICRC", c.flow.Check(c.packet), true)
		opcodes[h.Opcode] = true
		again := make([]byte, h.packetLen(len(payload)))
		copy(h.put(again, len(payload)), payload)
		c.flow.seal(again, c.id)
		testenv.Equal(t, "the packet", hex.EncodeToString(again), hex.EncodeToString(c.packet))
	}
	testenv.Equal(t, "the number of opcodes", len(opcodes), 22)
}

func TestICRCFindsEveryFlippedBit(t *testing.T) {
	b := new(Batch)
	for _, ends := range [][2]netip.Addr{{here, there}, {netip.IPv6Loopback(), netip.IPv6Loopback()}} {
		for _, size := range []int{0, 1, 1024, MaxMTU} {
			b.Reset(netip.AddrPortFrom(ends[0], Port), ends[1], false)
			b.Add(&Header{Opcode: WriteOnly}, make([]byte, size))
			packet := b.Runs()[0].Bytes
			b.flow.seal(packet, 0xaaac)
			testenv.Equal(t, "the check", b.flow.Check(packet), true)
			for bit := range 8 * len(packet) {
				packet[bit/8] ^= 1 << (bit % 8)
				testenv.Equal(t, "the check of a damaged packet", b.flow.Check(packet), bit/8 == 4) // which switches may change
				packet[bit/8] ^= 1 << (bit % 8)
			}
		}
	}
}

func TestRunsHaveTheIDsThatTheKernelGives(t *testing.T) {
	b := new(Batch)
	b.Reset(netip.AddrPortFrom(here, Port), there, true)
	for _, size := range []int{8, 8, 4, 4, 8} {
		b.Add(&Header{Opcode: SendOnly}, make([]byte, size))
	}
	var shape [3][2]int
	for i, run := range b.Runs() {
		shape[i] = [2]int{len(run.Bytes), run.Size}
		for id, rest := uint16(0), run.Bytes; len(rest) > 0; id++ {
			packet := bytes.Clone(rest[:min(run.Size, len(rest))])
			b.flow.seal(packet, id)
			testenv.Equal(t, "having the ICRC for its ID", bytes.HasPrefix(rest, packet), true)
			rest = rest[len(packet):]
		}
	}
	testenv.Equal(t, "the runs", shape, [3][2]int{{68, 24}, {20, 20}, {24, 24}})
}

func TestNumbers(t *testing.T) {
	testenv.Equal(t, "a PSN past the wrap", PSN(0xfffffe).Add(3), 1)
	testenv.Equal(t, "the distances", [2]int{PSN(1).Sub(0xfffffe), PSN(0xfffffe).Sub(1)}, [2]int{3, -3})
	testenv.Equal(t, "time code 14", TimeCode(14).Duration().Round(time.Millisecond), 67*time.Millisecond)
	for code, microseconds := range map[Syndrome]int64{0: 655360, 1: 10, 2: 20, 3: 30, 5: 60, 14: 1280, 26: 81920, 31: 491520} {
		testenv.Equal(t, "an RNR pause", (NAKNotReady | code).Pause().Microseconds(), microseconds)
	}
	testenv.Equal(t, "the MTUs", [4]int{MTUWithin(351), MTUWithin(1500), MTUWithin(4191), MTUWithin(9000)}, [4]int{0, 1024, 2048, 4096})
}

func TestCapturedMessages(t *testing.T) {
	attributes, reasons := map[Attribute]bool{}, map[Reason]bool{}
	for _, c := range captures(t) {
		var h Header
		if mad, _ := h.Parse(c.packet); h.Opcode == Datagram && h.QPN == ManagerQPN {
			m, err := ParseMessage(mad)
			testenv.Must(t, err)
			attributes[m.Attribute], reasons[m.Reason] = true, true
			if m.Attribute == REQ {
				testenv.Equal(t, "why it is unfit", m.Unfit, 0)
				testenv.Equal(t, "the addresses", [2]netip.Addr{m.Source.Addr(), m.Dest.Addr()}, [2]netip.Addr{c.flow.source.Addr(), c.flow.dest})
				testenv.Equal(t, "the MTU", m.MTU, 1024)
				testenv.Equal(t, "the room for private data", len(m.PrivateData), ConnectData)
			}
			checkMessageComesBack(t, m)
		}
	}
	testenv.Equal(t, "the number of attributes", len(attributes), 9)
	testenv.Equal(t, "having the reasons", reasons[ReasonTimeout] && reasons[ReasonNoListener] && reasons[ReasonStale] && reasons[ReasonConsumer], true)
}

func checkMessageComesBack(t *testing.T, m Message) {
	b := new(Batch)
	b.Reset(netip.AddrPortFrom(here, Port), there, false)
	b.AddMessage(&m)
	mad, err := new(Header).Parse(b.Runs()[0].Bytes)
	testenv.Must(t, err)
	again, err := ParseMessage(mad)
	testenv.Must(t, err)
	testenv.Equal(t, "the message", fmt.Sprintf("%+v", again), fmt.Sprintf("%+v", m))
}

func FuzzPacket(f *testing.F) {
	for _, c := range captures(f)[:40] {
		f.Add(c.packet)
	}
	b := new(Batch)
	f.Fuzz(func(t *testing.T, packet []byte) {
		var h, again Header
		payload, err := h.Parse(packet)
		if err != nil {
			return
		}
		b.Reset(netip.AddrPortFrom(here, Port), there, false)
		b.flow.Check(packet)
		b.Add(&h, payload)
		written := b.Runs()[0].Bytes
		payloadAgain, err := again.Parse(written)
		testenv.Must(t, err)
		testenv.Equal(t, "the header", again, h)
		testenv.Equal(t, "the payload", string(payloadAgain), string(payload))
		testenv.Equal(t, "having a good ICRC", b.flow.Check(written), true)
	})
}

func FuzzMessage(f *testing.F) {
	for _, c := range captures(f) {
		var h Header
		if mad, _ := h.Parse(c.packet); h.Opcode == Datagram {
			f.Add(mad)
		}
	}
	f.Fuzz(func(t *testing.T, mad []byte) {
		if m, err := ParseMessage(mad); err == nil && m.Unfit == 0 {
			checkMessageComesBack(t, m)
		}
	})
}

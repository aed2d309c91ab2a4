// Package wire is the format of RoCEv2: the packets of the reliable transport, their ICRC, and the
// messages of the connection manager. It does no I/O.
package wire

import (
	"encoding/binary"
	"errors"
	"time"
)

const (
	// Port is the UDP port to which every packet goes.
	Port = 4791
	// MinMTU is the least payload of a full packet, which is a power of two.
	MinMTU = 256
	// MaxMTU is the most.
	MaxMTU = 4096
	// MaxPacket is the longest UDP payload.
	MaxPacket = bthLen + 28 + MaxMTU + icrcLen
	// ManagerQPN is the QP of the connection manager.
	ManagerQPN = 1

	bthLen, icrcLen = 12, 4
	mask24          = 1<<24 - 1
	defaultPKey     = 0xffff
	managerQKey     = 0x80010000
)

var be = binary.BigEndian

// MTUWithin returns the largest MTU that Linux would use on such a link, or 0 if none fits.
func MTUWithin(linkMTU int) int {
	const headers = 96
	for mtu := MaxMTU; mtu >= MinMTU; mtu /= 2 {
		if mtu+headers <= linkMTU {
			return mtu
		}
	}
	return 0
}

// A PSN is a packet sequence number, which has 24 bits and wraps.
type PSN uint32

// Add returns the PSN that is n later.
func (p PSN) Add(n int) PSN { return (p + PSN(n)) & mask24 }

// Sub returns how much later p is than q.
func (p PSN) Sub(q PSN) int { return int(int32(p-q) << 8 >> 8) }

// A TimeCode stands for 4.096 µs × 2^code.
type TimeCode uint8

// Duration returns the time that the code stands for.
func (c TimeCode) Duration() time.Duration { return 4096 << (c & 31) }

// A Syndrome is what an acknowledgement says.
type Syndrome uint8

// The syndromes. The low five bits of the first two vary.
const (
	ACK                Syndrome = 0x1f // with no count of credits
	NAKNotReady        Syndrome = 0x20
	NAKSequence        Syndrome = 0x60
	NAKInvalidRequest  Syndrome = 0x61
	NAKRemoteAccess    Syndrome = 0x62
	NAKRemoteOperation Syndrome = 0x63
)

// Class returns the constant for s, without its count or its timer.
func (s Syndrome) Class() Syndrome {
	switch {
	case s <= ACK:
		return ACK
	case s < 2*NAKNotReady:
		return NAKNotReady
	}
	return s
}

// Pause returns how long an RNR NAK asks the requester to wait.
func (s Syndrome) Pause() time.Duration {
	const unit = 10 * time.Microsecond
	switch code := uint8(s & 31); code {
	case 0:
		return unit << 16
	case 1:
		return unit
	default: // 2, 3, 4, 6, 8, 12 and so on
		return time.Duration(2+code&1) * unit << (code/2 - 1)
	}
}

// A Header is all the headers of a packet. Its opcode says which fields are on the wire.
type Header struct {
	Opcode     Opcode
	AckRequest bool
	QPN        uint32
	PSN        PSN

	// Addr, Key and Length name the memory of a whole Write or Read.
	Addr        uint64
	Key, Length uint32

	Syndrome  Syndrome
	MSN       uint32
	Immediate [4]byte

	// Operand is what an atomic request swaps in or adds, or what its acknowledgement has found.
	Operand, Compare uint64
	// QKey and SourceQPN are a datagram's.
	QKey, SourceQPN uint32
}

// errMalformed is all that Parse says, since such packets are only counted.
var errMalformed = errors.New("the packet is malformed")

func get24(b []byte) uint32    { return uint32(b[0])<<16 | uint32(be.Uint16(b[1:])) }
func put24(b []byte, v uint32) { b[0], b[1], b[2] = byte(v>>16), byte(v>>8), byte(v) }

// Parse reads the headers of a UDP payload, and returns the payload within. It leaves the ICRC to [Flow.Check].
func (h *Header) Parse(packet []byte) (payload []byte, err error) {
	if len(packet) < bthLen+icrcLen || len(packet) > MaxPacket || len(packet)%4 != 0 {
		return nil, errMalformed
	}
	op, pad, version := Opcode(packet[0]), int(packet[1]>>4&3), packet[1]&15
	end := len(packet) - icrcLen - pad
	if op.Kind() == 0 || version != 0 || be.Uint16(packet[2:])|0x8000 != defaultPKey || end < op.headerLen() {
		return nil, errMalformed
	}
	*h = Header{Opcode: op, QPN: get24(packet[5:]), AckRequest: packet[8]&0x80 != 0, PSN: PSN(get24(packet[9:]))}
	more := packet[bthLen:]
	switch {
	case op.has(hasRETH):
		h.Addr, h.Key, h.Length = be.Uint64(more), be.Uint32(more[8:]), be.Uint32(more[12:])
	case op.has(hasAETH):
		h.Syndrome, h.MSN = Syndrome(more[0]), get24(more[1:])
		if op == AtomicAcknowledge {
			h.Operand = be.Uint64(more[4:])
		}
	case op.has(hasIETH):
		h.Key = be.Uint32(more)
	case op.Kind() == KindAtomic:
		h.Addr, h.Key, h.Operand, h.Compare = be.Uint64(more), be.Uint32(more[8:]), be.Uint64(more[12:]), be.Uint64(more[20:])
	case op.Kind() == KindDatagram:
		h.QKey, h.SourceQPN = be.Uint32(more), get24(more[5:])
		if h.QPN == ManagerQPN && (op != Datagram || h.QKey != managerQKey) {
			return nil, errMalformed
		}
	}
	if op.has(hasImmediate) {
		h.Immediate = [4]byte(packet[op.headerLen()-4:])
	}
	return packet[op.headerLen():end], nil
}

func (h *Header) packetLen(payloadLen int) int {
	return h.Opcode.headerLen() + (payloadLen+3)&^3 + icrcLen
}

// put writes all of a packet but its ICRC and its payload, whose place it returns.
func (h *Header) put(packet []byte, payloadLen int) []byte {
	op := h.Opcode
	be.PutUint32(packet[len(packet)-icrcLen-4:], 0) // the pad, if there is one
	be.PutUint32(packet, uint32(op)<<24|uint32(-payloadLen&3)<<20|defaultPKey)
	be.PutUint32(packet[4:], h.QPN)
	be.PutUint32(packet[8:], uint32(h.PSN))
	if h.AckRequest {
		packet[8] = 0x80
	}
	more := packet[bthLen:op.headerLen()]
	switch {
	case op.has(hasRETH):
		be.PutUint64(more, h.Addr)
		be.PutUint32(more[8:], h.Key)
		be.PutUint32(more[12:], h.Length)
	case op.has(hasAETH):
		be.PutUint32(more, uint32(h.Syndrome)<<24|h.MSN&mask24)
		if op == AtomicAcknowledge {
			be.PutUint64(more[4:], h.Operand)
		}
	case op.has(hasIETH):
		be.PutUint32(more, h.Key)
	case op.Kind() == KindAtomic:
		be.PutUint64(more, h.Addr)
		be.PutUint32(more[8:], h.Key)
		be.PutUint64(more[12:], h.Operand)
		be.PutUint64(more[20:], h.Compare)
	case op.Kind() == KindDatagram:
		be.PutUint64(more, uint64(h.QKey)<<32|uint64(h.SourceQPN))
	case op == CNP:
		const becn = 0x40
		packet[4] = becn
		clear(more)
	}
	if op.has(hasImmediate) {
		copy(more[len(more)-4:], h.Immediate[:])
	}
	return packet[op.headerLen():][:payloadLen]
}

package wire

import (
	"encoding/binary"
	"hash/crc32"
)

// An FPDU is a 2-byte length, a DDP header, a payload, padding to a multiple of 4, and a CRC.
const (
	// MinFrameLen is enough of any FPDU for FrameLen and HeaderLen.
	MinFrameLen = 4
	// MaxFrameLen is the longest FPDU that a peer can send.
	MaxFrameLen = lengthLen + 0xffff + 3 + crcLen
	// MaxHeaderLen is the longer of the two results of HeaderLen.
	MaxHeaderLen = lengthLen + untaggedLen
	// MaxTrailerLen is the longest result of TrailerLen.
	MaxTrailerLen = 3 + crcLen
	// ReadRequestLen is the payload length of a Read Request.
	ReadRequestLen = 28

	lengthLen, taggedLen, untaggedLen, crcLen = 2, 14, 18, 4

	maxSegmentLen = 64768 // what RFC 5044 lets a sender use

	ddpTagged    = 0x80
	ddpLast      = 0x40
	ddpVersion   = 0x01
	rdmapVersion = 0x40

	taggedHeaderLen = lengthLen + taggedLen
	// These are the two control bytes of the last FPDU of a message, without the opcode.
	endsUntagged = (ddpLast|ddpVersion)<<8 | rdmapVersion
	endsTagged   = ddpTagged<<8 | endsUntagged
)

// Opcode is an RDMAP message type.
type Opcode uint8

// The messages of RFC 5040.
const (
	OpWrite Opcode = iota
	OpReadRequest
	OpReadResponse
	OpSend
	OpSendInvalidate
	OpSendSolicited
	OpSendSolicitedInvalidate
	OpTerminate
)

// The untagged queues. Each numbers its messages from 1.
const (
	QueueSend = iota
	QueueRead
	QueueTerminate
	Queues
)

// Tagged reports whether the message is placed by STag.
func (o Opcode) Tagged() bool { return o == OpWrite || o == OpReadResponse }

// Invalidates reports whether the message is a Send that names an STag to invalidate.
func (o Opcode) Invalidates() bool { return o == OpSendInvalidate || o == OpSendSolicitedInvalidate }

// Queue returns the queue of an untagged message.
func (o Opcode) Queue() int {
	switch o {
	case OpReadRequest:
		return QueueRead
	case OpTerminate:
		return QueueTerminate
	case OpSend, OpSendInvalidate, OpSendSolicited, OpSendSolicitedInvalidate:
	case OpWrite, OpReadResponse: // which are tagged, and have none
	}
	return QueueSend
}

// HeaderLen is the length of the message's FPDUs up to the payload.
func (o Opcode) HeaderLen() int {
	if o.Tagged() {
		return lengthLen + taggedLen
	}
	return lengthLen + untaggedLen
}

// MaxPayload is the most that one FPDU of the message carries within a TCP segment of mss bytes.
// It is a multiple of 4, so that only a message's last FPDU has padding.
func (o Opcode) MaxPayload(mss int) int {
	return (min(mss-crcLen, lengthLen+maxSegmentLen) - o.HeaderLen()) &^ 3
}

// A Header is all of an FPDU that comes before its payload.
type Header struct {
	Opcode Opcode
	Last   bool
	// STag is the target of a tagged message, or the one that a Send invalidates.
	STag uint32
	// MSN numbers an untagged message.
	MSN uint32
	// Offset is the TO of a tagged segment, or the MO of an untagged one.
	Offset     uint64
	PayloadLen int
}

// Append adds the header to b.
func (h *Header) Append(b []byte) []byte {
	tagged := h.Opcode.Tagged()
	b = binary.BigEndian.AppendUint16(b, uint16(h.Opcode.HeaderLen()-lengthLen+h.PayloadLen))
	b = append(b, bit[uint8](tagged, ddpTagged)|bit[uint8](h.Last, ddpLast)|ddpVersion, rdmapVersion|byte(h.Opcode))
	b = binary.BigEndian.AppendUint32(b, h.STag)
	if tagged {
		return binary.BigEndian.AppendUint64(b, h.Offset)
	}
	b = binary.BigEndian.AppendUint32(b, uint32(h.Opcode.Queue()))
	b = binary.BigEndian.AppendUint32(b, h.MSN)
	return binary.BigEndian.AppendUint32(b, uint32(h.Offset))
}

// FrameLen returns the whole length of the FPDU that starts b.
func FrameLen(b []byte) int {
	return (lengthLen+int(binary.BigEndian.Uint16(b))+3)&^3 + crcLen
}

// HeaderLen returns how much of the FPDU that starts b is needed by ParseHeader.
func HeaderLen(b []byte) int {
	length := lengthLen + untaggedLen
	if b[2]&ddpTagged != 0 {
		length = lengthLen + taggedLen
	}
	return min(length, lengthLen+int(binary.BigEndian.Uint16(b)))
}

// ParseHeader decodes the first HeaderLen bytes of an FPDU. If they are bad, it returns the cause
// with which to terminate.
func ParseHeader(b []byte) (Header, Cause) {
	if len(b) < MinFrameLen {
		return Header{}, CauseBrokenStream
	}
	tagged, opcode := b[2]&ddpTagged != 0, Opcode(b[3]&0x0f)
	switch {
	case b[2]&0x03 != ddpVersion && tagged:
		return Header{}, CauseTaggedVersion
	case b[2]&0x03 != ddpVersion:
		return Header{}, CauseUntaggedVersion
	case b[3]&0xc0 != rdmapVersion:
		return Header{}, CauseRDMAPVersion
	case opcode > OpTerminate || opcode.Tagged() != tagged:
		return Header{}, CauseUnexpectedOpcode
	case len(b) < opcode.HeaderLen():
		return Header{}, CauseBrokenStream
	}
	h := Header{
		Opcode: opcode, Last: b[2]&ddpLast != 0, STag: binary.BigEndian.Uint32(b[4:]),
		PayloadLen: lengthLen + int(binary.BigEndian.Uint16(b)) - opcode.HeaderLen(),
	}
	if tagged {
		h.Offset = binary.BigEndian.Uint64(b[8:])
		return h, NoCause
	}
	if binary.BigEndian.Uint32(b[8:]) != uint32(opcode.Queue()) {
		return Header{}, CauseBadQueue
	}
	h.MSN, h.Offset = binary.BigEndian.Uint32(b[12:]), uint64(binary.BigEndian.Uint32(b[16:]))
	return h, NoCause
}

// TrailerLen is the length of the padding and the CRC after a payload. Both kinds of header are a
// multiple of 4 long, so nothing else matters.
func TrailerLen(payloadLen int) int { return -payloadLen&3 + crcLen }

// Checksum extends the CRC of an FPDU, which starts at 0, over b.
func Checksum(sum uint32, b []byte) uint32 {
	return crc32.Update(sum, crc32.MakeTable(crc32.Castagnoli), b)
}

// AppendTrailer adds the padding and the CRC field to b. With withCRC, sum is the Checksum of the
// header and the payload; without, the field is zero.
func AppendTrailer(b []byte, payloadLen int, withCRC bool, sum uint32) []byte {
	start := len(b)
	b = append(b, "\x00\x00\x00"[:-payloadLen&3]...)
	if !withCRC {
		return append(b, 0, 0, 0, 0)
	}
	return binary.LittleEndian.AppendUint32(b, Checksum(sum, b[start:]))
}

// AppendFrame adds a whole FPDU to b.
func AppendFrame(b []byte, h Header, payload []byte, withCRC bool) []byte {
	start := len(b)
	h.PayloadLen = len(payload)
	b = append(h.Append(b), payload...)
	return AppendTrailer(b, len(payload), withCRC, Checksum(0, b[start:]))
}

// GoodCRC checks a whole FPDU.
func GoodCRC(frame []byte) bool {
	end := len(frame) - crcLen
	return Checksum(0, frame[:end]) == binary.LittleEndian.Uint32(frame[end:])
}

// A ReadRequest is the payload of that message. The sink is the requester's buffer.
type ReadRequest struct {
	SinkSTag, SourceSTag     uint32
	SinkOffset, SourceOffset uint64
	Length                   uint32
}

// Append adds the payload to b.
func (r ReadRequest) Append(b []byte) []byte {
	var payload [ReadRequestLen]byte
	r.put(&payload)
	return append(b, payload[:]...)
}

func (r ReadRequest) put(b *[ReadRequestLen]byte) {
	binary.BigEndian.PutUint32(b[:], r.SinkSTag)
	binary.BigEndian.PutUint64(b[4:], r.SinkOffset)
	binary.BigEndian.PutUint32(b[12:], r.Length)
	binary.BigEndian.PutUint32(b[16:], r.SourceSTag)
	binary.BigEndian.PutUint64(b[20:], r.SourceOffset)
}

// ParseReadRequest decodes ReadRequestLen bytes.
func ParseReadRequest(b []byte) ReadRequest {
	return ReadRequest{
		SinkSTag: binary.BigEndian.Uint32(b), SinkOffset: binary.BigEndian.Uint64(b[4:]),
		Length:     binary.BigEndian.Uint32(b[12:]),
		SourceSTag: binary.BigEndian.Uint32(b[16:]), SourceOffset: binary.BigEndian.Uint64(b[20:]),
	}
}

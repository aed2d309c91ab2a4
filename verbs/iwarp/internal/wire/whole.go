package wire

// These functions are quicker ways to handle the commonest small messages, which have one FPDU and no CRC.

import "encoding/binary"

// EndsTagged reports whether b starts with the last FPDU of a tagged message that has this opcode.
func EndsTagged(b []byte, opcode Opcode) bool {
	return len(b) >= taggedHeaderLen && binary.BigEndian.Uint16(b[2:]) == endsTagged|uint16(opcode)
}

// ParseTagged is a quicker [ParseHeader] for an FPDU that [EndsTagged] has accepted. frameLen is 0 unless the FPDU is whole.
func ParseTagged(b []byte) (stag uint32, offset uint64, payload []byte, frameLen int) {
	end := lengthLen + int(binary.BigEndian.Uint16(b))
	if end < taggedHeaderLen || len(b) < FrameLen(b) {
		return 0, 0, nil, 0
	}
	return binary.BigEndian.Uint32(b[4:]), binary.BigEndian.Uint64(b[8:]), b[taggedHeaderLen:end], FrameLen(b)
}

// AppendTagged is a quicker [AppendFrame] for a Write or a Read Response. b must have the capacity.
func AppendTagged(b []byte, opcode Opcode, stag uint32, offset uint64, payload []byte) []byte {
	frame := b[len(b):][:taggedHeaderLen+len(payload)+TrailerLen(len(payload))]
	binary.BigEndian.PutUint64(frame[len(frame)-8:], 0) // This comes first, because it covers more than the trailer.
	binary.BigEndian.PutUint64(frame, uint64(taggedLen+len(payload))<<48|(endsTagged|uint64(opcode))<<32|uint64(stag))
	binary.BigEndian.PutUint64(frame[8:], offset)
	copy(frame[taggedHeaderLen:], payload)
	return b[:len(b)+len(frame)]
}

// AppendFrame is a quicker [AppendFrame] for the Read Request. b must have the capacity.
func (r ReadRequest) AppendFrame(b []byte, msn uint32) []byte {
	frame := (*[MaxHeaderLen + ReadRequestLen + crcLen]byte)(b[len(b):cap(b)])
	binary.BigEndian.PutUint64(frame[:], (untaggedLen+ReadRequestLen)<<48|(endsUntagged|uint64(OpReadRequest))<<32)
	binary.BigEndian.PutUint64(frame[8:], QueueRead<<32|uint64(msn))
	binary.BigEndian.PutUint32(frame[16:], 0)
	r.put((*[ReadRequestLen]byte)(frame[MaxHeaderLen:]))
	binary.BigEndian.PutUint32(frame[MaxHeaderLen+ReadRequestLen:], 0)
	return b[:len(b)+len(frame)]
}

// Package wire encodes and decodes iWARP: MPA (RFC 5044 and 6581), DDP (RFC 5041) and RDMAP
// (RFC 5040). It does no I/O.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

const (
	// HandshakeHeaderLen is the fixed part of an MPA request or reply.
	HandshakeHeaderLen = 20
	// Unnegotiated is an IRD or ORD that is left to the applications.
	Unnegotiated = 0x3fff

	requestKey     = "MPA ID Req Frame"
	replyKey       = "MPA ID Rep Frame"
	maxPrivateData = 512
	enhancedLen    = 4

	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10

	wordHigh = 0x8000
	wordNext = 0x4000
)

// RTR is a set of ready-to-receive messages, for peer-to-peer mode.
type RTR uint8

// The empty messages that can serve as an RTR.
const (
	RTRSend RTR = 1 << iota
	RTRWrite
	RTRRead
)

// A Handshake is an MPA request or reply.
type Handshake struct {
	Reply                bool
	Markers, CRC, Reject bool
	Revision             uint8
	// Enhanced says that the four fields after it are on the wire.
	Enhanced   bool
	PeerToPeer bool
	RTR        RTR
	IRD, ORD   uint16

	PrivateData []byte
}

func bit[T uint8 | uint16 | RTR](set bool, value T) T {
	if set {
		return value
	}
	return 0
}

// Append adds the frame to b.
func (h Handshake) Append(b []byte) []byte {
	key := requestKey
	if h.Reply {
		key = replyKey
	}
	flags := bit[uint8](h.Markers, flagMarkers) | bit[uint8](h.CRC, flagCRC) |
		bit[uint8](h.Reject, flagReject) | bit[uint8](h.Enhanced, flagEnhanced)
	b = append(append(b, key...), flags, h.Revision)
	b = binary.BigEndian.AppendUint16(b, uint16(len(h.PrivateData))+bit[uint16](h.Enhanced, enhancedLen))
	if h.Enhanced {
		b = binary.BigEndian.AppendUint16(b,
			h.IRD|bit[uint16](h.PeerToPeer, wordHigh)|bit[uint16](h.RTR&RTRSend != 0, wordNext))
		b = binary.BigEndian.AppendUint16(b,
			h.ORD|bit[uint16](h.RTR&RTRWrite != 0, wordHigh)|bit[uint16](h.RTR&RTRRead != 0, wordNext))
	}
	return append(b, h.PrivateData...)
}

// HandshakeLen checks the fixed part of a frame and returns the length of the whole.
func HandshakeLen(header []byte) (int, error) {
	if len(header) < HandshakeHeaderLen {
		return 0, errors.New("the MPA frame is cut short")
	}
	key, revision, length := string(header[:16]), header[17], int(binary.BigEndian.Uint16(header[18:]))
	switch {
	case key != requestKey && key != replyKey:
		return 0, fmt.Errorf("%+q is not the start of an MPA frame", key)
	case revision != 1 && revision != 2:
		return 0, fmt.Errorf("MPA revision %d is unknown", revision)
	case length > maxPrivateData:
		return 0, fmt.Errorf("%d bytes of private data are more than MPA allows", length)
	}
	return HandshakeHeaderLen + length, nil
}

// ParseHandshake decodes the frame at the start of b. Its private data points into b.
func ParseHandshake(b []byte) (Handshake, error) {
	length, err := HandshakeLen(b)
	if err != nil {
		return Handshake{}, err
	}
	if len(b) < length {
		return Handshake{}, errors.New("the MPA private data is cut short")
	}
	flags := b[16]
	h := Handshake{
		Reply: string(b[:16]) == replyKey, Revision: b[17],
		Markers: flags&flagMarkers != 0, CRC: flags&flagCRC != 0, Reject: flags&flagReject != 0,
		Enhanced: flags&flagEnhanced != 0 && b[17] == 2, PrivateData: b[HandshakeHeaderLen:length],
	}
	if !h.Enhanced {
		return h, nil
	}
	if len(h.PrivateData) < enhancedLen {
		return Handshake{}, errors.New("the enhanced MPA frame has no IRD and ORD")
	}
	first, second := binary.BigEndian.Uint16(h.PrivateData), binary.BigEndian.Uint16(h.PrivateData[2:])
	h.PeerToPeer = first&wordHigh != 0
	h.RTR = bit(first&wordNext != 0, RTRSend) | bit(second&wordHigh != 0, RTRWrite) | bit(second&wordNext != 0, RTRRead)
	h.IRD, h.ORD = first&Unnegotiated, second&Unnegotiated
	h.PrivateData = h.PrivateData[enhancedLen:]
	return h, nil
}

package wire

import (
	"errors"
	"fmt"
	"math/bits"
)

// A Cause is why a connection is terminated: 4 bits of layer, 4 of error type and 8 of code.
type Cause uint16

// The causes of RFC 5040, 5041, 5044 and 6581.
const (
	NoCause Cause = 0xffff

	CauseLocalFailure     Cause = 0x0000
	CauseSourceSTag       Cause = 0x0100
	CauseSourceBounds     Cause = 0x0101
	CauseAccessRights     Cause = 0x0102
	CauseSourceStream     Cause = 0x0103
	CauseSourceWraps      Cause = 0x0104
	CauseRDMAPVersion     Cause = 0x0205
	CauseUnexpectedOpcode Cause = 0x0206
	CauseBrokenStream     Cause = 0x0207
	CauseCannotInvalidate Cause = 0x0209
	CauseTargetSTag       Cause = 0x1100
	CauseTargetBounds     Cause = 0x1101
	CauseTargetStream     Cause = 0x1102
	CauseTargetWraps      Cause = 0x1103
	CauseTaggedVersion    Cause = 0x1104
	CauseBadQueue         Cause = 0x1201
	CauseNoReceive        Cause = 0x1202
	CauseBadMSN           Cause = 0x1203
	CauseBadOffset        Cause = 0x1204
	CauseTooLong          Cause = 0x1205
	CauseUntaggedVersion  Cause = 0x1206
	CauseBadCRC           Cause = 0x2002
	CauseTooLittleIRD     Cause = 0x2006
	CauseNoCommonRTR      Cause = 0x2007
)

// IsRemoteProtection reports whether RDMAP refused access to memory.
func (c Cause) IsRemoteProtection() bool { return c>>8 == CauseSourceSTag>>8 }

func (c Cause) meaning() string {
	return map[Cause]string{
		CauseLocalFailure:     "local failure",
		CauseSourceSTag:       "invalid STag",
		CauseSourceBounds:     "out of bounds",
		CauseAccessRights:     "access rights violated",
		CauseSourceStream:     "STag of another connection",
		CauseSourceWraps:      "address wraps",
		0x0109:                "STag cannot be invalidated",
		0x01ff:                "protection fault",
		CauseRDMAPVersion:     "bad RDMAP version",
		CauseUnexpectedOpcode: "unexpected opcode",
		CauseBrokenStream:     "the stream cannot go on",
		0x0208:                "no stream can go on",
		CauseCannotInvalidate: "STag cannot be invalidated",
		0x02ff:                "operation fault",
		0x1000:                "local DDP failure",
		CauseTargetSTag:       "invalid STag",
		CauseTargetBounds:     "out of bounds",
		CauseTargetStream:     "STag of another connection",
		CauseTargetWraps:      "address wraps",
		CauseTaggedVersion:    "bad DDP version",
		CauseBadQueue:         "bad queue number",
		CauseNoReceive:        "no receive for the message",
		CauseBadMSN:           "MSN out of range",
		CauseBadOffset:        "bad message offset",
		CauseTooLong:          "message too long for the receive",
		CauseUntaggedVersion:  "bad DDP version",
		0x2001:                "connection lost",
		CauseBadCRC:           "bad CRC",
		0x2003:                "marker and length disagree",
		0x2004:                "bad MPA request or reply",
		0x2005:                "local MPA failure",
		CauseTooLittleIRD:     "too little IRD",
		CauseNoCommonRTR:      "no common RTR message",
	}[c]
}

// String gives the meaning, and then layer/type/code.
func (c Cause) String() string {
	meaning := c.meaning()
	if meaning == "" {
		meaning = "unknown cause"
	}
	return fmt.Sprintf("%s (%d/%d/%d)", meaning, uint16(c>>12), uint16(c>>8&0xf), uint16(c&0xff))
}

// swapped exchanges the layer and the error type.
func (c Cause) swapped() Cause {
	return Cause(bits.RotateLeft8(uint8(c>>8), 4))<<8 | c&0xff
}

const (
	terminateControlLen = 4

	flagLength  = 0x80
	flagHeader  = 0x40
	flagRequest = 0x20
	siwFlags    = 0x07
)

// A Terminate is the payload of that message.
type Terminate struct {
	Cause Cause
	// Siw marks the form that Linux's siw writes on a little-endian host, with the layer and the
	// type exchanged and the flag bits reversed.
	Siw                              bool
	HasLength, HasHeader, HasRequest bool
	// Echo is the start of the offending FPDU: its header, then a Read Request's payload.
	Echo []byte
}

// Append adds the payload to b.
func (t Terminate) Append(b []byte) []byte {
	cause := t.Cause
	flags := bit[uint8](t.HasLength, flagLength) | bit[uint8](t.HasHeader, flagHeader) |
		bit[uint8](t.HasRequest, flagRequest)
	if t.Siw {
		cause, flags = cause.swapped(), bits.Reverse8(flags)
	}
	return append(append(b, byte(cause>>8), byte(cause), flags, 0), t.Echo...)
}

// ParseTerminate decodes a payload in either form. Its Echo points into b.
func ParseTerminate(b []byte) (Terminate, error) {
	if len(b) < terminateControlLen {
		return Terminate{}, errors.New("the Terminate is cut short")
	}
	t := Terminate{Cause: Cause(b[0])<<8 | Cause(b[1]), Echo: b[terminateControlLen:]}
	flags := b[2]
	t.Siw = flags&siwFlags != 0 || flags == 0 && t.Cause.meaning() == "" && t.Cause.swapped().meaning() != ""
	if t.Siw {
		t.Cause, flags = t.Cause.swapped(), bits.Reverse8(flags)
	}
	t.HasLength, t.HasHeader, t.HasRequest = flags&flagLength != 0, flags&flagHeader != 0, flags&flagRequest != 0
	return t, nil
}

// ReadRequest returns the Read Request that drew the Terminate, if it is echoed.
func (t Terminate) ReadRequest() (ReadRequest, bool) {
	if !t.HasRequest || len(t.Echo) < ReadRequestLen {
		return ReadRequest{}, false
	}
	return ParseReadRequest(t.Echo[len(t.Echo)-ReadRequestLen:]), true
}

// String gives the cause and the raw control bytes. Without flags nothing tells the two forms
// apart, so then it gives both readings that make sense.
func (t Terminate) String() string {
	control := t.Append(nil)[:terminateControlLen]
	text := t.Cause.String()
	if other := t.Cause.swapped(); control[2] == 0 && other != t.Cause && other.meaning() != "" {
		text += " or, from Linux's siw, " + other.String()
	}
	return fmt.Sprintf("%s, bytes % x", text, control)
}

package wire

import (
	"bytes"
	"encoding/binary"
)

// ParametersLen is the length of that item, which both ends must have from [WithParameters] on.
const ParametersLen = 320

// The values of [Test.Method].
const (
	OneSize = iota
	AllSizes
	Endless
)

// The values of [Test.Connection].
const (
	RC = 0
	UD = 2
)

// The values of [Test.Verb].
const (
	Send = iota
	SendImmediate
	Write
	WriteImmediate
	Read
	Atomic
)

// A Test is what the ends must agree on. The fields that are not numbers or codes are 0 or 1.
type Test struct {
	Method, Connection, Verb, IsBandwidth, FetchesAndAdds, IsTimed, ShowsMiB, _ uint32
	Size, Iterations                                                            uint64
	Encrypts, QPs, Seconds, UsesCM, _                                           uint32
	// Special is what krpingd lacks: vendors' features, and perftest's own validation.
	Special [3]uint32
}

// Extras are what only krpingd tells. They lie where perftest has its firmware's version, which no peer reads.
type Extras struct {
	IsClient, IsDuplex, Validates, ConnectsByCM bool
	RxDepth                                     uint32
	// DatagramWindow, unless 0, is how many may be on their way to this end.
	DatagramWindow uint32
	// ID tells this end's data connections from those of others.
	ID uint64
	// GivesReceipts says that this end tells the sender of datagrams at what rate they have arrived.
	GivesReceipts bool
}

// Parameters describe the test, and the sender's device.
type Parameters struct {
	Test
	// MaxReads is how many Reads the device serves at once.
	MaxReads uint32
	// Extras is nil unless the sender is krpingd. If both ends are, all that follows goes in frames.
	Extras *Extras
}

const (
	deviceAt, maxReadsAt = 80, 224
	mark                 = "krpingd\x00"
)

// Encode returns the item.
func (p Parameters) Encode() []byte {
	item := make([]byte, ParametersLen)
	_, _ = binary.Encode(item, be, p.Test) // there is room
	binary.NativeEndian.PutUint32(item[maxReadsAt:], p.MaxReads)
	if p.Extras != nil {
		_, _ = binary.Encode(item[deviceAt+copy(item[deviceAt:], mark):], be, p.Extras)
	}
	return item
}

// ParseParameters undoes Encode.
func ParseParameters(item []byte) (p Parameters, err error) {
	if len(item) != ParametersLen {
		return p, bad("the test's parameters", item)
	}
	_, _ = binary.Decode(item, be, &p.Test) // there is enough
	// It is in the sender's own byte order, and is never large.
	p.MaxReads = min(binary.LittleEndian.Uint32(item[maxReadsAt:]), be.Uint32(item[maxReadsAt:]))
	if rest, isKrpingd := bytes.CutPrefix(item[deviceAt:], []byte(mark)); isKrpingd {
		p.Extras = new(Extras)
		_, _ = binary.Decode(rest, be, p.Extras)
	}
	return p, nil
}

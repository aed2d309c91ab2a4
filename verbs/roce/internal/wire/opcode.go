package wire

// An Opcode is the first byte of a packet.
type Opcode uint8

// The opcodes of the reliable transport, and the others that reach it.
const (
	SendFirst Opcode = iota
	SendMiddle
	SendLast
	SendLastImmediate
	SendOnly
	SendOnlyImmediate
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImmediate
	WriteOnly
	WriteOnlyImmediate
	ReadRequest
	ReadResponseFirst
	ReadResponseMiddle
	ReadResponseLast
	ReadResponseOnly
	Acknowledge
	AtomicAcknowledge
	CompareSwap
	FetchAdd
	SendLastInvalidate Opcode = 0x16
	SendOnlyInvalidate Opcode = 0x17
	// Datagram also carries the connection manager's messages.
	Datagram          Opcode = 0x64
	DatagramImmediate Opcode = 0x65
	// CNP asks a sender to slow down.
	CNP Opcode = 0x81
)

// A Kind is the sort of message that a packet is part of.
type Kind uint8

// The kinds. The first four are requests.
const (
	KindSend Kind = iota + 1
	KindWrite
	KindRead
	KindAtomic
	KindReadResponse
	KindAcknowledge
	KindDatagram
	KindCNP
)

// traits are the place of a packet in its message, and the headers that follow its BTH.
type traits uint8

const (
	first traits = 1 << iota
	last
	hasRETH
	hasAETH
	hasImmediate
	hasIETH

	only = first | last
)

// layouts has the zero value for an opcode that is not known.
var layouts = [256]struct {
	kind Kind
	traits
	// length counts all the headers.
	length uint8
}{
	SendFirst:          {KindSend, first, bthLen},
	SendMiddle:         {KindSend, 0, bthLen},
	SendLast:           {KindSend, last, bthLen},
	SendLastImmediate:  {KindSend, last | hasImmediate, bthLen + 4},
	SendOnly:           {KindSend, only, bthLen},
	SendOnlyImmediate:  {KindSend, only | hasImmediate, bthLen + 4},
	SendLastInvalidate: {KindSend, last | hasIETH, bthLen + 4},
	SendOnlyInvalidate: {KindSend, only | hasIETH, bthLen + 4},
	WriteFirst:         {KindWrite, first | hasRETH, bthLen + 16},
	WriteMiddle:        {KindWrite, 0, bthLen},
	WriteLast:          {KindWrite, last, bthLen},
	WriteLastImmediate: {KindWrite, last | hasImmediate, bthLen + 4},
	WriteOnly:          {KindWrite, only | hasRETH, bthLen + 16},
	WriteOnlyImmediate: {KindWrite, only | hasRETH | hasImmediate, bthLen + 20},
	ReadRequest:        {KindRead, only | hasRETH, bthLen + 16},
	ReadResponseFirst:  {KindReadResponse, first | hasAETH, bthLen + 4},
	ReadResponseMiddle: {KindReadResponse, 0, bthLen},
	ReadResponseLast:   {KindReadResponse, last | hasAETH, bthLen + 4},
	ReadResponseOnly:   {KindReadResponse, only | hasAETH, bthLen + 4},
	Acknowledge:        {KindAcknowledge, only | hasAETH, bthLen + 4},
	AtomicAcknowledge:  {KindAcknowledge, only | hasAETH, bthLen + 12},
	CompareSwap:        {KindAtomic, only, bthLen + 28},
	FetchAdd:           {KindAtomic, only, bthLen + 28},
	Datagram:           {KindDatagram, only, bthLen + 8},
	DatagramImmediate:  {KindDatagram, only | hasImmediate, bthLen + 12},
	CNP:                {KindCNP, only, bthLen + 16},
}

// Kind is 0 for an opcode that is not known.
func (o Opcode) Kind() Kind { return layouts[o].kind }

func (o Opcode) has(t traits) bool { return layouts[o].traits&t != 0 }
func (o Opcode) headerLen() int    { return int(layouts[o].length) }

// IsRequest reports whether the packet is for a responder.
func (o Opcode) IsRequest() bool {
	kind := o.Kind()
	return kind == KindSend || kind == KindWrite || kind == KindRead || kind == KindAtomic
}

// IsFirst reports whether the packet begins a message.
func (o Opcode) IsFirst() bool { return o.has(first) }

// IsLast reports whether the packet ends a message.
func (o Opcode) IsLast() bool { return o.has(last) }

// HasImmediate reports whether [Header.Immediate] is on the wire.
func (o Opcode) HasImmediate() bool { return o.has(hasImmediate) }

// Invalidates reports whether [Header.Key] is one for the receiver to invalidate.
func (o Opcode) Invalidates() bool { return o.has(hasIETH) }

// A Series is the opcodes of one sort of message.
type Series struct{ First, Middle, Last, Only Opcode }

// At returns the opcode of packet i of n.
func (s Series) At(i, n int) Opcode {
	switch {
	case n == 1:
		return s.Only
	case i == 0:
		return s.First
	case i == n-1:
		return s.Last
	}
	return s.Middle
}

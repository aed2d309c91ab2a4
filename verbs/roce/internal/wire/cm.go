package wire

import (
	"bytes"
	"math/bits"
	"net/netip"
	"strconv"
)

// An Attribute says which message of the connection manager a datagram is.
type Attribute uint16

// The messages.
const (
	REQ         Attribute = 0x10 + iota // asks for a connection
	MRA                                 // asks for patience
	REJ                                 // refuses, or withdraws
	REP                                 // accepts
	RTU                                 // confirms a REP
	DREQ                                // disconnects
	DREP                                // confirms a DREQ
	SIDRRequest                         // asks which datagram QP has a port
	SIDRReply                           // tells, or refuses
)

// The room for an application's private data.
const (
	ConnectData = 56
	AcceptData  = 196
	RejectData  = 148
)

const (
	madLen, bodyAt = 256, 24
	// envelope is the base version, the class, its version and the method.
	envelope = 0x01070203
	// tcpPortSpace is the service ID of RDMA port 0.
	tcpPortSpace, udpPortSpace = 0x01060000, 0x01110000
	// Retries is the highest count that a REQ can give. For RNR NAKs it means no limit.
	Retries = 7
	// CMRetries is how often each end repeats a REQ or a REP.
	CMRetries = 15
)

// privateAt is where the private data starts in a body.
func (a Attribute) privateAt() int { return [...]int{176, 10, 84, 36, 8, 12, 8, 52, 96}[a-REQ] }

// A Reason is why a REJ was sent.
type Reason uint16

// The reasons that this package and its users give.
const (
	ReasonNoResources  Reason = 3
	ReasonTimeout      Reason = 4
	ReasonNoListener   Reason = 8
	ReasonTransport    Reason = 9
	ReasonStale        Reason = 10
	ReasonGID          Reason = 12
	ReasonAlternateGID Reason = 18
	ReasonMTU          Reason = 26
	ReasonConsumer     Reason = 28
)

func (r Reason) String() string {
	text := "reason " + strconv.Itoa(int(r))
	if words := map[Reason]string{
		ReasonNoResources: "no resources", ReasonTimeout: "it gave up", ReasonNoListener: "no listener on that port",
		ReasonTransport: "not a reliable connection", ReasonStale: "a stale connection",
		ReasonGID: "an address is not the one that it sees", ReasonAlternateGID: "an alternate path",
		ReasonMTU: "the MTU is too large", ReasonConsumer: "the application said no",
	}[r]; words != "" {
		text += ", " + words
	}
	return text
}

// A Subject is the message that a REJ or an MRA answers.
type Subject uint8

// The subjects.
const (
	AboutREQ Subject = iota
	AboutREP
	AboutOther
)

// A Message is one of the connection manager's. "Local" means its sender.
type Message struct {
	Attribute         Attribute
	Transaction       uint64
	LocalID, RemoteID uint32
	// PrivateData arrives padded with zeros.
	PrivateData []byte

	// QPN is the sender's in a REQ or a REP, and the receiver's in a DREQ.
	QPN uint32
	// PSN is the first that the sender of a REQ or a REP expects to receive.
	PSN PSN
	// QKey is in a SIDRReply, whose Reason is 0 unless it refuses.
	QKey uint32
	// GUID is also in a REJ with ReasonTimeout.
	GUID uint64
	// IRD is how many Reads the sender will serve at once, and ORD how many it will ask for.
	IRD, ORD uint8

	Path
	// Unfit, unless 0, is why a REQ that has arrived cannot be served.
	Unfit Reason

	About  Subject
	Reason Reason
	// Timeout is how long an MRA asks for, and a REQ allows for each answer.
	Timeout TimeCode
}

// A Path is what a REQ says of the connection.
type Path struct {
	// Source and Dest have RDMA ports, which no socket has.
	Source, Dest netip.AddrPort
	MTU          int
	TOS          uint8
	AckTimeout   TimeCode
}

// AddMessage adds the packet of m.
func (b *Batch) AddMessage(m *Message) {
	mad := b.Begin(&Header{Opcode: Datagram, QPN: ManagerQPN, QKey: managerQKey, SourceQPN: ManagerQPN}, madLen)
	clear(mad)
	be.PutUint32(mad, envelope)
	be.PutUint64(mad[8:], m.Transaction)
	be.PutUint16(mad[16:], uint16(m.Attribute))
	body := mad[bodyAt:]
	be.PutUint32(body, m.LocalID)
	be.PutUint32(body[4:], m.RemoteID)
	copy(body[m.Attribute.privateAt():], m.PrivateData)
	switch m.Attribute {
	case REQ:
		m.putRequest(body)
	case REP:
		const ackDelay = 15
		put24(body[12:], m.QPN)
		put24(body[20:], uint32(m.PSN))
		body[24], body[25], body[26], body[27] = m.IRD, m.ORD, ackDelay<<3, Retries<<5
		be.PutUint64(body[28:], m.GUID)
	case MRA:
		body[8], body[9] = byte(m.About)<<6, byte(m.Timeout)<<3
	case REJ:
		body[8] = byte(m.About) << 6
		be.PutUint16(body[10:], uint16(m.Reason))
		if m.Reason == ReasonTimeout {
			body[9] = 8 << 1
			be.PutUint64(body[12:], m.GUID)
		}
	case DREQ:
		put24(body[8:], m.QPN)
	case SIDRRequest, SIDRReply:
		m.putResolution(body)
	case RTU, DREP: // which have only the IDs
	}
	b.Finish()
}

func (m *Message) putRequest(body []byte) {
	const permissiveLIDs, hopLimit = 0xffffffff, 64
	be.PutUint64(body[8:], tcpPortSpace|uint64(m.Dest.Port()))
	be.PutUint64(body[16:], m.GUID)
	put24(body[32:], m.QPN)
	put24(body[44:], uint32(m.PSN))
	body[35], body[39] = m.IRD, m.ORD
	body[43], body[47] = byte(m.Timeout)<<3, byte(m.Timeout)<<3|Retries
	be.PutUint16(body[48:], defaultPKey)
	body[50], body[51] = byte(bits.Len(uint(m.MTU/MinMTU)))<<4|Retries, CMRetries<<4
	be.PutUint32(body[52:], permissiveLIDs)
	*(*[16]byte)(body[56:]), *(*[16]byte)(body[72:]) = m.Source.Addr().As16(), m.Dest.Addr().As16()
	body[92], body[93], body[95] = m.TOS, hopLimit, byte(m.AckTimeout)<<3
	*(*[ipHeaderLen]byte)(body[ipHeaderAt:]) = m.ipHeader()
}

const ipHeaderAt, ipHeaderLen = 140, 36

// ipHeader is the start of a REQ's private data, which is the RDMA connection manager's own.
func (p *Path) ipHeader() (header [ipHeaderLen]byte) {
	header[1] = 0x60
	if p.Dest.Addr().Is4() {
		header[1] = 0x40
	}
	be.PutUint16(header[2:], p.Source.Port())
	for i, addr := range [][]byte{p.Source.Addr().AsSlice(), p.Dest.Addr().AsSlice()} {
		copy(header[4+16*(i+1)-len(addr):], addr)
	}
	return header
}

// ParseMessage reads the payload of a Datagram. The private data still lies in it.
func ParseMessage(mad []byte) (Message, error) {
	if len(mad) != madLen || be.Uint32(mad) != envelope {
		return Message{}, errMalformed
	}
	body := mad[bodyAt:]
	m := Message{
		Attribute: Attribute(be.Uint16(mad[16:])), Transaction: be.Uint64(mad[8:]),
		LocalID: be.Uint32(body), RemoteID: be.Uint32(body[4:]),
	}
	switch m.Attribute {
	case REQ:
		m.parseRequest(body)
	case REP:
		m.QPN, m.PSN, m.IRD, m.ORD, m.GUID = get24(body[12:]), PSN(get24(body[20:])), body[24], body[25], be.Uint64(body[28:])
	case MRA:
		m.About, m.Timeout = Subject(body[8]>>6), TimeCode(body[9]>>3)
	case REJ:
		m.About, m.Reason = Subject(body[8]>>6), Reason(be.Uint16(body[10:]))
		if m.Reason == ReasonTimeout {
			m.GUID = be.Uint64(body[12:])
		}
	case DREQ:
		m.QPN = get24(body[8:])
	case SIDRRequest, SIDRReply:
		m.parseResolution(body)
	case RTU, DREP:
	default:
		return Message{}, errMalformed
	}
	m.PrivateData = body[m.Attribute.privateAt():]
	return m, nil
}

func (m *Message) parseRequest(body []byte) {
	service, mtuCode, ip := be.Uint64(body[8:]), body[50]>>4, body[ipHeaderAt:][:ipHeaderLen]
	m.RemoteID, m.GUID, m.QPN, m.PSN = 0, be.Uint64(body[16:]), get24(body[32:]), PSN(get24(body[44:]))
	m.IRD, m.ORD, m.Timeout = body[35], body[39], TimeCode(body[47]>>3)
	m.Path = Path{
		Source: netip.AddrPortFrom(netip.AddrFrom16([16]byte(body[56:])).Unmap(), be.Uint16(ip[2:])),
		Dest:   netip.AddrPortFrom(netip.AddrFrom16([16]byte(body[72:])).Unmap(), uint16(service)),
		MTU:    MinMTU << mtuCode / 2, TOS: body[92], AckTimeout: TimeCode(body[95] >> 3),
	}
	wanted := m.ipHeader()
	switch {
	case service&^0xffff != tcpPortSpace:
		m.Unfit = ReasonNoListener
	case body[43]&6 != 0:
		m.Unfit = ReasonTransport
	case be.Uint32(body[96:]) != 0:
		m.Unfit = ReasonAlternateGID
	case m.MTU < MinMTU || m.MTU > MaxMTU:
		m.Unfit = ReasonMTU
	case ip[0] != 0 || ip[1]>>4 != wanted[1]>>4 || !bytes.Equal(ip[20:], wanted[20:]):
		m.Unfit = ReasonConsumer
	}
}

package wire

// Service ID resolution (InfiniBand Architecture, volume 1, section 12.11) finds a datagram QP by its port.

import "net/netip"

const (
	statusUnsupported, statusRejected = 1, 2
	resolutionHeaderAt                = 16
)

func (m *Message) putResolution(body []byte) {
	be.PutUint32(body[4:], 0)
	if m.Attribute == SIDRRequest {
		be.PutUint16(body[4:], defaultPKey)
		be.PutUint64(body[8:], udpPortSpace|uint64(m.Dest.Port()))
		*(*[ipHeaderLen]byte)(body[resolutionHeaderAt:]) = m.ipHeader()
		return
	}
	be.PutUint32(body, m.RemoteID)
	if m.Reason == ReasonConsumer {
		body[4] = statusRejected
	} else if m.Reason != 0 {
		body[4] = statusUnsupported
	}
	put24(body[8:], m.QPN)
	be.PutUint64(body[12:], udpPortSpace|uint64(m.Dest.Port()))
	be.PutUint32(body[20:], m.QKey)
}

func (m *Message) parseResolution(body []byte) {
	if m.Attribute == SIDRReply {
		m.LocalID, m.RemoteID, m.QPN, m.QKey = 0, m.LocalID, get24(body[8:]), be.Uint32(body[20:])
		m.Dest = netip.AddrPortFrom(netip.Addr{}, be.Uint16(body[18:]))
		if body[4] == statusRejected {
			m.Reason = ReasonConsumer
		} else if body[4] != 0 {
			m.Reason = ReasonNoListener
		}
		return
	}
	service, ip := be.Uint64(body[8:]), body[resolutionHeaderAt:][:ipHeaderLen]
	source, dest := netip.AddrFrom16([16]byte(ip[4:])), netip.AddrFrom16([16]byte(ip[20:]))
	if ip[1]>>4 == 4 {
		source, dest = netip.AddrFrom4([4]byte(ip[16:])), netip.AddrFrom4([4]byte(ip[32:]))
	}
	m.RemoteID, m.Source, m.Dest = 0, netip.AddrPortFrom(source, be.Uint16(ip[2:])), netip.AddrPortFrom(dest, uint16(service))
	if service&^0xffff != udpPortSpace {
		m.Unfit = ReasonNoListener
	}
}

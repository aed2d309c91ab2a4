package roce

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// A sockaddr is a sockaddr_in or a sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

func (s *sockaddr) addrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(s[2:])
	if binary.NativeEndian.Uint16(s[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:])), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(s[8:])), port)
}

// link is 0 unless the address is link-local.
func (s *sockaddr) link() link {
	if binary.NativeEndian.Uint16(s[:]) == unix.AF_INET {
		return 0
	}
	return link(binary.NativeEndian.Uint32(s[24:]))
}

func (s *sockaddr) set(addr netip.Addr, l link, port uint16) {
	*s = sockaddr{}
	binary.BigEndian.PutUint16(s[2:], port)
	if addr.Is4() {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
		*(*[4]byte)(s[4:]) = addr.As4()
	} else {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET6)
		*(*[16]byte)(s[8:]) = addr.As16()
		binary.NativeEndian.PutUint32(s[24:], uint32(l))
	}
}

//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sockaddrOf returns nil for no address.
func sockaddrOf(a netip.AddrPort) *C.struct_sockaddr {
	addr, raw := a.Addr().Unmap(), new(unix.RawSockaddrInet6)
	binary.BigEndian.PutUint16(portBytes(raw), a.Port())
	switch {
	case addr.Is4():
		raw.Family, (*unix.RawSockaddrInet4)(unsafe.Pointer(raw)).Addr = unix.AF_INET, addr.As4()
	case addr.Is6():
		scope, _ := strconv.ParseUint(addr.Zone(), 10, 32)
		raw.Family, raw.Addr, raw.Scope_id = unix.AF_INET6, addr.As16(), uint32(scope)
		if iface, err := net.InterfaceByName(addr.Zone()); err == nil {
			raw.Scope_id = uint32(iface.Index)
		}
	default:
		return nil
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(raw))
}

func addrPortOf(sockaddr *C.struct_sockaddr) netip.AddrPort {
	raw := (*unix.RawSockaddrInet6)(unsafe.Pointer(sockaddr))
	addr := netip.AddrFrom16(raw.Addr).Unmap()
	if raw.Family == unix.AF_INET {
		addr = netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(raw)).Addr)
	} else if addr.IsLinkLocalUnicast() {
		if iface, err := net.InterfaceByIndex(int(raw.Scope_id)); err == nil {
			addr = addr.WithZone(iface.Name)
		}
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(portBytes(raw)))
}

func portBytes(raw *unix.RawSockaddrInet6) []byte { return (*[2]byte)(unsafe.Pointer(&raw.Port))[:] }

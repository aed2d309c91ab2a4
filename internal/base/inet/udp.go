package inet

import (
	"cmp"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Sockaddr takes the index of the interface that a link-local address needs, or 0.
func Sockaddr(addr netip.AddrPort, link uint32) unix.Sockaddr {
	if addr.Addr().Is4() {
		return &unix.SockaddrInet4{Port: int(addr.Port()), Addr: addr.Addr().As4()}
	}
	return &unix.SockaddrInet6{Port: int(addr.Port()), Addr: addr.Addr().As16(), ZoneId: link}
}

// OpenUDP returns a socket that neither blocks nor cuts a packet into fragments, and its port. If local has a
// port, sockets of the same user can share it. boundTo is as for [SendBy].
func OpenUDP(local netip.AddrPort, link uint32, boundTo string) (fd int, port uint16, err error) {
	family, level, option, mode := unix.AF_INET6, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO
	if local.Addr().Is4() {
		family, level, option, mode = unix.AF_INET, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO
	}
	if fd, err = unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err != nil {
		return 0, 0, err
	}
	SendBy(fd, boundTo) // An address in a VRF can be bound only after this.
	if local.Port() != 0 {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
	}
	err = cmp.Or(err, unix.SetsockoptInt(fd, level, option, mode), unix.Bind(fd, Sockaddr(local, link)))
	name, unnamed := unix.Getsockname(fd)
	if err = cmp.Or(err, unnamed); err != nil {
		_ = unix.Close(fd)
		return 0, 0, err
	}
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		port = uint16(name.Port)
	case *unix.SockaddrInet6:
		port = uint16(name.Port)
	}
	return fd, port, nil
}

// SendBy makes a socket use only one interface, as an RDMA NIC does. It does nothing if link is empty.
// Before Linux 5.7 this needs privilege, and the socket of another user then follows the routes.
func SendBy(fd int, link string) {
	if link != "" {
		_ = unix.BindToDevice(fd, link)
	}
}

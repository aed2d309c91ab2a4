package roce

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// A sender is the UDP socket from which one connection sends. Switches choose among equal paths by the source
// port, so as on a NIC each connection has its own (annex A17, section 3.2.1). Nothing is ever read from it.
type sender struct {
	fd   int
	port uint16
}

// fullSenderPause is how long a QP leaves a full sender alone, unless a packet comes for it first.
const fullSenderPause = 100 * time.Microsecond

// openSender returns nil if the process or the address has no socket to spare. Port 4791 then serves.
func openSender(p path) *sender {
	family, level, option, mode := unix.AF_INET6, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO
	if p.local.Is4() {
		family, level, option, mode = unix.AF_INET, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	err = cmp.Or(unix.SetsockoptInt(fd, level, option, mode), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, wantedBuffer), unix.Bind(fd, bindable(p.local, p.link, 0)))
	name, _ := unix.Getsockname(fd)
	port := 0
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		port = name.Port
	case *unix.SockaddrInet6:
		port = name.Port
	}
	if err != nil || port == 0 {
		_ = unix.Close(fd)
		return nil
	}
	return &sender{fd: fd, port: uint16(port)}
}

func bindable(addr netip.Addr, l link, port int) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Port: port, Addr: addr.As4()}
	}
	return &unix.SockaddrInet6{Port: port, Addr: addr.As16(), ZoneId: uint32(l)}
}

func (p *path) closeSender() {
	if p.sender != nil {
		_ = unix.Close(p.sender.fd)
		p.sender = nil
	}
}

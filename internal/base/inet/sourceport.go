package inet

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// ShareSourcePort is called on a socket before it connects. Connections to different peers may then share a
// source port, or a busy client would run out. And a server may listen there: dtest's port is one that
// the kernel gives to clients, whose TIME_WAIT would otherwise keep it for a minute.
func ShareSourcePort(raw syscall.RawConn) {
	_ = raw.Control(func(fd uintptr) { // the connection works without either
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	})
}

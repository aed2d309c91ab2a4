package roce

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A sender is the UDP socket from which one connection sends. Switches choose among equal paths by the source
// port, so as on a NIC each connection has its own. Nothing is ever read from it.
type sender struct {
	fd   int
	port uint16
}

// fullSenderPause is how long a QP leaves a full sender alone, unless a packet comes for it first.
const fullSenderPause = 100 * time.Microsecond

// openSender binds the path's wanted port, which connections of one user can share, or else any free port.
// It returns nil if the process or the address has no socket to spare. The connection then sends from port 4791.
func openSender(p path) *sender {
	fd, port, err := inet.OpenUDP(netip.AddrPortFrom(p.local, p.wantedPort), uint32(p.link), "")
	if err != nil && p.wantedPort != 0 {
		fd, port, err = inet.OpenUDP(netip.AddrPortFrom(p.local, 0), uint32(p.link), "")
	}
	if err != nil {
		return nil
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0) // it works without either
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, modestBuffer)
	return &sender{fd: fd, port: port}
}

// sourcePort returns the UDP port that the path's packets leave from.
func (p *path) sourcePort() uint16 {
	if p.sender == nil {
		return wire.Port
	}
	return p.sender.port
}

func (p *path) closeSender() {
	if p.sender != nil {
		_ = unix.Close(p.sender.fd)
		p.sender = nil
	}
}

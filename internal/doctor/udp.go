package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
)

// udpFlows are connected sockets. A listener's all have its one port, so that a firewall needs no other.
type udpFlows struct {
	// local has the port 0 at the asker.
	local  netip.AddrPort
	peer   netip.Addr
	fds    []int
	ports  flowAddrs
	buffer []byte
}

func linkOf(addr netip.Addr) uint32 {
	if addr.Zone() == "" {
		return 0
	}
	link, err := net.InterfaceByName(addr.Zone())
	if err != nil {
		return 0
	}
	return uint32(link.Index)
}

func sockaddrOf(addr netip.AddrPort) unix.Sockaddr { return inet.Sockaddr(addr, linkOf(addr.Addr())) }

func openUDP(local netip.AddrPort) (fd int, port uint16, err error) {
	fd, port, err = inet.OpenUDP(local, linkOf(local.Addr()))
	return fd, port, harness.During("cannot open a UDP socket at "+local.String(), err)
}

// sharePort lets the sockets of a listener's flows have its port. Only the same user can do that.
func sharePort(_, _ string, raw syscall.RawConn) (err error) {
	return cmp.Or(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }), err)
}

// pathMTU is the largest packet that the kernel now sends to peer, or 0.
func pathMTU(local, peer netip.Addr) (mtu int) {
	fd, _, err := openUDP(netip.AddrPortFrom(local, 0))
	if err != nil {
		return 0
	}
	defer func() { _ = unix.Close(fd) }()
	level, option := unix.IPPROTO_IPV6, unix.IPV6_MTU
	if peer.Is4() {
		level, option = unix.IPPROTO_IP, unix.IP_MTU
	}
	if unix.Connect(fd, sockaddrOf(netip.AddrPortFrom(peer, DefaultPort))) == nil {
		mtu, _ = unix.GetsockoptInt(fd, level, option)
	}
	return max(mtu, 0)
}

func newUDPFlows(local netip.AddrPort, peer netip.Addr) (flows, error) {
	u := &udpFlows{local: local, peer: peer, buffer: make([]byte, largestSize)}
	for flow := range flowCount {
		u.ports.Numbers[flow] = uint32(local.Port())
		if local.Port() != 0 { // until it is connected, such a socket would take what is for the listener
			continue
		}
		fd, port, err := openUDP(local)
		if err != nil {
			u.close()
			return nil, err
		}
		u.fds, u.ports.Numbers[flow] = append(u.fds, fd), uint32(port)
	}
	return u, nil
}

func (u *udpFlows) addrs() flowAddrs { return u.ports }

func (u *udpFlows) join(peer flowAddrs) error {
	for flow, port := range peer.Numbers {
		if flow == len(u.fds) {
			fd, _, err := openUDP(u.local)
			if err != nil {
				return err
			}
			u.fds = append(u.fds, fd)
		}
		if err := unix.Connect(u.fds[flow], sockaddrOf(netip.AddrPortFrom(u.peer, uint16(port)))); err != nil {
			return fmt.Errorf("cannot send to %v: %w", u.peer, inet.Bare(err))
		}
		_, _ = unix.Read(u.fds[flow], u.buffer) // a stranger's packet may have come between the bind and now
	}
	return nil
}

func (u *udpFlows) send(_ context.Context, train uint32, b burst) error {
	headers := 48
	if u.peer.Is4() {
		headers = 28
	}
	payloads := make(map[int][]byte)
	return b.each(func(flow, size int) error {
		if payloads[size] == nil {
			payloads[size] = make([]byte, size-headers)
			fillPayload(payloads[size], train)
		}
		// The first failure may be an ICMP error for an earlier packet. What this host refuses to send is lost.
		if _, err := unix.Write(u.fds[flow], payloads[size]); err != nil {
			_, _ = unix.Write(u.fds[flow], payloads[size])
		}
		return nil
	})
}

func (u *udpFlows) receive(each func(flow int, payload []byte)) error {
	for flow, fd := range u.fds {
		for range 4 * flowDepth {
			n, err := unix.Read(fd, u.buffer)
			if errors.Is(err, unix.EAGAIN) {
				break
			} else if err == nil {
				each(flow, u.buffer[:n])
			}
		}
	}
	return nil
}

func (u *udpFlows) overflows() (sum uint64) {
	for _, fd := range u.fds {
		var info [unix.SK_MEMINFO_VARS]uint32
		size := uint32(unsafe.Sizeof(info))
		_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
		sum += uint64(info[unix.SK_MEMINFO_DROPS])
	}
	return sum
}

func (u *udpFlows) close() {
	for _, fd := range u.fds {
		_ = unix.Close(fd)
	}
}

package probe

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/route"
)

// udpFlows are connected sockets.
type udpFlows struct {
	local    netip.AddrPort
	peer     netip.Addr
	fds      []int
	ports    FlowAddrs
	buffer   []byte
	giveBack func()
}

func sockaddrOf(addr netip.AddrPort) unix.Sockaddr {
	return inet.Sockaddr(addr, route.LinkOf(addr.Addr()))
}

func openUDP(local netip.AddrPort) (fd int, port uint16, err error) {
	fd, port, err = inet.OpenUDP(local, route.LinkOf(local.Addr()))
	return fd, port, harness.During("cannot open a UDP socket at "+local.String(), err)
}

// OpenUDPFlows opens flows from local to peer. If the port of local is 0, each flow has a port of its own.
// Otherwise all flows share that port, so that a firewall needs only one.
func (p *Prober) OpenUDPFlows(local netip.AddrPort, peer netip.Addr) (Flows, error) {
	giveBack, err := p.guard.TakePort(local.Port(), p.newUser(nil))
	if err != nil {
		return nil, err
	}
	u := &udpFlows{local: local, peer: peer, buffer: make([]byte, LargestPacket), giveBack: giveBack}
	for flow := range FlowCount {
		u.ports.Numbers[flow] = uint32(local.Port())
		if local.Port() != 0 { // Join opens it. Until it is connected, it would take the listener's own packets.
			continue
		}
		fd, port, err := openUDP(local)
		if err != nil {
			u.Close()
			return nil, err
		}
		u.fds, u.ports.Numbers[flow] = append(u.fds, fd), uint32(port)
	}
	return u, nil
}

func (u *udpFlows) Addrs() FlowAddrs { return u.ports }

func (u *udpFlows) Join(peer FlowAddrs) error {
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
		_, _ = unix.Read(u.fds[flow], u.buffer) // A stranger's packet may have come since the bind.
	}
	return nil
}

func (u *udpFlows) Send(_ context.Context, b Burst) error {
	const headersOfIPv6, headersOfIPv4 = 48, 28
	headers := headersOfIPv6
	if u.peer.Is4() {
		headers = headersOfIPv4
	}
	payloads := make(map[int][]byte)
	return b.Each(func(flow, size int) error {
		if payloads[size] == nil {
			payloads[size] = make([]byte, size-headers)
			FillPayload(payloads[size], b.Batch)
		}
		// The first failure may be an ICMP error for an earlier packet. What this host refuses to send is lost.
		if _, err := unix.Write(u.fds[flow], payloads[size]); err != nil {
			_, _ = unix.Write(u.fds[flow], payloads[size])
		}
		return nil
	})
}

func (u *udpFlows) Receive(each func(flow int, payload []byte)) error {
	for flow, fd := range u.fds {
		for range 4 * FlowDepth {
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

func (u *udpFlows) Overflows() (sum uint64) {
	for _, fd := range u.fds {
		var info [unix.SK_MEMINFO_VARS]uint32
		size := uint32(unsafe.Sizeof(info))
		_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
		sum += uint64(info[unix.SK_MEMINFO_DROPS])
	}
	return sum
}

func (u *udpFlows) Close() {
	defer u.giveBack()
	for _, fd := range u.fds {
		_ = unix.Close(fd)
	}
}

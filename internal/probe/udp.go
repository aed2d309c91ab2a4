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
	"github.com/krpingd/krpingd/internal/host"
)

// udpFlows are connected sockets.
type udpFlows struct {
	local netip.AddrPort
	// boundTo is as [host.Endpoint.BoundTo] returns it.
	boundTo  string
	tos      *uint8
	peer     netip.Addr
	fds      []int
	ports    FlowAddrs
	buffer   []byte
	giveBack func()
}

func sockaddrOf(addr netip.AddrPort) unix.Sockaddr {
	return inet.Sockaddr(addr, route.LinkOf(addr.Addr()))
}

func (u *udpFlows) openSocket(wanted uint16) (uint16, error) {
	fd, port, err := inet.OpenUDP(netip.AddrPortFrom(u.local.Addr(), wanted), route.LinkOf(u.local.Addr()), u.boundTo)
	if err != nil {
		return 0, harness.During("cannot open a UDP socket at "+u.local.String(), err)
	}
	u.fds = append(u.fds, fd)
	level, option := unix.IPPROTO_IPV6, unix.IPV6_TCLASS
	if u.peer.Is4() {
		level, option = unix.IPPROTO_IP, unix.IP_TOS
	}
	if u.tos != nil {
		err = unix.SetsockoptInt(fd, level, option, int(*u.tos))
	}
	return port, harness.During("cannot set the type of service", err)
}

// OpenUDPFlows opens flows from local to peer, through the interface boundTo unless that is empty. If the port of
// local is 0, each flow has a port of its own. Otherwise all flows share that port, so that a firewall needs only one.
func (p *Prober) OpenUDPFlows(local netip.AddrPort, boundTo string, peer netip.Addr, spec FlowSpec) (Flows, error) {
	giveBack, err := p.guard.TakePort(local.Port(), p.newUser(nil))
	if err != nil {
		return nil, err
	}
	u := &udpFlows{
		local: local, boundTo: boundTo, tos: spec.Class.Get(host.TOS), peer: peer, buffer: make([]byte, LargestPacket), giveBack: giveBack,
	}
	for flow := range spec.Count {
		port := local.Port()
		if port == 0 { // Otherwise Join opens the socket. Until it is connected, it would take the listener's own packets.
			if port, err = u.openSocket(spec.SourcePort(flow)); err != nil {
				u.Close()
				return nil, err
			}
		}
		u.ports.Numbers = append(u.ports.Numbers, uint32(port))
	}
	return u, nil
}

func (u *udpFlows) Addrs() FlowAddrs { return u.ports }

func (u *udpFlows) Join(peer FlowAddrs) error {
	for flow, port := range peer.Numbers {
		if flow == len(u.fds) {
			if _, err := u.openSocket(u.local.Port()); err != nil {
				return err
			}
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

package roce

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const (
	// wantedBuffer is what a socket asks for to receive in. The kernel cuts it to net.core.rmem_max, unless
	// the process has CAP_NET_ADMIN, and doubles it.
	wantedBuffer = 16 << 20
	// modestBuffer is the send buffer that a socket asks for. Every roce0 asks for a receive buffer of at least this size.
	modestBuffer = 4 << 20
	// stockBuffer is what that gives on a machine that nobody has tuned, as a peer's may be.
	stockBuffer = 2 * 212992
	// bindMoment outlasts what another process does with the port in passing.
	bindMoment = 50 * time.Millisecond
)

func (s *socket) open(overlapped []*socket, mayShadow bool) (err error) {
	family := unix.AF_INET6
	if s.addr.Is4() {
		family = unix.AF_INET
	}
	if s.fd, err = unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err != nil {
		return err
	}
	err = s.setOptions()
	if err == nil && s.addr.IsUnspecified() {
		err = s.bindWildcard(overlapped)
	} else if err == nil {
		err = s.bindAddress(mayShadow)
	}
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.polled, err = s.device.Reactor.Add(s.fd, &s.mu, s.progress, s.fail); err == nil {
			s.batch = newRecvBatch()
			return nil
		}
	}
	_ = unix.Close(s.fd)
	return err
}

func (s *socket) bind() error {
	return unix.Bind(s.fd, inet.Sockaddr(netip.AddrPortFrom(s.addr, wire.Port), uint32(linkInKey(s.addr))))
}

func (s *socket) bindWildcard(overlapped []*socket) error {
	// It may overlap this device's own sockets. At any other time that option would let anyone take
	// an address from under them.
	allowOverlap := func(on int) {
		for _, own := range overlapped {
			_, _ = own.set(unix.SOL_SOCKET, unix.SO_REUSEADDR, on), s.set(unix.SOL_SOCKET, unix.SO_REUSEADDR, on)
		}
	}
	// A client that is waiting for this server has its own address for a moment at each try.
	err := timeout.Retry(context.Background(), bindMoment, func() (bool, error) {
		allowOverlap(1)
		defer allowOverlap(0)
		err := s.bind()
		return errors.Is(err, unix.EADDRINUSE), err
	})
	if err != nil {
		return err
	}
	// Set after the bind, this admits only a socket of the same user that asks to shadow.
	return s.set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
}

func (s *socket) bindAddress(mayShadow bool) error {
	err := s.bind()
	if !mayShadow || !errors.Is(err, unix.EADDRINUSE) || s.set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) != nil {
		return err
	}
	// A wildcard that has just been bound admits nobody for a moment.
	err = timeout.Retry(context.Background(), bindMoment, func() (bool, error) {
		err := s.bind()
		return errors.Is(err, unix.EADDRINUSE), err
	})
	return cmp.Or(err, s.set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 0))
}

func (s *socket) set(level, option, value int) error {
	return unix.SetsockoptInt(s.fd, level, option, value)
}

func (s *socket) setOptions() error {
	wildcard := 0
	if s.addr.IsUnspecified() {
		wildcard, s.mode.needsControl = 1, true
	}
	// Only an unconnected socket that forbids fragments has the IPv4 ID and flags that the ICRC assumes.
	needed := [][3]int{
		{unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO}, {unix.IPPROTO_IP, unix.IP_PKTINFO, wildcard},
		{unix.IPPROTO_IP, unix.IP_RECVTOS, 1}, {unix.IPPROTO_IP, unix.IP_RECVERR, 1},
	}
	if s.addr.Is6() {
		needed = [][3]int{
			{unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO}, {unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, wildcard},
			{unix.IPPROTO_IPV6, unix.IPV6_RECVTCLASS, 1}, {unix.IPPROTO_IPV6, unix.IPV6_RECVERR, 1}, {unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1},
			{unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1}, // RoCE senders leave the checksum 0
		}
	}
	for _, o := range needed {
		if err := s.set(o[0], o[1], o[2]); err != nil {
			return err
		}
	}
	// An old kernel lacks some of these, and works without.
	_, _ = s.set(unix.SOL_SOCKET, unix.SO_RCVBUF, wantedBuffer), s.set(unix.SOL_SOCKET, unix.SO_SNDBUF, modestBuffer)
	_ = s.set(unix.SOL_SOCKET, unix.SO_RXQ_OVFL, 1)
	s.hasGSO = s.set(unix.IPPROTO_UDP, unix.UDP_SEGMENT, 0) == nil
	unforced, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	s.buffer, s.usualBuffer = unforced, min(unforced, 2*modestBuffer)
	if s.set(unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, wantedBuffer) == nil {
		s.buffer = 2 * wantedBuffer
	}
	return err
}

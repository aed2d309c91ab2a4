package probe

// This file reads the ICMP errors that the probes of one flow have drawn.

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// A traceSocket follows one flow.
type traceSocket struct {
	fd, target, flow int
	to               netip.Addr
	hops             []netip.Addr
	// sentTTL is that of the latest probe, or is 0 for the large probe. endsAt, unless 0, is the TTL beyond which no probe gets.
	firstTTL, sentTTL, endsAt int
	// isReached says that the probes end at the target, and not at a router that has no route.
	isReached bool
	answers   int
	narrowAt  netip.Addr
}

func (s *traceSocket) lastAnswered() int {
	for i, hop := range slices.Backward(s.hops) {
		if hop.IsValid() {
			return i + 1
		}
	}
	return 0
}

func (s *traceSocket) lacks(ttl int) bool {
	return ttl >= s.firstTTL && ttl <= len(s.hops) && !s.hops[ttl-1].IsValid() && s.endsAt == 0
}

// ipOptions are the socket options of one family of addresses. ignorePathMTU is a value of the option discovery.
type ipOptions struct{ level, tos, ttl, errors, answerTTL, discovery, ignorePathMTU int }

func optionsFor(addr netip.Addr) ipOptions {
	if addr.Is4() {
		return ipOptions{unix.IPPROTO_IP, unix.IP_TOS, unix.IP_TTL, unix.IP_RECVERR, unix.IP_RECVTTL, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE}
	}
	return ipOptions{unix.IPPROTO_IPV6, unix.IPV6_TCLASS, unix.IPV6_UNICAST_HOPS, unix.IPV6_RECVERR, unix.IPV6_RECVHOPLIMIT,
		unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE}
}

func (s *traceSocket) readAnswers() {
	var payload [1]byte
	var control [256]byte
	for range 2 * maxRouters {
		n, controlLen, _, _, err := unix.Recvmsg(s.fd, payload[:], control[:], unix.MSG_ERRQUEUE)
		if err != nil {
			return
		}
		ttl := s.sentTTL // A router need not quote the payload.
		if n == 1 && int(payload[0]) <= len(s.hops) {
			ttl = int(payload[0])
		}
		s.answers++
		s.take(parseAnswer(control[:controlLen]), ttl)
	}
}

// take stores the answer to the probe that had that TTL.
func (s *traceSocket) take(a answer, ttl int) {
	const usualTTL = 64
	switch {
	case !a.from.IsValid():
	case a.isTooLarge:
		s.narrowAt = a.from
	case ttl == 0:
	case a.isExpiry:
		s.hops[ttl-1] = a.from
	case s.endsAt != 0:
	case a.from == s.to.WithZone(""):
		s.isReached, s.endsAt = true, ttl
		// An earlier probe may have been lost. The TTL of the answer shows how many routers the way back has.
		if routers := usualTTL - a.ttl; routers >= s.lastAnswered() && routers < ttl {
			s.endsAt = routers + 1
		}
	case (ttl <= s.firstTTL || s.hops[ttl-2].IsValid()) && !slices.Contains(s.hops, a.from): // This router has no route.
		s.hops[ttl-1], s.endsAt = a.from, ttl
	}
}

// An answer is an ICMP error. ttl is that with which it has arrived.
type answer struct {
	from                 netip.Addr
	isExpiry, isTooLarge bool
	ttl                  int
}

// parseAnswer reads a struct sock_extended_err, the socket address that follows it, and the message that has the TTL.
func parseAnswer(control []byte) (a answer) {
	const (
		origin, kind, sender       = 4, 5, 16
		ipv4Offset, ipv6Offset     = 4, 8
		ipv4Exceeded, ipv6Exceeded = 11, 3
	)
	messages, _ := unix.ParseSocketControlMessage(control) // Without a message there is no answer.
	for _, m := range messages {
		switch d := m.Data; {
		case len(d) == unix.SizeofInt:
			a.ttl = int(binary.NativeEndian.Uint32(d))
			continue
		case len(d) >= sender+unix.SizeofSockaddrInet4 && d[origin] == unix.SO_EE_ORIGIN_ICMP:
			a.from, a.isExpiry = netip.AddrFrom4([4]byte(d[sender+ipv4Offset:])), d[kind] == ipv4Exceeded
		case len(d) >= sender+unix.SizeofSockaddrInet6 && d[origin] == unix.SO_EE_ORIGIN_ICMP6:
			a.from, a.isExpiry = netip.AddrFrom16([16]byte(d[sender+ipv6Offset:])), d[kind] == ipv6Exceeded
		default:
			continue
		}
		a.isTooLarge = unix.Errno(binary.NativeEndian.Uint32(m.Data)) == unix.EMSGSIZE
	}
	return a
}

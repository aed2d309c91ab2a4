package doctor

// An echo shows that IP gets to a listener and back where TCP does not. It is the only thing that a listener
// sends without a connection, and is no larger than what asked for it.

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"
)

const echoRequest, echoReply = "krpingd doctor?", "krpingd doctor!"

func answerEchoes(conn *net.UDPConn) {
	buffer := make([]byte, len(echoRequest)+1)
	for {
		n, from, err := conn.ReadFromUDPAddrPort(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil && string(buffer[:n]) == echoRequest {
			_, _ = conn.WriteToUDPAddrPort([]byte(echoReply), from) // the asker tries again
		}
	}
}

// echoes reports whether a listener answers. Each try is another flow.
func echoes(ctx context.Context, source netip.Addr, listener netip.AddrPort) bool {
	const tries, timeout = 6, 100 * time.Millisecond
	try := func() bool {
		conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(source, 0)))
		if err != nil {
			return false
		}
		defer func() { _ = conn.Close() }()
		buffer := make([]byte, len(echoReply)+1)
		_ = conn.SetDeadline(time.Now().Add(timeout))
		_, _ = conn.WriteToUDPAddrPort([]byte(echoRequest), listener) // then no reply comes
		n, _, _ := conn.ReadFromUDPAddrPort(buffer)
		return string(buffer[:max(n, 0)]) == echoReply
	}
	for i := 0; i < tries && ctx.Err() == nil; i++ {
		if try() {
			return true
		}
	}
	return false
}

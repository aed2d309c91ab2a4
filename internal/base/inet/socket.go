package inet

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Bare drops what package net adds to an errno.
func Bare(err error) error {
	if code, ok := errors.AsType[syscall.Errno](err); ok {
		return code
	}
	return err
}

// AddrPortOf converts the address of a TCP or UDP socket, and turns ::ffff:a.b.c.d into a.b.c.d.
func AddrPortOf(addr net.Addr) netip.AddrPort {
	if a, ok := addr.(interface{ AddrPort() netip.AddrPort }); ok {
		return netip.AddrPortFrom(a.AddrPort().Addr().Unmap(), a.AddrPort().Port())
	}
	return netip.AddrPort{}
}

// NoticeDeadPeer has a connection fail about half a minute after its peer's host last answered.
func NoticeDeadPeer(conn *net.TCPConn) {
	const limit = 30 * time.Second
	_ = conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: limit / 3, Interval: limit / 6}) // it works without
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(limit.Milliseconds()))
		})
	}
}

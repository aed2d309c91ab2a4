package iwarp

import (
	"cmp"
	"net"
	"net/netip"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// leastMSS has room for a Read Request, which cannot be cut. It stands in for a smaller one.
const leastMSS = 52

// deadAfter is how long the peer's host may leave data or keepalives unanswered. TCP itself would go on
// for a quarter of an hour. It also ends a connection whose peer has read nothing for that long.
// It is just above the tools' usual timeout, whose error says more. Where only one way is dead, one end may
// start to count only when the other has given up.
const deadAfter = 32 * time.Second

func keepAlive() net.KeepAliveConfig {
	return net.KeepAliveConfig{Enable: true, Idle: 12 * time.Second, Interval: 5 * time.Second, Count: 4}
}

func setDeadAfter(conn *net.TCPConn) {
	if raw, err := conn.SyscallConn(); err == nil { // or else the next call finds the fault
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(deadAfter.Milliseconds()))
		})
	}
}

// A socket is a connected, non-blocking TCP socket that Go's poller does not know.
type socket int

// detach takes the socket out of conn, which it closes.
func detach(conn *net.TCPConn) (socket, error) {
	defer func() { _ = conn.Close() }()
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var fd int
	controlErr := raw.Control(func(old uintptr) { fd, err = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) })
	return socket(fd), cmp.Or(controlErr, err)
}

// tosOption names the socket option for the type of service of packets to peer.
func tosOption(peer netip.Addr) (level, option int) {
	if peer.Is6() {
		return unix.IPPROTO_IPV6, unix.IPV6_TCLASS
	}
	return unix.IPPROTO_IP, unix.IP_TOS
}

func setTOS(raw syscall.RawConn, peer netip.Addr, tos uint8) error {
	if tos == 0 {
		return nil
	}
	level, option := tosOption(peer)
	var err error
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, int(tos)) })
	return cmp.Or(controlErr, err)
}

func (s socket) tos(peer netip.Addr) (tos uint8, known bool) {
	level, option := tosOption(peer)
	value, err := unix.GetsockoptInt(int(s), level, option)
	if err != nil {
		return 0, false
	}
	return uint8(value) &^ provider.ECNBits, true
}

// omitFlowLabel keeps Linux from giving an IPv6 connection a random flow label. Switches may hash the label
// together with the ports, and the same ports would then take another path each time.
func omitFlowLabel(raw syscall.RawConn) {
	_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_AUTOFLOWLABEL, 0) })
}

// The calls on the data path never block, so they go round the scheduler. Those of package syscall have the
// fewest frames, and after a system call the CPU mispredicts each return.

func (s socket) receive(into []byte) (int, syscall.Errno) {
	n, _, code := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(s),
		uintptr(unsafe.Pointer(&into[0])), uintptr(len(into)), 0, 0, 0)
	return int(n), code
}

// discard drops bytes that have arrived. With MSG_TRUNC, TCP needs no buffer for them.
func (s socket) discard() (int, syscall.Errno) {
	n, _, code := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(s), 0, largeBufferSize, unix.MSG_TRUNC, 0, 0)
	return int(n), code
}

func (s socket) scatter(into []unix.Iovec) (int, syscall.Errno) {
	n, _, code := syscall.RawSyscall6(unix.SYS_READV, uintptr(s), uintptr(unsafe.Pointer(&into[0])), uintptr(len(into)), 0, 0, 0)
	return int(n), code
}

func (s socket) gather(from []unix.Iovec, flags uintptr) (int, syscall.Errno) {
	flags |= unix.MSG_NOSIGNAL
	if len(from) == 1 {
		n, _, code := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(s),
			uintptr(unsafe.Pointer(from[0].Base)), uintptr(from[0].Len), flags, 0, 0)
		return int(n), code
	}
	message := unix.Msghdr{Iov: &from[0]}
	message.SetIovlen(len(from))
	n, _, code := syscall.RawSyscall6(unix.SYS_SENDMSG, uintptr(s), uintptr(unsafe.Pointer(&message)), flags, 0, 0, 0)
	return int(n), code
}

// limitUnsent bounds what waits behind the data in flight. The usual megabytes would have left the CPU's cache
// by the time that they were sent. A few connections need more than many do, and most with loopback's large segments.
func (s socket) limitUnsent(connections int) {
	const few = 8
	limit := 128 << 10
	if connections <= few {
		limit = max(256<<10, 24*s.mss())
	}
	_ = unix.SetsockoptInt(int(s), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, limit) // it works without
}

func (s socket) mss() int {
	mss, _ := unix.GetsockoptInt(int(s), unix.IPPROTO_TCP, unix.TCP_MAXSEG) // the next write finds any fault
	return max(mss, leastMSS)
}

// queued returns the bytes that are not yet acknowledged (SIOCOUTQ), or not yet sent (SIOCOUTQNSD).
func (s socket) queued(which uint) int {
	bytes, _ := unix.IoctlGetInt(int(s), which) // It cannot fail on a connected socket.
	return bytes
}

func wouldBlock(code syscall.Errno) bool { return code == unix.EAGAIN || code == unix.EINTR }

func iovecOf(b []byte) unix.Iovec {
	iovec := unix.Iovec{Base: unsafe.SliceData(b)}
	iovec.SetLen(len(b))
	return iovec
}

func bytesOf(iovec unix.Iovec) []byte { return unsafe.Slice(iovec.Base, iovec.Len) }

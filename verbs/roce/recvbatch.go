package roce

import (
	"encoding/binary"
	"net/netip"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// recvSlots is how many datagrams one call takes. Each may be many packets that the kernel has joined (GRO).
const recvSlots = 8

// An mmsghdr is one datagram of recvmmsg or sendmmsg.
type mmsghdr struct {
	unix.Msghdr
	length uint32
}

// control has room for the control messages of a datagram, aligned as they must be.
type control [20]uint64

func (c *control) bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c)) }

// A recvBatch is the memory for recvmmsg.
type recvBatch struct {
	headers  [recvSlots]mmsghdr
	iovecs   [recvSlots]unix.Iovec
	names    [recvSlots]sockaddr
	controls [recvSlots]control
	buffers  [recvSlots][64 << 10]byte
	// filled is how many headers the kernel has changed.
	filled int
	// streak is how many reads in a row have found something.
	streak int
}

var recvBatches = sync.Pool{New: func() any { return &recvBatch{filled: recvSlots} }}

func newRecvBatch() *recvBatch {
	in, _ := recvBatches.Get().(*recvBatch)
	return in
}

func (in *recvBatch) release() { recvBatches.Put(in) }

// read never blocks, so it goes round the scheduler.
func (in *recvBatch) read(fd, flags int) (int, syscall.Errno) {
	for i := range in.filled {
		h := &in.headers[i]
		in.iovecs[i].Base = &in.buffers[i][0]
		in.iovecs[i].SetLen(len(in.buffers[i]))
		h.Name, h.Namelen, h.Iov, h.Control = &in.names[i][0], uint32(len(in.names[i])), &in.iovecs[i], &in.controls[i].bytes()[0]
		h.SetIovlen(1)
		h.SetControllen(len(in.controls[i].bytes()))
	}
	var n uintptr
	var code syscall.Errno
	if first := &in.headers[0]; in.streak < 2 && flags == 0 {
		// After a pause there is seldom more than one, and a look for the next would delay its answer.
		n, _, code = unix.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(first)), 0)
		first.length, n = uint32(n), 1
	} else {
		n, _, code = unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(fd), uintptr(unsafe.Pointer(first)), recvSlots, uintptr(flags), 0, 0)
	}
	in.filled, in.streak = int(n), min(in.streak+1, 2)
	if code != 0 {
		in.filled, in.streak = 0, 0
	}
	return in.filled, code
}

// A datagram is what one read brought, with what the kernel says of it.
type datagram struct {
	bytes []byte
	from  netip.AddrPort
	to    netip.Addr
	// size is that of each packet but the last.
	size      int
	congested bool
	// overflows is how many the socket has dropped so far, or 0.
	overflows uint32
	// icmp is the error of a datagram that has come back. from is then where it was going.
	icmp syscall.Errno
}

func (in *recvBatch) datagram(i int, to netip.Addr) datagram {
	const congestionExperienced = 3
	h, native := &in.headers[i], binary.NativeEndian
	a := datagram{bytes: in.buffers[i][:h.length], from: in.names[i].addrPort(), to: to, size: int(h.length)}
	for rest := in.controls[i].bytes()[:h.Controllen]; len(rest) >= unix.SizeofCmsghdr; {
		c := (*unix.Cmsghdr)(unsafe.Pointer(&rest[0]))
		data := rest[unix.CmsgLen(0):c.Len]
		switch [2]int32{c.Level, c.Type} {
		case [2]int32{unix.IPPROTO_IP, unix.IP_TOS}:
			a.congested = data[0]&3 == congestionExperienced
		case [2]int32{unix.IPPROTO_IPV6, unix.IPV6_TCLASS}:
			a.congested = native.Uint32(data)&3 == congestionExperienced
		case [2]int32{unix.IPPROTO_IP, unix.IP_PKTINFO}:
			a.to = netip.AddrFrom4([4]byte(data[8:]))
		case [2]int32{unix.IPPROTO_IPV6, unix.IPV6_PKTINFO}:
			a.to = netip.AddrFrom16([16]byte(data))
		case [2]int32{unix.IPPROTO_UDP, unix.UDP_GRO}:
			a.size = int(native.Uint32(data))
		case [2]int32{unix.SOL_SOCKET, unix.SO_RXQ_OVFL}:
			a.overflows = native.Uint32(data)
		case [2]int32{unix.IPPROTO_IP, unix.IP_RECVERR}, [2]int32{unix.IPPROTO_IPV6, unix.IPV6_RECVERR}:
			a.icmp = syscall.Errno(native.Uint32(data))
		}
		rest = rest[min(unix.CmsgSpace(len(data)), len(rest)):]
	}
	return a
}

// A sockaddr is a sockaddr_in or a sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

func (s *sockaddr) addrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(s[2:])
	if binary.NativeEndian.Uint16(s[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:])), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(s[8:])), port)
}

func (s *sockaddr) set(addr netip.Addr, port uint16) {
	*s = sockaddr{}
	binary.BigEndian.PutUint16(s[2:], port)
	if addr.Is4() {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
		*(*[4]byte)(s[4:]) = addr.As4()
	} else {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET6)
		*(*[16]byte)(s[8:]) = addr.As16()
	}
}

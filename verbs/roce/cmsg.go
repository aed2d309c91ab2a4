package roce

import (
	"encoding/binary"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// control has room for the control messages of a datagram, aligned as they must be.
type control [20]uint64

func (c *control) bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c)) }

// A datagram is what one read brought, with what the kernel says of it.
type datagram struct {
	bytes []byte
	from  netip.AddrPort
	to    netip.Addr
	link  link
	// size is that of each packet but the last.
	size int
	// ecn is those two bits of the IP header.
	ecn uint8
	// overflows is how many the socket has dropped so far, or 0.
	overflows uint32
	// icmp is the error of a datagram that has come back. from is then where it was going.
	icmp syscall.Errno
}

// congestionExperienced is the ecn of a packet that a switch has marked.
const congestionExperienced = 3

func (in *recvBatch) datagram(i int, own *path) datagram {
	h, native := &in.headers[i], binary.NativeEndian
	a := datagram{bytes: in.buffers[i][:h.length], from: in.names[i].addrPort(), to: own.local, link: max(own.link, in.names[i].link()), size: int(h.length)}
	for rest := in.controls[i].bytes()[:h.Controllen]; len(rest) >= unix.SizeofCmsghdr; {
		c, data, next, err := unix.ParseOneSocketControlMessage(rest)
		if err != nil {
			break
		}
		switch [2]int32{c.Level, c.Type} {
		case [2]int32{unix.IPPROTO_IP, unix.IP_TOS}:
			a.ecn = data[0] & 3
		case [2]int32{unix.IPPROTO_IPV6, unix.IPV6_TCLASS}:
			a.ecn = uint8(native.Uint32(data) & 3)
		case [2]int32{unix.IPPROTO_IP, unix.IP_PKTINFO}:
			a.to = netip.AddrFrom4([4]byte(data[8:]))
		case [2]int32{unix.IPPROTO_IPV6, unix.IPV6_PKTINFO}:
			a.to = netip.AddrFrom16([16]byte(data))
			if needsLink(a.to) {
				a.link = link(native.Uint32(data[16:]))
			}
		case [2]int32{unix.IPPROTO_UDP, unix.UDP_GRO}:
			a.size = int(native.Uint32(data))
		case [2]int32{unix.SOL_SOCKET, unix.SO_RXQ_OVFL}:
			a.overflows = native.Uint32(data)
		case [2]int32{unix.IPPROTO_IP, unix.IP_RECVERR}, [2]int32{unix.IPPROTO_IPV6, unix.IPV6_RECVERR}:
			a.icmp = syscall.Errno(native.Uint32(data))
		}
		rest = next
	}
	return a
}

// addControl adds a control message at offset at, and returns the offset of the next.
func addControl(to *control, at int, level, kind int32, data []byte) int {
	header := (*unix.Cmsghdr)(unsafe.Pointer(&to.bytes()[at]))
	header.Level, header.Type = level, kind
	header.SetLen(unix.CmsgLen(len(data)))
	copy(to.bytes()[at+unix.CmsgLen(0):], data)
	return at + unix.CmsgSpace(len(data))
}

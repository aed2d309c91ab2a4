package roce

import (
	"encoding/binary"
	"net/netip"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// cnpTOS is DSCP 48, by which fabrics let a CNP pass the queue that it is about.
const cnpTOS = 48 << 2

// A sendBatch is a batch of packets for one path, and the memory for sendmmsg.
type sendBatch struct {
	path     path
	sent     int // of the runs
	name     sockaddr
	headers  [wire.MaxRuns]mmsghdr
	iovecs   [wire.MaxRuns]unix.Iovec
	controls [wire.MaxRuns]control
	wire.Batch
}

// Connections share sendBatches, so that an idle connection holds none. The [soft.MostKeepers] are the exception.
var sendBatches = sync.Pool{New: func() any { return new(sendBatch) }}

func newSendBatch(p *path) *sendBatch {
	out, _ := sendBatches.Get().(*sendBatch)
	out.path, out.sent = *p, 0
	out.name.set(p.remote, p.link, wire.Port)
	out.Reset(netip.AddrPortFrom(p.local, p.sourcePort()), p.remote, p.gso)
	return out
}

func (out *sendBatch) release() { sendBatches.Put(out) }

// describe fills in the control messages of a run, and returns their length.
func (out *sendBatch) describe(c *control, run wire.Run, namesSource bool) (at int) {
	p, data := &out.path, [unix.SizeofInet6Pktinfo]byte{}
	switch {
	case namesSource && p.local.Is4():
		*(*[4]byte)(data[4:]) = p.local.As4()
		at = addControl(c, at, unix.IPPROTO_IP, unix.IP_PKTINFO, data[:unix.SizeofInet4Pktinfo])
	case namesSource:
		*(*[16]byte)(data[:]) = p.local.As16()
		binary.NativeEndian.PutUint32(data[16:], uint32(p.link))
		at = addControl(c, at, unix.IPPROTO_IPV6, unix.IPV6_PKTINFO, data[:])
	}
	tos := p.tos
	if run.IsCNP() {
		tos = cnpTOS
	}
	binary.NativeEndian.PutUint32(data[:], uint32(tos))
	switch {
	case tos != 0 && p.local.Is4():
		at = addControl(c, at, unix.IPPROTO_IP, unix.IP_TOS, data[:4])
	case tos != 0:
		at = addControl(c, at, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, data[:4])
	}
	if run.Size < len(run.Bytes) {
		binary.NativeEndian.PutUint16(data[:], uint16(run.Size))
		at = addControl(c, at, unix.IPPROTO_UDP, unix.UDP_SEGMENT, data[:2])
	}
	return at
}

// send hands over what is left of out. With EAGAIN some is still left. After another error, the
// run that met it is lost, as a network might have lost it.
func (s *socket) send(out *sendBatch) syscall.Errno {
	runs, fd := out.Runs(), s.fd
	if own := out.path.sender; own != nil {
		fd = own.fd
	}
	namesSource := fd == s.fd && s.addr.IsUnspecified()
	if len(runs) == 1 && !namesSource && out.path.tos == 0 && runs[0].Size == len(runs[0].Bytes) && !runs[0].IsCNP() {
		code := sendPlain(fd, runs[0].Bytes, &out.name)
		if code == 0 || code == unix.EAGAIN {
			return code
		}
		s.hasErrors.Store(true)
		if isDropped(code) {
			return code
		}
	}
	return s.sendRuns(out, fd, namesSource)
}

// isDropped reports whether a firewall or a full queue has dropped the packet, as a network might.
func isDropped(code syscall.Errno) bool { return code == unix.EPERM || code == unix.ENOBUFS }

func (s *socket) sendRuns(out *sendBatch, fd int, namesSource bool) (failure syscall.Errno) {
	runs := out.Runs()
	for i := out.sent; i < len(runs); i++ {
		h := &out.headers[i]
		out.iovecs[i].Base = &runs[i].Bytes[0]
		out.iovecs[i].SetLen(len(runs[i].Bytes))
		h.Name, h.Namelen, h.Iov, h.Control = &out.name[0], uint32(len(out.name)), &out.iovecs[i], &out.controls[i].bytes()[0]
		h.SetIovlen(1)
		h.SetControllen(out.describe(&out.controls[i], runs[i], namesSource))
	}
	// A call also fails, once, for each ICMP error that any other connection has drawn.
	const tries = 4
	for failed := 0; out.sent < len(runs); {
		n, code := sendSome(fd, out.headers[out.sent:len(runs)])
		//exhaustive:ignore // the default is for every other errno
		switch code {
		case 0:
			out.sent, failed = out.sent+n, 0
			if out.sent < len(runs) {
				s.hasErrors.Store(true) // the call keeps quiet about why it stopped
			}
		case unix.EAGAIN:
			return unix.EAGAIN
		default:
			s.hasErrors.Store(true)
			failed++
			if failed == tries || isDropped(code) {
				out.sent, failed, failure = out.sent+1, 0, code
			}
		}
	}
	return failure
}

// sendPlain is the quickest call, for one packet that needs no control message. It never blocks, so it bypasses the scheduler.
func sendPlain(fd int, packet []byte, to *sockaddr) syscall.Errno {
	_, _, code := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&packet[0])), uintptr(len(packet)), 0,
		uintptr(unsafe.Pointer(to)), uintptr(len(to)))
	return code
}

func sendSome(fd int, headers []mmsghdr) (int, syscall.Errno) {
	n, _, code := syscall.RawSyscall6(unix.SYS_SENDMMSG, uintptr(fd), uintptr(unsafe.Pointer(&headers[0])), uintptr(len(headers)), 0, 0, 0)
	return int(n), code
}

// sendMessage sends one of the connection manager's, which repeats those that are lost. They all go from
// port 4791, whose socket hears of ICMP errors.
func (s *socket) sendMessage(p path, m *wire.Message) syscall.Errno {
	p.sender = nil
	out := newSendBatch(&p)
	defer out.release()
	out.AddMessage(m)
	return s.send(out)
}

package roce

import (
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
func (in *recvBatch) read(fd, flags int, wantsControl bool) (int, syscall.Errno) {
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
	// After a pause there is seldom more than one, and a look for the next would delay its answer.
	switch first, takesOne := &in.headers[0], in.streak < 2 && flags == 0; {
	case takesOne && !wantsControl:
		n, _, code = syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(&in.buffers[0])), uintptr(len(in.buffers[0])), 0,
			uintptr(unsafe.Pointer(first.Name)), uintptr(unsafe.Pointer(&first.Namelen)))
		if code == 0 {
			first.length, first.Controllen, n = uint32(n), 0, 1
		}
	case takesOne:
		n, _, code = syscall.RawSyscall6(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(first)), 0, 0, 0, 0)
		first.length, n = uint32(n), 1
	default:
		n, _, code = syscall.RawSyscall6(unix.SYS_RECVMMSG, uintptr(fd), uintptr(unsafe.Pointer(first)), recvSlots, uintptr(flags), 0, 0)
	}
	in.filled, in.streak = int(n), min(in.streak+1, 2)
	if code != 0 {
		in.filled, in.streak = 0, 0
	}
	return in.filled, code
}

// bytes is how many the last read has brought.
func (in *recvBatch) bytes() (sum int) {
	for i := range in.filled {
		sum += int(in.headers[i].length)
	}
	return sum
}

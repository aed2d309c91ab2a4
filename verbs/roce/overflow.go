package roce

// A NIC has no window for Writes and Sends, so its burst can fill a socket, as can many peers at once. While the
// buffer is half full, senders get CNPs. Once one that has overflowed is empty again, they get a NAK: the end of
// a burst would otherwise wait for the sender's timeout, which on Linux is 2 s.

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// looksPerBuffer is how often the buffer is looked at in the reading of a full one. A NIC's driver may charge a
// packet several times its cost.
const looksPerBuffer = 8

// A bufferWatch is guarded by the socket's lock.
type bufferWatch struct {
	// unseen is the cost of what has been read since the last look.
	unseen                 int
	isFilling, hasOverflow bool
	// drops is the kernel's count, as of the last look.
	drops uint32
	// senders are the QPs that have had requests since the overflow was seen.
	senders map[*qp]struct{}
}

// memoryUse returns how much of the receive buffer is in use, and how many datagrams it has dropped.
func (s *socket) memoryUse() (used int, drops uint32, known bool) {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, code := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(s.fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return int(info[unix.SK_MEMINFO_RMEM_ALLOC]), info[unix.SK_MEMINFO_DROPS], code == 0
}

// watchBuffer comes between a read and the handling of its packets. It reports whether they are the last of an overflow.
func (s *socket) watchBuffer(cost int) (hasDrained bool) {
	w := &s.watch
	w.unseen += cost
	if w.unseen < s.buffer/looksPerBuffer && !w.isFilling && !w.hasOverflow {
		return false
	}
	used, drops, known := s.memoryUse()
	if !known {
		return false
	}
	w.unseen, w.isFilling = 0, used > s.buffer/2
	w.hasOverflow, w.drops = w.hasOverflow || drops != w.drops, drops
	s.countOverflows(drops)
	return w.hasOverflow && used == 0
}

// countOverflows takes the kernel's count, which a datagram gives as it was when that came.
func (s *socket) countOverflows(drops uint32) {
	if more := int32(drops - s.overflows); more > 0 {
		s.device.drops.overflows.Add(uint64(more))
		s.overflows = drops
	}
}

// noteSender follows a request for a QP that is locked.
func (s *socket) noteSender(q *qp) {
	if s.watch.isFilling {
		q.conn.AskToSlowDown(q.heardAt)
	}
	if s.watch.hasOverflow {
		if s.watch.senders == nil {
			s.watch.senders = make(map[*qp]struct{})
		}
		s.watch.senders[q] = struct{}{}
	}
}

func (s *socket) askSendersToRepeat() {
	senders := s.watch.senders
	s.watch.senders, s.watch.hasOverflow = nil, false
	for q := range senders {
		q.Mu.Lock()
		s.current = q
		if q.phase == established {
			q.conn.AskToRepeat()
		}
		s.finish()
	}
}

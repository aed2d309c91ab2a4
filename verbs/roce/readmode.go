package roce

// Control messages cost a small packet's round trip a fifteenth of its time. So a socket does without them for as
// long as it can: while it has one address, the kernel joins no packets (GRO), and no peer's may be marked (ECN).

import (
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// worthJoining is the length of a datagram that is likely to be one of many.
const worthJoining = 1 << 10

// A readMode is guarded by the socket's lock, but for its count.
type readMode struct {
	// Neither is ever cleared.
	needsControl, hasGRO bool
	// unheard counts the attached QPs that use ECN, or whose peer has yet to show whether it does.
	unheard atomic.Int32
}

func (m *readMode) wantsControl() bool { return m.needsControl || m.unheard.Load() > 0 }

// adaptReads follows each datagram of a read that has brought so many.
func (s *socket) adaptReads(a *datagram, count int) {
	m := &s.mode
	if !m.hasGRO && (len(a.bytes) > worthJoining || count == recvSlots) {
		m.hasGRO = true
		_ = s.set(unix.IPPROTO_UDP, unix.UDP_GRO, 1) // an old kernel works without
	}
	m.needsControl = m.needsControl || m.hasGRO || a.ecn != 0
}

func (q *qp) setUnheard(unheard bool) {
	if q.isUnheard == unheard {
		return
	}
	q.isUnheard = unheard
	if unheard {
		q.socket.mode.unheard.Add(1)
	} else {
		q.socket.mode.unheard.Add(-1)
	}
}

package roce

// Inbound flow:
//
//  1. progress runs when the socket may have datagrams, and reads several in one system call.
//  2. route checks each packet and finds its QP, which stays locked while the next are for it too.
//  3. The transport takes the packet, or cm.go does.
//  4. finish lets the QP answer the whole run at once.

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs/roce/internal/rc"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A receiver is what the socket's lock guards.
type receiver struct {
	batch *recvBatch // nil once the socket is closed
	flow  wire.Flow
	// current is the QP that is locked, if any.
	current   *qp
	overflows uint32
	watch     bufferWatch
	mode      readMode
}

// progress does the I/O that it can without blocking, and reports whether anything moved.
func (s *socket) progress() (moved bool) {
	if s.batch == nil {
		return false
	}
	n, code := s.batch.read(s.fd, 0, s.mode.wantsControl())
	if n > 0 {
		s.receive(n)
	}
	if code != 0 && code != unix.EAGAIN || s.hasErrors.Load() {
		s.readErrors()
	}
	moved = s.backlog.any.Load()
	if moved {
		s.resume()
	}
	return moved || n > 0
}

func (s *socket) receive(datagrams int) {
	now, hasDrained := s.device.now(), s.watchBuffer(rc.CostOf(datagrams, s.batch.bytes()))
	for i := range datagrams {
		a := s.batch.datagram(i, &s.own)
		if a.overflows != 0 {
			s.countOverflows(a.overflows)
		}
		s.adaptReads(&a, datagrams)
		s.flow.Set(a.from, a.to)
		for rest, first := a.bytes, true; first || len(rest) > 0; first = false {
			size := min(a.size, len(rest))
			s.route(rest[:size], &a, now)
			rest = rest[size:]
		}
	}
	s.finish()
	if hasDrained {
		s.askSendersToRepeat()
	}
}

// fail follows a panic in progress. With no QP in hand it was over a packet that anyone may have
// sent, which must not end the socket's connections.
func (s *socket) fail(cause error) {
	q := s.current
	if q == nil {
		s.device.drops.malformed.Add(1)
		return
	}
	s.current = nil
	defer q.unlock()
	q.fail(cause)
}

func (s *socket) route(packet []byte, a *datagram, now time.Duration) {
	var h wire.Header
	drops := &s.device.drops
	payload, err := h.Parse(packet)
	if err != nil {
		drops.malformed.Add(1)
		return
	}
	intact := s.flow.Check(packet)
	if !intact {
		drops.icrcErrors.Add(1)
	}
	if h.Opcode == wire.Datagram && h.QPN == wire.ManagerQPN {
		s.finish()
		if intact {
			s.handleCM(payload, path{local: a.to, remote: a.from.Addr(), link: a.link})
		}
		return
	}
	q := s.lock(h.QPN, a)
	if q != nil && (q.isDatagram || h.Opcode.Kind() == wire.KindDatagram) {
		if !intact {
			q.counters.ICRCErrors++
		} else if !q.receiveDatagram(&h, payload, a) {
			drops.stray.Add(1)
		}
		return
	}
	if q != nil && intact && q.phase == replySent {
		q.establish() // the RTU is lost, or late
	}
	switch connected := q != nil && q.phase == established; {
	case connected && intact:
		if q.conn.MustAnswerBefore(&h) {
			q.transmit(false)
		}
		if q.phase == established {
			if h.Opcode.IsRequest() || len(payload) > 0 { // a peer may use ECN for its data alone
				q.setUnheard(q.path.tos&congestionExperienced != 0)
			}
			q.heardAt = now
			q.conn.Receive(&h, payload, a.ecn == congestionExperienced, now)
			if h.Opcode.IsRequest() {
				s.noteSender(q)
			}
		}
	case connected:
		q.counters.ICRCErrors++
	case intact:
		drops.stray.Add(1)
	}
}

// lock returns the QP that a packet is for, if it comes from that QP's peer, or may come from anyone.
func (s *socket) lock(number uint32, a *datagram) *qp {
	if s.current == nil || s.current.qpn != number {
		s.finish()
		s.current = s.device.lockQP(number)
	}
	if q := s.current; q != nil && (q.isDatagram || q.path.remote == a.from.Addr()) && q.path.local == a.to && q.path.link == a.link {
		return q
	}
	return nil
}

func (s *socket) finish() {
	if q := s.current; q != nil {
		q.transmit(false)
		s.current = nil
		q.unlock()
	}
}

// readErrors passes on what ICMP says of a message of the connection manager. A connection that is
// up heeds none, since they are easy to forge, and a route may come back.
func (s *socket) readErrors() {
	s.hasErrors.Store(false)
	n, _ := s.batch.read(s.fd, unix.MSG_ERRQUEUE, true)
	if n == recvSlots {
		s.hasErrors.Store(true)
	}
	for i := range n {
		var h wire.Header
		a := s.batch.datagram(i, &s.own)
		payload, err := h.Parse(a.bytes)
		if err != nil || h.Opcode != wire.Datagram || h.QPN != wire.ManagerQPN {
			continue
		}
		if m, err := wire.ParseMessage(payload); err == nil {
			s.device.handleICMP(&m, a.from.Addr(), a.icmp)
		}
	}
}

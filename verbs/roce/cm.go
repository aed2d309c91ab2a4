package roce

import (
	"bytes"
	"fmt"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// mraTimeout, 69 s, is how long an MRA asks a client to wait for the application.
const mraTimeout wire.TimeCode = 24

// handleCM takes a message of the connection manager that has come by p.
func (s *socket) handleCM(payload []byte, p path) {
	d := s.device
	m, err := wire.ParseMessage(payload)
	switch {
	case err != nil, m.Attribute == wire.REQ && (m.LocalID == 0 || !isQPN(m.QPN)), m.Attribute == wire.REP && !isQPN(m.QPN):
		d.drops.malformed.Add(1)
	case m.Attribute == wire.REQ, m.Attribute == wire.SIDRRequest:
		s.handleRequest(&m, p)
	case m.Attribute == wire.REJ && m.RemoteID == 0 && d.withdraw(&m, p):
	case m.RemoteID == 0 && s.takeOffer(&m, p):
	case d.deliver(&m, p):
	case m.Attribute == wire.DREQ: // whose first DREP was lost
		_ = s.sendMessage(p, confirmation(&m))
		fallthrough
	default:
		d.drops.stray.Add(1)
	}
}

func (s *socket) handleRequest(m *wire.Message, p path) {
	answer, accepted := s.device.admit(m, p)
	if answer != nil {
		_ = s.sendMessage(p, answer) // the peer will ask again
	}
	if accepted != nil {
		accepted.Mu.Lock()
		defer accepted.recoverAndUnlock()
		if accepted.phase == replySent {
			accepted.send(accepted.message)
		}
	}
}

// admit queues a new request for its listener. For any other it returns what to answer, if anything,
// and the QP that has accepted it, if one has.
func (d *device) admit(m *wire.Message, p path) (answer *wire.Message, accepted *qp) {
	key := requestKey{p.remote, m.GUID, m.LocalID}
	d.mu.Lock()
	defer d.mu.Unlock()
	switch r, l := d.requests[key], d.listenerFor(service{p.link.keyWithPort(m.Dest), m.Attribute == wire.SIDRRequest}); {
	case m.Source.Addr() != p.remote || m.Dest.Addr() != p.local:
		answer = rejection(m, wire.ReasonGID)
	case m.Unfit != 0:
		answer = rejection(m, m.Unfit)
	case r != nil && (r.ended || r.qp != nil):
		answer, accepted = r.lastWord, r.qp
	case r != nil && m.Attribute == wire.SIDRRequest:
	case r != nil:
		answer = &wire.Message{Attribute: wire.MRA, Transaction: m.Transaction, RemoteID: m.LocalID, Timeout: mraTimeout}
	case l == nil:
		answer = rejection(m, wire.ReasonNoListener)
	default:
		m.PrivateData = bytes.Clone(m.PrivateData)
		l.add(&request{device: d, key: key, path: p, message: *m})
	}
	return answer, accepted
}

// withdraw takes the REJ of a client that gave up before it had a REP, and reports whether it was known.
func (d *device) withdraw(m *wire.Message, p path) bool {
	var accepted *qp
	d.mu.Lock()
	r := d.requests[requestKey{p.remote, m.GUID, m.LocalID}]
	if r != nil {
		r.withdrawn, accepted = true, r.qp
	}
	d.mu.Unlock()
	if accepted != nil {
		accepted.Mu.Lock()
		defer accepted.recoverAndUnlock()
		if accepted.phase == replySent {
			accepted.finish(errWithdrawn)
		}
	}
	return r != nil
}

// deliver reports whether m belongs to a QP: it must have both addresses, and each ID that is known.
func (d *device) deliver(m *wire.Message, p path) bool {
	q := d.lockQP(qpnOf(m.RemoteID))
	if q == nil {
		return false
	}
	defer q.recoverAndUnlock()
	if q.localID != m.RemoteID || !q.path.joins(&p) || q.phase != requestSent && q.remoteID != m.LocalID {
		return false
	}
	switch waiting := q.phase == requestSent || q.phase == replySent; {
	case q.phase == closed: // since it was looked up, and its socket may be too
		return false
	case q.isDatagram:
		if m.Attribute == wire.SIDRReply && q.phase == requestSent {
			q.handleResolution(m)
		}
	case m.Attribute == wire.MRA && waiting:
		q.giveUpAt, q.pause, q.postponed = d.now()+min(m.Timeout, mraTimeout).Duration()+answerLimit, longestPause, true
	case m.Attribute == wire.REP && q.phase == requestSent:
		q.handleReply(m)
	case m.Attribute == wire.REP && q.request == nil: // Linux does not take data in the place of a lost RTU
		q.send(q.newMessage(wire.RTU))
	case m.Attribute == wire.RTU && q.phase == replySent:
		q.establish()
	case m.Attribute == wire.REJ && q.phase == requestSent:
		q.handleRefusal(m)
	case (m.Attribute == wire.REJ || m.Attribute == wire.DREP) && q.phase == disconnectSent:
		q.stopLingering()
	case m.Attribute == wire.REJ:
		q.finish(errno.Errorf(unix.ECONNRESET, "the peer took the connection back (%v)", m.Reason))
	case m.Attribute == wire.DREQ && q.phase != requestSent && m.QPN == q.qpn:
		q.handleDisconnect(m)
	case m.Attribute != wire.RTU:
		d.drops.stray.Add(1)
	}
	return true
}

// handleICMP takes a message of this device that ICMP has brought back.
func (d *device) handleICMP(m *wire.Message, to netip.Addr, why syscall.Errno) {
	q := d.lockQP(qpnOf(m.LocalID))
	if q == nil {
		return
	}
	defer q.recoverAndUnlock()
	switch {
	case q.localID != m.LocalID || q.path.remote != to || q.message == nil || q.message.Attribute != m.Attribute:
	case q.phase == disconnectSent:
		q.stopLingering()
	case q.phase == requestSent:
		q.finish(fmt.Errorf("cannot connect to %v: %w", q.info.Remote, why))
	case q.phase == replySent:
		q.finish(errWithdrawn)
	}
}

package roce

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/rc"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A phase is a state of the connection manager.
type phase uint8

const (
	idle phase = iota
	// prepared is for a QP that has a number, and waits to be told its peer.
	prepared
	requestSent
	replySent
	established
	disconnectSent
	closed
)

const (
	// ackTimeout, 134 ms, outlasts a busy machine's pauses. An active end chooses it for both.
	ackTimeout wire.TimeCode = 15
	// A peer's choice is kept between 17 ms and 4.3 s.
	leastAckTimeout, mostAckTimeout wire.TimeCode = 12, 20
	// peerResponseTimeout, about 1 s, is how long the peer is asked to wait before it repeats a message.
	peerResponseTimeout wire.TimeCode = 18

	// A REQ or a REP is repeated after pauses that double up to longestPause, for answerLimit.
	firstPause, longestPause, answerLimit = 100 * time.Millisecond, time.Second, 14 * time.Second
)

// A handshake is the connection manager's state for one QP.
type handshake struct {
	phase             phase
	localID, remoteID uint32
	transaction       uint64
	// request is set at a passive end.
	request  *request
	rcConfig rc.Config
	// mtuIsFixed keeps a refused request from being sent again with a lower one.
	mtuIsFixed bool
	// isManual says that the peer's connection manager does not know the QP.
	isManual bool
	info     verbs.ConnInfo
	// connected is closed once the QP has been established.
	connected chan struct{}

	// message is repeated until it has an answer.
	message                   *wire.Message
	pause, repeatAt, giveUpAt time.Duration
	// postponed says that the peer has the message, and has asked for time.
	postponed bool
}

// begin joins a claimed QP to the socket of a path, and has start send the first message.
func (q *qp) begin(ctx context.Context, p path, start func()) (verbs.ConnInfo, error) {
	s, err := q.device.acquire(p.link.key(p.local), isAutoLoopback(p.local) && p.local != p.remote)
	q.Mu.Lock()
	if err != nil {
		q.end(err)
	}
	begun := q.Err() == nil
	if begun {
		q.join(s)
		q.setPath(p)
		q.rcConfig.ReceivePSN = wire.PSN(soft.Unpredictable() >> 40)
		q.renewID()
		start()
	}
	q.unlock()
	if !begun {
		if s != nil {
			s.release()
		}
		return verbs.ConnInfo{}, q.Err()
	}

	s.polled.GiveBack() // a waiter that borrowed it may have gone
	select {
	case <-q.connected:
	case <-q.Done():
	case <-ctx.Done():
	}
	q.Mu.Lock()
	if q.info.Path.Port != 0 { // it has been established, though the peer may have left since
		defer q.unlock()
		return q.info, nil
	}
	q.end(provider.Stalled(context.Cause(ctx), q.awaited()))
	q.unlockAndReleaseSocket()
	return verbs.ConnInfo{}, q.Err()
}

// awaited says what a handshake is waiting for.
func (q *qp) awaited() string {
	switch {
	case q.phase == replySent:
		return "the client did not confirm the acceptance: do packets get to it?"
	case q.postponed:
		return "the server has the request, but did not accept it"
	}
	return fmt.Sprintf("the request to UDP port %d got no answer: is RoCEv2 running there, and does the path let it through?", wire.Port)
}

// renewID puts the QPN in the communication ID, so that one table finds a QP by either.
func (q *qp) renewID() {
	for old := q.localID; q.localID == old; {
		q.localID = uint32(soft.Unpredictable())<<24 | q.qpn
	}
}

func qpnOf(id uint32) uint32 { return id & (1<<24 - 1) }

func (q *qp) claim() error {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	return q.Claim()
}

func (q *qp) newMessage(attribute wire.Attribute) *wire.Message {
	return &wire.Message{Attribute: attribute, Transaction: q.transaction, LocalID: q.localID, RemoteID: q.remoteID, GUID: q.device.guid}
}

func (q *qp) send(m *wire.Message) { q.sendFailure = q.socket.sendMessage(q.path, m) }

// sendWithRetry enters a phase in which m is repeated until it has an answer, or limit has passed.
func (q *qp) sendWithRetry(p phase, m *wire.Message, pause, limit time.Duration) {
	now := q.device.now()
	q.phase, q.message, q.pause, q.repeatAt, q.giveUpAt = p, m, pause, now, now+limit
	q.repeatIfDue()
}

func (q *qp) repeatIfDue() {
	now := q.device.now()
	switch {
	case now >= q.giveUpAt && q.phase == disconnectSent:
		q.stopLingering()
		return
	case now >= q.giveUpAt && (q.postponed || q.phase == replySent):
		q.end(q.explain(errno.Errorf(unix.ETIMEDOUT, "no answer from %v: %s", q.path.remote, q.awaited())))
		return
	case now >= q.giveUpAt:
		q.end(q.explain(errno.Errorf(unix.ETIMEDOUT, "no answer from UDP port %d of %v: is RoCEv2 running there, and does the path let it through?", wire.Port, q.path.remote)))
		return
	case now >= q.repeatAt:
		q.send(q.message)
		q.repeatAt, q.pause = now+q.pause, min(2*q.pause, longestPause)
	}
	q.setTimer(min(q.repeatAt, q.giveUpAt))
}

func (q *qp) establish() {
	q.phase, q.message = established, nil
	q.rcConfig.IRD, q.rcConfig.ORD = q.info.IRD, q.info.ORD
	q.info.QPN, q.path.sender = q.qpn, openSender(q.path)
	q.info.Path = verbs.Path{
		Port: 1, MTU: q.rcConfig.MTU, GID: verbs.GID{Addr: netip.AddrFrom16(q.path.local.As16()), Type: "RoCE v2"},
		SourcePort: q.path.sourcePort(), TOS: q.path.tos, HasTOS: true,
	}
	q.Establish(q.info.ORD)
	q.attach()
	if q.isDatagram {
		q.DatagramMTU = q.rcConfig.MTU
	} else {
		q.rcConfig.NoKeepalive = q.isManual
		q.conn = rc.New(q.QP, q.rcConfig, &q.counters, q.device.now())
		q.setTimer(q.conn.Deadline())
	}
	close(q.connected)
}

func (q *qp) setRecovery(params verbs.ConnParams) {
	q.rcConfig.Retries = *cmp.Or(params.Retries, new(int(wire.Retries)))
	if params.AckTimeout != 0 {
		q.rcConfig.AckTimeout = wire.TimeCode(provider.TimeCode(params.AckTimeout)).Duration()
	}
}

package roce

// Outbound flow:
//
//  1. transmit runs after each post, each run of received packets and each timer, and when the window has room.
//  2. fill takes an allowance from the window, and has the transport put packets in a sendBatch.
//  3. flush hands the sendBatch to the kernel in one system call.
//  4. A QP that has had its turn joins the backlog, until the shared socket has room. One whose own socket is full sets its timer.

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce/internal/rc"
)

// batchesPerTurn bounds the time for which a long message keeps the socket from receiving.
const batchesPerTurn = 8

func (q *qp) PostSend(requests []verbs.SendRequest) (int, error) {
	q.Mu.Lock()
	defer q.unlock()
	posted, err := q.Enqueue(requests)
	q.transmit(false)
	return posted, err
}

// transmit sends what it can. hasTurn says that the QP has come to the head of the window's line.
func (q *qp) transmit(hasTurn bool) {
	if q.phase != established {
		return
	}
	more := true
	for batches := 0; more && batches < batchesPerTurn; batches++ {
		more = q.unsent != nil || q.mayHavePackets() && q.fill(hasTurn && batches == 0)
		if more && !q.flush() {
			break
		}
	}
	if q.conn != nil && q.conn.Err() != nil {
		q.end(q.explain(q.conn.Err()))
	}
	if q.phase != established {
		return
	}
	if q.conn != nil {
		if q.conn.InFlight() != q.held || q.conn.HasFeedback() {
			q.updateWindow(q.conn.InFlight(), nil)
		}
		q.setTimer(q.conn.Deadline())
	}
	if q.unsent != nil && q.path.sender != nil {
		q.setTimer(q.device.now() + fullSenderPause)
	} else if more && !q.inBacklog {
		q.inBacklog = true
		q.socket.postpone(q)
	}
}

func (q *qp) mayHavePackets() bool {
	return q.isDatagram || q.conn.MayHaveRequests() || q.conn.HasAnswers()
}

// fill reports whether there was anything to send.
func (q *qp) fill(hasTurn bool) bool {
	if q.phase != established {
		return false
	}
	if q.isDatagram {
		return q.fillDatagrams()
	}
	hasRequests, probing := q.conn.MayHaveRequests() && q.conn.HasRequests(), q.conn.IsProbing()
	allowance, asked := 0, hasRequests && !probing && !q.awaitsWindow
	if asked {
		allowance = q.window.take(hasTurn)
		q.held += allowance
	}
	if allowance > 0 || hasRequests && probing || q.conn.HasAnswers() {
		// A NIC that cuts up a datagram may not number the IPv4 IDs as the ICRCs assume. A roce0 takes any.
		q.path.gso = q.hasGSO && (q.path.gso || q.window.peerIsRoce0.Load())
		q.openBatch()
		now := q.heardAt
		if hasRequests || probing {
			now = q.device.now()
		}
		q.conn.Transmit(&q.unsent.Batch, allowance, now)
	}
	if asked {
		var waiter *qp
		if allowance == 0 {
			waiter, q.awaitsWindow = q, true
		}
		q.updateWindow(q.conn.InFlight(), waiter)
	}
	return q.unsent != nil
}

// openBatch sets unsent to an empty batch. A QP that keeps its batch works out the headers of its path only once.
func (q *qp) openBatch() {
	if q.spare == nil {
		q.unsent = newSendBatch(&q.path)
		return
	}
	q.unsent, q.spare.sent = q.spare, 0
	q.spare.Empty(q.path.gso)
}

func (q *qp) closeBatch() {
	if q.keepsBatch {
		q.spare = q.unsent
	} else {
		q.unsent.release()
	}
	q.unsent = nil
}

// updateWindow leaves the QP holding inFlight of the window, and none of the allowance that it took.
func (q *qp) updateWindow(inFlight int, waiter *qp) {
	var feedback rc.Feedback
	if q.conn != nil {
		feedback = q.conn.TakeFeedback()
	}
	change := inFlight - q.held
	q.held = inFlight
	if change == 0 && waiter == nil && feedback == (rc.Feedback{}) {
		return
	}
	now := q.heardAt // which saves reading the clock, unless the news is a timeout
	if feedback.Congested {
		now = q.device.now()
	}
	if mayOffer := q.window.adjust(change, waiter, feedback, now); mayOffer {
		q.offerIfDue(now)
	}
}

// flush reports whether the socket had room.
func (q *qp) flush() bool {
	code := q.socket.send(q.unsent)
	if code == unix.EAGAIN {
		return false
	}
	q.closeBatch()
	q.sendFailure = code
	switch {
	case code == 0 || isDropped(code):
	case q.path.gso:
		q.path.gso, q.hasGSO = false, false // not every interface can do it
	case code == unix.EMSGSIZE:
		q.end(errno.Errorf(code, "the path to %v no longer carries the connection's MTU of %d", q.path.remote, q.rcConfig.MTU))
	}
	return true
}

// A backlog is the QPs that wait for a socket to have room.
type backlog struct {
	mu  sync.Mutex
	qps []*qp
	any atomic.Bool
	// served is guarded by the socket's lock.
	served []*qp
}

func (s *socket) postpone(q *qp) {
	b := &s.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	b.qps = append(b.qps, q)
	b.any.Store(true)
	s.polled.WantWrite(true)
}

func (s *socket) resume() {
	b := &s.backlog
	b.mu.Lock()
	b.qps, b.served = b.served[:0], b.qps
	b.any.Store(false)
	s.polled.WantWrite(false)
	b.mu.Unlock()
	for _, q := range b.served {
		q.leaveBacklog()
	}
	clear(b.served)
}

func (q *qp) leaveBacklog() {
	q.Mu.Lock()
	defer q.recoverAndUnlock()
	q.inBacklog = false
	q.transmit(false)
}

package iwarp

import (
	"time"

	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

const (
	// maxNudges is the most empty Writes that follow a first message: see [provider.SiwFirstNudge].
	maxNudges = 20

	// emptySTag is what an empty message names. The standard says that nobody checks it.
	emptySTag = 1
)

// opening is the state of a connection until the peer's first FPDU.
type opening struct {
	received bool
	// held keeps the send queue from starting.
	held bool
	// rtrSendDue and rtrResponseDue are empty messages that the application must not see.
	rtrSendDue, rtrResponseDue bool
	nudges                     int
	timer                      *time.Timer
}

func (q *qp) open(t negotiated) {
	o := &q.opening
	switch {
	case t.responder && t.rtr != 0:
		o.held, o.rtrSendDue = true, t.rtr == wire.RTRSend
	case t.responder && !t.Remote.Addr().IsLoopback():
		o.held = true
		q.afterUnlessReceived(provider.SiwReplyGap, func() { o.held = false })
	case t.rtr == wire.RTRWrite:
		q.tx.emptyWriteDue = true
	case t.rtr == wire.RTRRead:
		// The Read takes up one of the ORD, so other work waits for its response.
		o.held, o.rtrResponseDue, q.tx.emptyReadDue = true, true, true
	}
	q.transmit()
}

// afterUnlessReceived does act and transmits after delay, unless the peer has sent an FPDU by then.
func (q *qp) afterUnlessReceived(delay time.Duration, act func()) {
	q.opening.timer = q.afterFunc(delay, func() {
		if q.connected() && !q.opening.received {
			q.opening.timer = nil
			act()
			q.transmit()
		}
	})
}

// noteSent schedules the next nudge, each a little later than the last.
func (q *qp) noteSent() {
	o := &q.opening
	if o.received || o.timer != nil || o.nudges == maxNudges {
		return
	}
	q.afterUnlessReceived(provider.SiwFirstNudge<<(o.nudges/4), func() { q.tx.emptyWriteDue = true })
	o.nudges++
}

// noteReceived follows each FPDU from the peer.
func (o *opening) noteReceived() {
	o.received, o.held, o.rtrSendDue = true, o.rtrResponseDue, false
	o.stopTimer()
}

func (o *opening) stopTimer() {
	if o.timer != nil {
		o.timer.Stop()
		o.timer = nil
	}
}

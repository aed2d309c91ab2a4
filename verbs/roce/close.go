package roce

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const (
	// A DREQ goes four times at most. Linux sends no DREP until its application disconnects too.
	disconnectPause, lingerLimit = 20 * time.Millisecond, 250 * time.Millisecond
	// finalAckMark starts the private data of a DREQ that repeats the last acknowledgement. If that
	// were lost, work that has arrived would be flushed. Other peers ignore it.
	finalAckMark = "krpingd ack1"
)

func (q *qp) Disconnect() { q.abandon(verbs.ErrDisconnected) }

func (q *qp) abandon(cause error) {
	q.Mu.Lock()
	defer q.unlock()
	q.end(cause)
}

func (q *qp) Close() error {
	q.Mu.Lock()
	defer q.unlockAndReleaseSocket()
	q.end(verbs.ErrDisconnected)
	return q.Free()
}

// unlockAndReleaseSocket is unlock for a QP that has ended, and needs its socket no more.
func (q *qp) unlockAndReleaseSocket() {
	held := q.holdsSocket
	q.holdsSocket = false
	q.unlock()
	if held {
		q.socket.release()
	}
}

// end flushes the QP and tells the peer. Only the first call counts.
func (q *qp) end(cause error) {
	if q.isDatagram {
		q.finish(cause)
		return
	}
	switch q.phase {
	case requestSent:
		m := q.newMessage(wire.REJ)
		m.About, m.Reason = wire.AboutOther, wire.ReasonTimeout
		q.send(m)
	case replySent:
		m := q.newMessage(wire.REJ)
		m.About, m.Reason = wire.AboutOther, wire.ReasonConsumer
		q.send(m)
	case established:
		q.disconnect(cause)
		return
	case disconnectSent:
		return
	case idle, prepared, closed:
	}
	q.finish(cause)
}

// fail ends the QP after a panic. It tells the peer, unless that panics too.
func (q *qp) fail(cause error) {
	q.End(cause)
	if q.phase != disconnectSent && provider.Catch(func() { q.end(cause) }) == nil {
		return
	}
	if q.phase == disconnectSent {
		q.stopLingering() // for its timer may never be set again
	} else {
		q.finish(cause)
	}
}

func (q *qp) disconnect(cause error) {
	ack := q.conn.FinalAck()
	if q.conn.Err() == nil && q.counters.Received > 0 {
		out := newSendBatch(&q.path)
		out.Add(&ack, nil)
		_ = q.socket.send(out) // in case the first was lost
		out.release()
		q.counters.Sent++
	}
	if q.isManual {
		q.finish(cause)
		q.socket.polled.GiveBack()
		return
	}
	m := q.newMessage(wire.DREQ)
	m.QPN, m.PrivateData = q.rcConfig.PeerQPN, binary.BigEndian.AppendUint32([]byte(finalAckMark), uint32(ack.Syndrome)<<24|uint32(ack.PSN))
	q.stopTransport()
	q.socket.linger(1)
	q.sendWithRetry(disconnectSent, m, disconnectPause, lingerLimit)
	q.End(cause)
	q.socket.polled.GiveBack()
}

// finish is end for a peer that needs no telling.
func (q *qp) finish(cause error) {
	if q.isAttached {
		q.stopTransport()
	}
	if q.phase != idle && q.phase != closed {
		q.leave()
	}
	q.phase, q.message = closed, nil
	q.End(cause)
}

func (q *qp) stopTransport() {
	if out := cmp.Or(q.unsent, q.spare); out != nil {
		out.release()
		q.unsent, q.spare = nil, nil
	}
	q.path.closeSender()
	q.updateWindow(0, nil)
	q.Detach(q.socket.polled)
	q.isAttached = false
	q.setUnheard(false)
}

func (q *qp) stopLingering() {
	q.leave()
	q.phase, q.message = closed, nil
	q.socket.linger(-1)
}

func (q *qp) handleDisconnect(m *wire.Message) {
	q.send(confirmation(m))
	if q.phase == disconnectSent {
		q.stopLingering()
		return
	}
	if q.phase == replySent {
		q.establish()
	}
	if ack, ok := bytes.CutPrefix(m.PrivateData, []byte(finalAckMark)); ok {
		q.conn.TakeFinalAck(wire.Syndrome(ack[0]), wire.PSN(binary.BigEndian.Uint32(ack)).Add(0), q.device.now())
	}
	switch {
	case q.conn.Err() != nil:
		q.finish(q.conn.Err())
	case q.conn.InMessage():
		q.finish(errno.New(unix.ECONNRESET, "the peer closed the connection in the middle of a message"))
	default:
		q.finish(verbs.ErrPeerDisconnected)
	}
}

// confirmation returns the DREP for a DREQ.
func confirmation(of *wire.Message) *wire.Message {
	return &wire.Message{Attribute: wire.DREP, Transaction: of.Transaction, LocalID: of.RemoteID, RemoteID: of.LocalID}
}

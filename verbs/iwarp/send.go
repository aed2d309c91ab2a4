package iwarp

// Outbound flow:
//
//  1. transmit runs after each post and each receive, and when a full socket has room again.
//  2. nextMessage picks a Read Response, posted work, or an empty message of the opening. One
//     message is finished before the next starts, as siw requires.
//  3. fill cuts messages into FPDUs that each fit a TCP segment, and gathers them in a batch.
//     small.go has a short cut through steps 2 and 3 for small messages.
//  4. flush hands the batch to TCP in one system call, and completes the work that TCP has taken.

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// batchesPerTurn bounds the time for which a long message keeps the QP from receiving.
const batchesPerTurn = 4

// batchesPerMSS is how seldom the size of a segment is asked for while every message seems to fit one.
const batchesPerMSS = 64

type transmitter struct {
	mss     int
	batches uint
	// sent is the MSN of the last message on each queue.
	sent [wire.Queues]uint32

	responses                   provider.Ring[wire.ReadRequest]
	responseWasLast             bool
	emptyWriteDue, emptyReadDue bool
	// ackPrompts counts the empty Writes that have followed the last post, to draw an acknowledgement.
	ackPrompts int

	message    message
	batch      *batch // only while there is something to write
	spare      *batch // only if the QP keeps its buffers
	socketFull bool
}

// A message is what fill is cutting into FPDUs.
type message struct {
	active bool
	// header is that of the next FPDU.
	header         wire.Header
	length, framed int

	work    *soft.Work       // that it comes from, if any
	request wire.ReadRequest // that it is, or that it answers
}

func newTransmitter(mss, ird int) transmitter {
	// The extra slot is for the empty Read of peer-to-peer mode.
	return transmitter{mss: mss, responses: provider.NewRing[wire.ReadRequest](ird + 1)}
}

// transmit writes what it can, and reports whether any bytes moved.
func (q *qp) transmit() (moved bool) {
	tx := &q.tx
	for range batchesPerTurn {
		if tx.batch == nil && (!q.mayHaveMessage() || !q.fill()) {
			q.setSocketFull(false)
			return moved
		}
		moved = q.flush() || moved
		if tx.batch != nil {
			break
		}
	}
	q.setSocketFull(true)
	return moved
}

// setSocketFull asks to be called again when the socket has room.
func (q *qp) setSocketFull(full bool) {
	if q.tx.socketFull != full && q.connected() {
		q.tx.socketFull = full
		q.polled.WantWrite(full)
	}
}

// mayHaveMessage is a quick check, which is true whenever nextMessage would be.
func (q *qp) mayHaveMessage() bool {
	tx := &q.tx
	return q.HasUnstarted() || tx.responses.Len() > 0 || tx.message.active || tx.emptyWriteDue || tx.emptyReadDue
}

// nextMessage reports whether there is a message to frame, starting one if need be.
func (q *qp) nextMessage() bool {
	tx := &q.tx
	switch {
	case !q.connected():
		return false
	case tx.message.active:
	case tx.emptyWriteDue:
		tx.emptyWriteDue = false
		q.begin(wire.OpWrite, verbs.Remote{Key: emptySTag}, 0)
	case tx.emptyReadDue:
		tx.emptyReadDue = false
		q.beginRead(wire.ReadRequest{SinkSTag: emptySTag, SourceSTag: emptySTag})
	case tx.responseWasLast: // take turns, so that neither side's work starves the other's
		return q.beginWork() || q.beginResponse()
	default:
		return q.beginResponse() || q.beginWork()
	}
	return true
}

func (q *qp) beginResponse() bool {
	if !q.connected() || q.tx.responses.Len() == 0 {
		return false
	}
	request := *q.tx.responses.Pop()
	q.tx.responseWasLast = true
	q.begin(wire.OpReadResponse, verbs.Remote{Addr: request.SinkOffset, Key: verbs.Key(request.SinkSTag)}, int(request.Length))
	q.tx.message.request = request
	return true
}

func (q *qp) beginWork() bool { return !q.opening.held && q.beginStarted(q.StartNext()) }

// beginStarted takes the results of [soft.QP.StartNext].
func (q *qp) beginStarted(work *soft.Work, err error) bool {
	if err != nil {
		q.terminate(err, wire.Terminate{Cause: wire.CauseLocalFailure})
	}
	if work == nil {
		return false
	}
	q.tx.responseWasLast = false
	switch work.Op {
	case verbs.OpRead, verbs.OpReadInvalidate:
		q.beginRead(requestOf(work))
		return true // its response finishes it
	case verbs.OpWrite:
		q.begin(wire.OpWrite, work.Remote, work.Length)
	case verbs.OpSend:
		q.begin(wire.OpSend, verbs.Remote{}, work.Length)
	case verbs.OpSendInvalidate:
		q.begin(wire.OpSendInvalidate, verbs.Remote{Key: work.Remote.Key}, work.Length)
	case verbs.OpWriteImmediate, verbs.OpFastRegister, verbs.OpBind, verbs.OpInvalidate, verbs.OpRecv,
		verbs.OpSendImmediate, verbs.OpCompareSwap, verbs.OpFetchAdd:
		fallthrough
	default:
		work.Status = verbs.LocalOperationError
		q.terminate(provider.ErrUnimplemented(work.Op), wire.Terminate{Cause: wire.CauseLocalFailure})
		return false
	}
	q.tx.message.work = work
	return true
}

func requestOf(read *soft.Work) wire.ReadRequest {
	return wire.ReadRequest{
		SinkSTag: sinkSTag(read), SinkOffset: read.Sink.Addr, Length: uint32(read.Length),
		SourceSTag: uint32(read.Remote.Key), SourceOffset: read.Remote.Addr,
	}
}

func sinkSTag(read *soft.Work) uint32 { return max(uint32(read.Sink.Key), emptySTag) }

func (q *qp) beginRead(request wire.ReadRequest) {
	q.begin(wire.OpReadRequest, verbs.Remote{}, wire.ReadRequestLen)
	q.tx.message.request = request
}

// begin sets the message in place, since copying one costs a small Write a tenth of its time.
func (q *qp) begin(opcode wire.Opcode, at verbs.Remote, length int) {
	tx := &q.tx
	m := &tx.message
	m.active, m.length, m.framed, m.work = true, length, 0, nil
	m.header.Opcode, m.header.STag, m.header.Offset, m.header.MSN = opcode, uint32(at.Key), at.Addr, 0
	if !opcode.Tagged() {
		tx.sent[opcode.Queue()]++
		m.header.MSN = tx.sent[opcode.Queue()]
	}
}

// fill gathers a batch, and reports whether there was anything to put in it.
func (q *qp) fill() bool {
	if !q.connected() {
		return false
	}
	tx := &q.tx
	b := q.openBatch()
	tx.batches++
	if tx.batches%batchesPerMSS == 0 {
		tx.mss = q.socket.mss() // It grows with the peer's window, and shrinks with the path.
	}
	q.frameSmall(b)
	if q.mayHaveMessage() {
		q.frameAny(b)
	}
	if tx.batch != nil && b.empty() {
		q.closeBatch()
	}
	return tx.batch != nil
}

func (q *qp) openBatch() *batch {
	tx := &q.tx
	tx.batch = tx.spare
	if tx.batch == nil {
		tx.batch = newBatch(q.crc)
	}
	return tx.batch
}

func (q *qp) closeBatch() {
	tx := &q.tx
	if q.keepsBuffers {
		tx.batch.reset()
		tx.spare = tx.batch
	} else {
		tx.batch.release()
	}
	tx.batch = nil
}

// frameAny adds messages of every kind and size, for as long as b has room.
func (q *qp) frameAny(b *batch) {
	tx, m := &q.tx, &q.tx.message
	for fresh := false; q.mayHaveMessage() && q.nextMessage(); {
		if !fresh && m.length > m.header.Opcode.MaxPayload(tx.mss) {
			tx.mss, fresh = q.socket.mss(), true
		}
		left := m.length - m.framed
		m.header.PayloadLen = min(left, m.header.Opcode.MaxPayload(b.roomFor(tx.mss)))
		m.header.Last = m.header.PayloadLen == left
		if !b.admit(&m.header, tx.mss) || !q.frame(b, m) {
			break
		}
		b.urgent = b.urgent || m.work == nil || m.work.Flags&verbs.More == 0
		m.framed += m.header.PayloadLen
		m.header.Offset += uint64(m.header.PayloadLen)
		m.active = !m.header.Last
		if m.header.Last && m.work != nil {
			b.finishes(m.work)
			q.frameSmall(b)
		}
	}
}

// frame adds the next FPDU of m to b. It fails if the memory of a Read Response has been revoked.
func (q *qp) frame(b *batch, m *message) bool {
	length := m.header.PayloadLen
	switch {
	case m.header.Opcode == wire.OpReadRequest:
		var payload [wire.ReadRequestLen]byte
		b.beginFrame(&m.header)
		b.copy(m.request.Append(payload[:0]))
	case m.header.Opcode == wire.OpReadResponse && length > 0:
		source := regionRef{at: sourceOf(m.request).Add(m.framed)}
		q.holdPD()
		memory, denial := q.Remote(source.at, length, verbs.RemoteRead)
		if denial == soft.Allowed {
			source.memory = memory
			b.beginFrame(&m.header)
			b.addRef(source)
		}
		q.releasePD()
		if denial != soft.Allowed {
			q.terminate(errRevoked, wire.Terminate{Cause: wire.CauseSourceSTag})
			return false
		}
	default:
		b.beginFrame(&m.header)
		for done := 0; done < length; {
			piece := soft.Piece(m.work.Local, m.framed+done, length-done).Bytes
			b.add(piece)
			done += len(piece)
		}
	}
	b.endFrame(length)
	return true
}

var errRevoked = errno.New(unix.EPROTO, "a key was invalidated while the peer was reading through it")

func sourceOf(request wire.ReadRequest) verbs.Remote {
	return verbs.Remote{Addr: request.SourceOffset, Key: verbs.Key(request.SourceSTag)}
}

// flush writes the batch, or as much as TCP takes, and reports whether that was anything.
func (q *qp) flush() bool {
	b := q.tx.batch
	if len(b.refs) > 0 {
		q.holdPD()
		if !q.refsValid(b) {
			q.releasePD()
			q.end(errRevoked, nil) // The stream may be in the middle of an FPDU, where no Terminate can follow.
			return false
		}
	}
	n, code := q.socket.gather(b.unwritten(), b.flags())
	q.releasePD()

	if wouldBlock(code) {
		return false
	}
	if code != 0 {
		q.receive() // the peer may have said why
		q.end(connectionLost(code), nil)
		return false
	}
	q.noteSent()
	if marks := b.advance(n); len(marks) > 0 {
		for _, finished := range marks {
			finished.work.Finish()
		}
		q.Retire()
	}
	if b.empty() {
		q.closeBatch()
	}
	return true
}

// refsValid reports whether the peer may still read all that b refers to. The caller holds the PD.
func (q *qp) refsValid(b *batch) bool {
	for _, ref := range b.refs {
		memory, denial := q.Remote(ref.at, len(ref.memory), verbs.RemoteRead)
		if ref.end > b.written && (denial != soft.Allowed || &memory[0] != &ref.memory[0]) {
			return false
		}
	}
	return true
}

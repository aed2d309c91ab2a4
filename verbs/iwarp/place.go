package iwarp

import (
	"cmp"
	"fmt"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// A sink is where the payload of an FPDU goes.
type sink uint8

const (
	toRegion  sink = iota // of a Write
	toRead                // of a Read Response
	toReceive             // of a Send
)

// beginSegment checks the header of a Write, a Read Response or a Send.
func (q *qp) beginSegment() *violation {
	switch q.rx.header.Opcode {
	case wire.OpWrite:
		q.rx.sink = toRegion
		return nil // target checks it, unless it is empty
	case wire.OpReadResponse:
		q.rx.sink = toRead
		return q.beginReadResponse()
	case wire.OpSend, wire.OpSendInvalidate, wire.OpSendSolicited, wire.OpSendSolicitedInvalidate:
		q.rx.sink = toReceive
		return q.beginSend()
	case wire.OpReadRequest, wire.OpTerminate:
	}
	return q.violate(wire.CauseUnexpectedOpcode, fmt.Sprintf("the peer sent opcode %d, which has no data to place", q.rx.header.Opcode))
}

func (q *qp) beginReadResponse() *violation {
	h, read := &q.rx.header, q.OldestRead()
	if q.opening.rtrResponseDue && h.PayloadLen == 0 && h.Last {
		return nil
	}
	if read == nil {
		return q.violate(wire.CauseUnexpectedOpcode, "the peer sent a Read Response that no Read asked for")
	}
	var cause wire.Cause
	switch end := q.rx.readOffset + h.PayloadLen; {
	case h.STag != sinkSTag(read):
		cause = wire.CauseTargetSTag
	case h.Offset != read.Sink.Addr+uint64(q.rx.readOffset), end > read.Length, h.Last && end < read.Length:
		cause = wire.CauseTargetBounds
	default:
		return nil
	}
	read.Status = verbs.BadResponse
	return q.violate(cause, "the peer's Read Response does not match the Read: "+cause.String())
}

func (q *qp) beginSend() *violation {
	h := &q.rx.header
	if bad := q.checkSequence(q.rx.sendOffset); bad != nil {
		return bad
	}
	if q.isRTRSend() {
		return nil
	}
	receive := q.CurrentReceive()
	if receive == nil {
		return q.violate(wire.CauseNoReceive, "the peer sent a message while no receive was posted")
	}
	if q.rx.sendOffset+h.PayloadLen > receive.Capacity {
		receive.Status = verbs.LocalLengthError
		return q.violate(wire.CauseTooLong,
			fmt.Sprintf("the peer sent a message longer than the receive of %d bytes", receive.Capacity))
	}
	return nil
}

func (q *qp) isRTRSend() bool {
	return q.opening.rtrSendDue && q.rx.header.PayloadLen == 0 && q.rx.header.Last
}

// checkSequence checks that an untagged segment is the next of its queue.
func (q *qp) checkSequence(offset int) *violation {
	h := &q.rx.header
	if due := q.rx.delivered[h.Opcode.Queue()] + 1; h.MSN != due {
		return q.violate(wire.CauseBadMSN, fmt.Sprintf("the peer sent MSN %d where %d was due", h.MSN, due))
	}
	if h.Offset != uint64(offset) {
		return q.violate(wire.CauseBadOffset, fmt.Sprintf("the peer sent offset %d where %d was due", h.Offset, offset))
	}
	return nil
}

// target returns where the next bytes of the payload go. It is asked again for every copy,
// because a key can be revoked in between. The caller holds the PD.
func (q *qp) target() ([]byte, soft.Denial) {
	rx := &q.rx
	left := rx.header.PayloadLen - rx.placed
	var piece verbs.SGE
	switch rx.sink {
	case toRegion:
		at := verbs.Remote{Addr: rx.header.Offset, Key: verbs.Key(rx.header.STag)}
		return q.Remote(at.Add(rx.placed), left, verbs.RemoteWrite)
	case toRead:
		piece = soft.Piece(q.OldestRead().Local, rx.readOffset+rx.placed, left)
	case toReceive:
		piece = soft.Piece(q.CurrentReceive().Local, rx.sendOffset+rx.placed, left)
	}
	if _, denial := q.PD.CheckLocal(piece, verbs.LocalWrite); denial != soft.Allowed {
		return nil, denial
	}
	return piece.Bytes, soft.Allowed
}

func (q *qp) denyTarget(denial soft.Denial) (bad *violation) {
	switch h := &q.rx.header; q.rx.sink {
	case toRegion:
		cause := map[soft.Denial]wire.Cause{
			soft.ForeignKey: wire.CauseTargetStream, soft.NoRight: wire.CauseAccessRights,
			soft.AddressWraps: wire.CauseTargetWraps, soft.OutOfBounds: wire.CauseTargetBounds,
		}[denial]
		bad = q.violate(cmp.Or(cause, wire.CauseTargetSTag),
			fmt.Sprintf("refused the peer's Write of %d bytes at %#x: key %#x %v", h.PayloadLen, h.Offset, h.STag, denial))
	case toRead:
		q.OldestRead().Status = verbs.LocalProtectionError
		bad = q.violate(wire.CauseTargetSTag, "the local key of a Read "+denial.String())
	case toReceive:
		q.CurrentReceive().Status = verbs.LocalProtectionError
		bad = q.violate(wire.CauseLocalFailure, "the local key of a receive "+denial.String())
	}
	return bad
}

// endSegment follows a payload that is all in place.
func (q *qp) endSegment() (bad *violation) {
	switch q.rx.sink {
	case toRegion:
		q.rx.inWrite = !q.rx.header.Last
	case toRead:
		bad = q.endReadResponse()
	case toReceive:
		bad = q.endSend()
	}
	q.opening.noteReceived()
	return bad
}

func (q *qp) endReadResponse() *violation {
	rx := &q.rx
	rx.readOffset += rx.header.PayloadLen
	rx.inRead = !rx.header.Last
	if rx.inRead {
		return nil
	}
	rx.readOffset = 0
	if q.opening.rtrResponseDue {
		q.opening.rtrResponseDue = false
		return nil
	}
	return q.finishRead()
}

func (q *qp) finishRead() *violation {
	if err := q.FinishRead(); err != nil {
		return &violation{err: err, message: wire.Terminate{Cause: wire.CauseLocalFailure}}
	}
	return nil
}

func (q *qp) endSend() *violation {
	rx := &q.rx
	rx.sendOffset += rx.header.PayloadLen
	rx.inSend = !rx.header.Last
	if rx.inSend {
		return nil
	}
	length := rx.sendOffset
	rx.sendOffset = 0
	rx.delivered[wire.QueueSend]++
	if q.isRTRSend() {
		return nil
	}
	var key verbs.Key
	if rx.header.Opcode.Invalidates() {
		key = verbs.Key(rx.header.STag)
		if denial := q.InvalidateForPeer(key); denial != soft.Allowed {
			q.CurrentReceive().Status = verbs.RemoteInvalidRequest
			return q.violate(wire.CauseCannotInvalidate,
				fmt.Sprintf("refused the peer's Send with Invalidate: key %#x %v", key, denial))
		}
	}
	q.FinishReceive(verbs.Completion{Length: length, Invalidated: key})
	return nil
}

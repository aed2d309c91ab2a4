package iwarp

// Small Writes and Reads take a short cut, in a quarter of the time of the general steps. A message may take it if it has
// one FPDU and no CRC, and if nothing is wrong with it. The general steps handle every other message, and report every fault.

import (
	"slices"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// frameSmall adds the small messages that are next. It begins any other work that it meets, for the general steps to go on with.
func (q *qp) frameSmall(b *batch) {
	tx := &q.tx
	if b.crc || tx.message.active || tx.emptyWriteDue || tx.emptyReadDue || q.opening.held {
		return
	}
	limit := min(copyLimit, wire.OpWrite.MaxPayload(tx.mss))
	longestFrame := wire.MaxHeaderLen + limit + wire.MaxTrailerLen
	// If both work and responses are waiting, the general steps make them take turns.
	for more := true; more && q.HasUnstarted() != (tx.responses.Len() > 0) && b.hasRoom(longestFrame); {
		if cap(b.staging)-len(b.staging) < longestFrame {
			b.staging = slices.Grow(b.staging, longestFrame)
		}
		if q.HasUnstarted() {
			more = q.frameSmallWork(b, limit)
		} else {
			more = q.frameSmallResponse(b, limit)
		}
	}
}

func (q *qp) frameSmallWork(b *batch, limit int) bool {
	work, err := q.StartNext()
	switch {
	case work != nil && work.Op == verbs.OpWrite && len(work.Local) == 1 && work.Length <= limit:
		b.stageWithoutCRC(wire.AppendTagged(b.staging, wire.OpWrite, uint32(work.Remote.Key), work.Remote.Addr, work.Local[0].Bytes))
		b.urgent = b.urgent || work.Flags&verbs.More == 0
		b.finishes(work)
	case work != nil && work.Op == verbs.OpRead:
		q.tx.sent[wire.QueueRead]++
		b.stageWithoutCRC(requestOf(work).AppendFrame(b.staging, q.tx.sent[wire.QueueRead]))
		b.urgent = true
	default:
		q.beginStarted(work, err)
		return false
	}
	q.tx.responseWasLast = false
	return true
}

func (q *qp) frameSmallResponse(b *batch, limit int) bool {
	request := q.tx.responses.At(0)
	if request.Length == 0 || int(request.Length) > limit {
		return false
	}
	q.holdPD()
	memory, denial := q.Remote(sourceOf(*request), int(request.Length), verbs.RemoteRead)
	if denial == soft.Allowed {
		b.stageWithoutCRC(wire.AppendTagged(b.staging, wire.OpReadResponse, request.SinkSTag, request.SinkOffset, memory))
		b.urgent, q.tx.responseWasLast = true, true
		q.tx.responses.Pop()
	}
	q.releasePD()
	return denial == soft.Allowed
}

// placeSmall takes the small messages that data starts with, and returns their length.
func (q *qp) placeSmall(data []byte) (used int, bad *violation) {
	switch {
	case q.crc:
	case wire.EndsTagged(data, wire.OpWrite) && !q.rx.inWrite:
		used = q.placeWrites(data)
	case wire.EndsTagged(data, wire.OpReadResponse) && !q.rx.inRead && !q.opening.rtrResponseDue:
		used, bad = q.placeResponse(data)
	}
	if used > 0 {
		q.rx.expectLarge = false
		q.opening.noteReceived()
	}
	return used, bad
}

// placeWrites takes a run of Writes under one hold of the PD.
func (q *qp) placeWrites(data []byte) (used int) {
	q.holdPD()
	for wire.EndsTagged(data[used:], wire.OpWrite) {
		stag, offset, payload, frameLen := wire.ParseTagged(data[used:])
		if frameLen == 0 || frameLen > directLimit {
			break
		}
		target, denial := q.Remote(verbs.Remote{Addr: offset, Key: verbs.Key(stag)}, len(payload), verbs.RemoteWrite)
		if denial != soft.Allowed {
			break
		}
		copy(target, payload)
		used += frameLen
	}
	q.releasePD()
	return used
}

func (q *qp) placeResponse(data []byte) (int, *violation) {
	stag, offset, payload, frameLen := wire.ParseTagged(data)
	read := q.OldestRead()
	if frameLen == 0 || frameLen > directLimit || read == nil || stag != sinkSTag(read) || offset != read.Sink.Addr ||
		len(payload) != read.Length || q.PD.Scatter(read.Local, 0, payload) != soft.Allowed {
		return 0, nil
	}
	return frameLen, q.finishRead()
}

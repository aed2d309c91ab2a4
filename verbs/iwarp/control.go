package iwarp

// Read Requests and Terminates have no payload to place, and are taken whole.

import (
	"cmp"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// handleControl takes a whole Read Request or Terminate.
func (q *qp) handleControl(payload []byte) *violation {
	if q.rx.header.Opcode == wire.OpTerminate {
		q.end(q.terminatedBy(payload), nil)
		return nil
	}
	q.opening.noteReceived()
	if bad := q.checkSequence(0); bad != nil {
		return bad
	}
	if len(payload) != wire.ReadRequestLen || !q.rx.header.Last {
		return q.violate(wire.CauseBrokenStream, fmt.Sprintf("the peer sent a Read Request of %d bytes", len(payload)))
	}
	request := wire.ParseReadRequest(payload)
	if bad := q.checkRead(request); bad != nil {
		bad.message.HasRequest, bad.message.Echo = true, request.Append(bad.message.Echo)
		return bad
	}
	q.rx.delivered[wire.QueueRead]++
	*q.tx.responses.Push() = request
	return nil
}

func (q *qp) checkRead(request wire.ReadRequest) *violation {
	if q.tx.responses.Full() {
		return q.violate(wire.CauseBrokenStream, "the peer has more Reads in flight than the agreed IRD")
	}
	if request.Length == 0 {
		return nil
	}
	q.holdPD()
	_, denial := q.Remote(sourceOf(request), int(request.Length), verbs.RemoteRead)
	q.releasePD()
	if denial == soft.Allowed {
		return nil
	}
	cause := map[soft.Denial]wire.Cause{
		soft.ForeignKey: wire.CauseSourceStream, soft.NoRight: wire.CauseAccessRights,
		soft.AddressWraps: wire.CauseSourceWraps, soft.OutOfBounds: wire.CauseSourceBounds,
	}[denial]
	return q.violate(cmp.Or(cause, wire.CauseSourceSTag), fmt.Sprintf(
		"refused the peer's Read of %d bytes at %#x: key %#x %v", request.Length, request.SourceOffset, request.SourceSTag, denial))
}

// terminatedBy returns the error that a Terminate stands for, and blames the Read that drew it.
func (q *qp) terminatedBy(payload []byte) error {
	message, err := wire.ParseTerminate(payload)
	if err != nil {
		return errno.Errorf(unix.EPROTO, "the peer terminated the connection: %w", err)
	}
	if request, ok := message.ReadRequest(); ok && message.Cause.IsRemoteProtection() {
		if read := q.FindRead(sourceOf(request), int(request.Length)); read != nil {
			read.Status = verbs.RemoteAccessError
		}
	}
	err = errno.Errorf(unix.EPROTO, "the peer terminated the connection: %v", message)
	if message.Cause == wire.CauseBadCRC {
		return errno.Tag(err, verbs.ErrBadCRC)
	}
	return err
}

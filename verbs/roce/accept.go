package roce

import (
	"bytes"
	"cmp"
	"context"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// pastRequests is how many are remembered after their end, so that a late repeat starts no second connection.
const pastRequests = 1024

var errWithdrawn = errno.New(unix.ECONNRESET, "the peer left before it was accepted")

// A requestKey is what the repeats of a REQ, and the REJ that withdraws it, have in common.
type requestKey struct {
	peer netip.Addr
	guid uint64
	id   uint32
}

// A request is a REQ that has come to a listener.
type request struct {
	seal.Provider
	device  *device
	key     requestKey
	path    path
	message wire.Message
	// largestMTU is what the route back carries, from Next on.
	largestMTU int

	// The device's lock guards these. A request that has ended has no qp.
	withdrawn, ended bool
	qp               *qp
	// lastWord is what a repeat gets once it has ended.
	lastWord *wire.Message

	answer provider.Answer
	// socket is held from Next until the answer.
	socket *socket
}

// retire is called with the lock held.
func (d *device) retire(r *request) {
	r.ended, r.qp = true, nil
	d.past.Grow(pastRequests)
	if d.past.Full() {
		oldest := *d.past.Pop()
		if old := d.requests[oldest]; old != nil && old.ended {
			delete(d.requests, oldest)
		}
	}
	*d.past.Push() = r.key
}

func (r *request) Device() verbs.Device { return r.device }

func (r *request) Info() verbs.ConnInfo {
	m := &r.message
	return verbs.ConnInfo{
		Local: r.path.link.named(m.Dest), Remote: r.path.link.named(m.Source), PrivateData: m.PrivateData, RequestMTU: m.MTU,
		IRD: min(int(m.ORD), soft.MaxReads), ORD: min(int(m.IRD), soft.MaxReads),
	}
}

func (r *request) Accept(ctx context.Context, with verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	q, _ := with.(*qp)
	badParams := cmp.Or(provider.CheckParams(params, wire.AcceptData, soft.MaxReads), provider.CheckMTU(params.MTU, r.largestMTU))
	if q != nil && q.isDatagram != (r.message.Attribute == wire.SIDRRequest) {
		badParams = provider.ErrWrongKindOfQP
	} else if q != nil && q.isDatagram {
		badParams = cmp.Or(badParams, provider.CheckPrivateData(params.PrivateData, 0))
	}
	if err := r.answer.Accept(q != nil && q.device == r.device, badParams, q.claim); err != nil {
		return verbs.ConnInfo{}, err
	}
	if q.isDatagram {
		return q.acceptResolution(r)
	}
	p, replied := r.path, false
	p.tos = provider.TOSOr(params, r.message.TOS)
	info, err := q.begin(ctx, p, func() {
		replied = true
		q.sendReply(r, params)
	})
	if replied {
		r.releaseSocket()
	} else {
		r.refuse(wire.ReasonNoResources, nil)
	}
	return info, err
}

func (q *qp) sendReply(r *request, params verbs.ConnParams) {
	asked, d := &r.message, q.device
	q.request, q.remoteID, q.transaction = r, asked.LocalID, asked.Transaction
	q.info = r.Info()
	q.info.IRD, q.info.ORD = min(q.info.IRD, max(params.IRD, 1)), min(q.info.ORD, max(params.ORD, 1))
	q.rcConfig.PeerQPN, q.rcConfig.SendPSN, q.rcConfig.MTU = asked.QPN, asked.PSN, cmp.Or(params.MTU, asked.MTU)
	q.rcConfig.AckTimeout = min(max(cmp.Or(asked.AckTimeout, mostAckTimeout), leastAckTimeout), mostAckTimeout).Duration()
	q.setRecovery(params)

	m := q.newMessage(wire.REP)
	m.QPN, m.PSN, m.IRD, m.ORD = q.qpn, q.rcConfig.ReceivePSN, uint8(q.info.IRD), uint8(q.info.ORD)
	m.PrivateData = bytes.Clone(params.PrivateData)
	d.mu.Lock()
	withdrawn := r.withdrawn
	r.qp = q
	d.mu.Unlock()
	q.phase = replySent
	if withdrawn {
		q.finish(errWithdrawn)
	} else {
		q.sendWithRetry(replySent, m, firstPause, answerLimit)
	}
}

func (r *request) Reject(privateData []byte) error {
	if err := r.answer.Reject(privateData, wire.RejectData); err != nil {
		return err
	}
	r.refuse(wire.ReasonConsumer, privateData)
	return nil
}

func (r *request) refuse(reason wire.Reason, privateData []byte) {
	m := rejection(&r.message, reason)
	if m.Attribute == wire.REJ {
		m.PrivateData = bytes.Clone(privateData)
	}
	r.conclude(m)
}

// conclude sends an answer that needs no confirmation.
func (r *request) conclude(m *wire.Message) {
	r.device.mu.Lock()
	r.lastWord = m
	r.device.retire(r)
	r.device.mu.Unlock()
	_ = r.socket.sendMessage(r.path, m) // a repeat of the REQ gets it again
	r.releaseSocket()
}

// releaseSocket also forgets it, since the request is remembered for long, and a socket leads to CQs.
func (r *request) releaseSocket() {
	r.socket.release()
	r.socket = nil
}

func rejection(of *wire.Message, reason wire.Reason) *wire.Message {
	if of.Attribute == wire.SIDRRequest {
		return &wire.Message{Attribute: wire.SIDRReply, Transaction: of.Transaction, RemoteID: of.LocalID, Path: of.Path, Reason: reason}
	}
	return &wire.Message{Attribute: wire.REJ, Transaction: of.Transaction, RemoteID: of.LocalID, Reason: reason}
}

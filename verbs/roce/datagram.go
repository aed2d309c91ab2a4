package roce

// A datagram QP has no transport: each Send is one packet, and is complete once that is built.

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

type datagrams struct {
	isDatagram     bool
	qkey, peerQKey uint32
	grh            [verbs.GRHLen]byte
}

// fillDatagrams reports whether there was anything to send.
func (q *qp) fillDatagrams() bool {
	defer q.Retire()
	for q.unsent == nil || q.unsent.HasRoom(1) {
		work, err := q.StartNext()
		if err != nil {
			q.end(err)
		}
		if work == nil {
			break
		}
		if q.unsent == nil {
			q.openBatch()
		}
		h := wire.Header{Opcode: wire.Datagram, QPN: q.rcConfig.PeerQPN, PSN: q.rcConfig.SendPSN, QKey: q.peerQKey, SourceQPN: q.qpn, Immediate: work.Immediate}
		if work.Op == verbs.OpSendImmediate {
			h.Opcode = wire.DatagramImmediate
		}
		soft.Gather(q.unsent.Begin(&h, work.Length), work.Local, 0)
		q.unsent.Finish()
		work.Finish()
		q.rcConfig.SendPSN = h.PSN.Add(1)
		q.counters.Sent++
	}
	return q.unsent != nil
}

// receiveDatagram reports whether the QP has taken the packet. One that is too long is dropped, since anyone can send it.
func (q *qp) receiveDatagram(h *wire.Header, payload []byte, from *datagram) bool {
	if !q.isDatagram || h.Opcode.Kind() != wire.KindDatagram || h.QKey != q.qkey || q.phase == closed {
		return false
	}
	receive, length := q.CurrentReceive(), verbs.GRHLen+len(payload)
	if receive == nil || length > receive.Capacity {
		return false
	}
	q.counters.Received++
	q.describeRoute(from)
	denial := q.PD.Scatter(receive.Local, 0, q.grh[:])
	if denial == soft.Allowed {
		denial = q.PD.Scatter(receive.Local, verbs.GRHLen, payload)
	}
	if denial != soft.Allowed {
		receive.Status = verbs.LocalProtectionError
		q.end(errno.Errorf(unix.EPROTO, "the local key of a receive %v", denial))
		return true
	}
	q.FinishReceive(verbs.Completion{Length: length, SourceQPN: h.SourceQPN, SendImmediate: h.Opcode.HasImmediate(), Immediate: h.Immediate})
	return true
}

// describeRoute gives the version and the addresses of the IP header, which for IPv4 fills the last 20 bytes
// (annex A17, section 4.5.2).
func (q *qp) describeRoute(from *datagram) {
	clear(q.grh[:])
	if from.to.Is4() {
		q.grh[20] = 0x45
		*(*[4]byte)(q.grh[32:]), *(*[4]byte)(q.grh[36:]) = from.from.Addr().As4(), from.to.As4()
		return
	}
	binary.BigEndian.PutUint32(q.grh[:], 6<<28)
	*(*[16]byte)(q.grh[8:]), *(*[16]byte)(q.grh[24:]) = from.from.Addr().As16(), from.to.As16()
}

func (q *qp) handleResolution(m *wire.Message) {
	if m.Reason != 0 || !isQPN(m.QPN) {
		q.finish(errno.Errorf(unix.ECONNREFUSED, "cannot connect to %v: connection refused", q.info.Remote))
		return
	}
	q.rcConfig.PeerQPN, q.peerQKey = m.QPN, m.QKey
	q.establish()
}

func (q *qp) acceptResolution(r *request) (verbs.ConnInfo, error) {
	own, err := q.prepare(path{local: r.path.local, link: r.path.link}, provider.ResolvedQKey)
	if err != nil {
		r.refuse(wire.ReasonNoResources, nil)
		return verbs.ConnInfo{}, err
	}
	info, m := r.Info(), rejection(&r.message, 0)
	m.QPN, m.QKey, info.Path = own.QPN, own.QKey, verbs.Path{Port: 1, MTU: r.largestMTU, GID: verbs.GID{Addr: own.GID, Type: "RoCE v2"}}
	info.QPN = own.QPN
	r.conclude(m)
	return info, nil
}

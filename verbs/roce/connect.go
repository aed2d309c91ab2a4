package roce

import (
	"bytes"
	"cmp"
	"context"
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// ephemeralPort returns an RDMA port from the range that Linux uses.
func ephemeralPort() uint16 { return 32768 + rand.N[uint16](28232) }

func (q *qp) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	maxData := wire.ConnectData
	if q.isDatagram {
		maxData = 0
	}
	if err := provider.CheckParams(params, maxData, soft.MaxReads); err != nil {
		return verbs.ConnInfo{}, err
	}
	if err := q.claim(); err != nil {
		return verbs.ConnInfo{}, err
	}
	route, err := q.device.Resolve(ctx, route.Source, route.Remote)
	p, mtu := path{}, route.MTU
	if err == nil {
		p, err = newPath(route)
		p.tos, p.wantedPort = provider.TOSOr(params, 0), params.SourcePort
	}
	if err == nil {
		err = provider.CheckMTU(params.MTU, mtu)
	}
	if err != nil {
		q.abandon(err)
		return verbs.ConnInfo{}, q.Err()
	}
	return q.begin(ctx, p, func() {
		q.info = verbs.ConnInfo{
			Local: netip.AddrPortFrom(route.Source, ephemeralPort()), Remote: route.Remote, IRD: max(params.IRD, 1), ORD: max(params.ORD, 1),
		}
		q.rcConfig.MTU, q.rcConfig.AckTimeout = cmp.Or(params.MTU, mtu), ackTimeout.Duration()
		q.setRecovery(params)
		q.mtuIsFixed = params.MTU != 0
		q.sendRequest(bytes.Clone(params.PrivateData))
	})
}

func (q *qp) sendRequest(privateData []byte) {
	q.transaction, q.info.RequestMTU = soft.Unpredictable(), q.rcConfig.MTU
	m := q.newMessage(wire.REQ)
	if q.isDatagram {
		m.Attribute = wire.SIDRRequest
	}
	m.QPN, m.PSN, m.IRD, m.ORD = q.qpn, q.rcConfig.ReceivePSN, uint8(q.info.IRD), uint8(q.info.ORD)
	m.Path = wire.Path{Source: q.info.Local, Dest: q.info.Remote, MTU: q.rcConfig.MTU, TOS: q.path.tos, AckTimeout: ackTimeout}
	m.Timeout, m.PrivateData = peerResponseTimeout, privateData
	q.sendWithRetry(requestSent, m, firstPause, answerLimit)
}

func (q *qp) handleReply(m *wire.Message) {
	q.remoteID, q.rcConfig.PeerQPN, q.rcConfig.SendPSN = m.LocalID, m.QPN, m.PSN
	q.info.PrivateData, q.info.ORD = bytes.Clone(m.PrivateData), min(q.info.ORD, int(m.IRD))
	q.establish()
	q.send(q.newMessage(wire.RTU))
}

func (q *qp) handleRefusal(m *wire.Message) {
	switch {
	case m.Reason == wire.ReasonMTU && q.mtuIsFixed:
		q.finish(errno.Errorf(unix.EOPNOTSUPP, "cannot connect to %v: its link cannot carry a path MTU of %d", q.info.Remote, q.rcConfig.MTU))
	case m.Reason == wire.ReasonMTU && q.rcConfig.MTU > wire.MinMTU:
		q.rcConfig.MTU /= 2
		q.renewID()
		q.sendRequest(q.message.PrivateData)
	case m.Reason == wire.ReasonConsumer:
		q.finish(&verbs.RejectError{PrivateData: bytes.Clone(m.PrivateData)})
	case m.Reason == wire.ReasonNoListener:
		q.finish(errno.Errorf(unix.ECONNREFUSED, "cannot connect to %v: connection refused", q.info.Remote))
	case m.Reason == wire.ReasonGID:
		q.finish(errno.Errorf(unix.EPROTO, "cannot connect to %v (%v): RoCE does not work through NAT", q.info.Remote, m.Reason))
	default:
		q.finish(errno.Errorf(unix.ECONNREFUSED, "cannot connect to %v: its connection manager refused (%v)", q.info.Remote, m.Reason))
	}
}

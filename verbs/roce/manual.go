package roce

// A QP that is connected by hand has the same transport, and no part in the connection manager.

import (
	"cmp"
	"context"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

func (q *qp) Prepare(local verbs.LocalPath) (verbs.QPAddress, error) {
	addr := local.GID.Addr.Unmap()
	switch {
	case local.Port != 1 || !addr.IsValid() || addr.IsUnspecified():
		return verbs.QPAddress{}, errno.Errorf(unix.EINVAL, "%s needs port 1, and an address of this machine for a GID", deviceName)
	case local.PKeyIndex != 0 || local.ServiceLevel != 0:
		return verbs.QPAddress{}, errno.Errorf(unix.EOPNOTSUPP, "%s has no partitions or service levels", deviceName)
	}
	l, err := linkOf(addr)
	if err = cmp.Or(err, checkLocal(addr)); err == nil {
		err = q.claim()
	}
	if err != nil {
		return verbs.QPAddress{}, err
	}
	return q.prepare(path{local: addr.WithZone(""), link: l}, local.QKey)
}

// prepare gives a claimed QP its number at the local end of p.
func (q *qp) prepare(p path, qkey uint32) (verbs.QPAddress, error) {
	s, err := q.device.acquire(p.link.key(p.local), isAutoLoopback(p.local))
	q.Mu.Lock()
	if err = cmp.Or(err, q.Err()); err != nil {
		q.end(err)
		q.unlock()
		if s != nil {
			s.release()
		}
		return verbs.QPAddress{}, err
	}
	defer q.unlock()
	q.join(s)
	q.attach()
	q.phase, q.isManual, q.path, q.qkey = prepared, true, p, qkey
	q.rcConfig.SendPSN = wire.PSN(soft.Unpredictable() >> 40)
	return verbs.QPAddress{QPN: q.qpn, PSN: uint32(q.rcConfig.SendPSN), QKey: qkey, GID: netip.AddrFrom16(p.local.As16())}, nil
}

func (q *qp) ConnectTo(peer verbs.QPAddress, params verbs.ConnParams) (verbs.ConnInfo, error) {
	if err := provider.CheckManual(peer, params, soft.MaxReads); err != nil {
		return verbs.ConnInfo{}, err
	}
	q.Mu.Lock()
	defer q.unlock()
	if q.phase != prepared {
		return verbs.ConnInfo{}, cmp.Or(q.Err(), provider.ErrNotPrepared)
	}
	p := path{local: q.path.local, remote: peer.GID.Unmap().WithZone(""), link: q.path.link}
	p.tos, p.wantedPort = provider.TOSOr(params, 0), params.SourcePort
	mtu, err := p.mtu(context.Background()) // which does not wait
	if err = cmp.Or(err, provider.CheckMTU(params.MTU, mtu)); err != nil {
		return verbs.ConnInfo{}, err
	}
	q.setPath(p)
	q.info = verbs.ConnInfo{
		Local: p.link.named(netip.AddrPortFrom(p.local, 0)), Remote: p.link.named(netip.AddrPortFrom(p.remote, 0)), IRD: max(params.IRD, 1), ORD: max(params.ORD, 1),
	}
	q.rcConfig.PeerQPN, q.rcConfig.ReceivePSN, q.peerQKey = peer.QPN, wire.PSN(peer.PSN), peer.QKey
	q.rcConfig.MTU, q.rcConfig.AckTimeout = params.MTU, ackTimeout.Duration()
	q.setRecovery(params)
	q.establish()
	return q.info, nil
}

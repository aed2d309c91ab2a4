//go:build ibverbs

package ibverbs

// A QP that is connected by hand takes from its caller what the connection manager would have given it.

// #include "glue.h"
import "C"

import (
	"cmp"
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

const (
	hopLimit = 64
	// usualTimeout, 67 ms, is that of most programs that connect by hand.
	usualTimeout = 14
	// For RNR NAKs, this many means no limit.
	mostRetries = 7
)

type localEnd struct {
	verbs.LocalPath
	psn uint32
}

func (q *qp) modify(attr C.struct_ibv_qp_attr, mask C.int) error {
	if err := codeError(C.ibv_modify_qp(q.c, &attr, mask|C.IBV_QP_STATE)); err != nil {
		return q.device.cannot("set the QP up", err)
	}
	return nil
}

func (q *qp) Prepare(local verbs.LocalPath) (verbs.QPAddress, error) {
	d := q.device
	if err := cmp.Or(d.info.Require(verbs.ManualConnect), provider.CheckRange("port", local.Port, 1, d.ports),
		provider.CheckRange("service level", local.ServiceLevel, 0, verbs.MaxServiceLevel),
		provider.CheckRange("P_Key index", local.PKeyIndex, 0, 1<<16-1)); err != nil {
		return verbs.QPAddress{}, err
	}
	port, err := d.queryPort(local.Port)
	if err = cmp.Or(err, d.checkPort(local.Port)); err != nil {
		return verbs.QPAddress{}, err
	}
	if local.GID.Addr.IsValid() || d.info.Transport == verbs.RoCE {
		if found := d.gidAt(local.Port, local.GID.Index); !found.Addr.IsValid() || found.Addr != local.GID.Addr {
			return verbs.QPAddress{}, errno.Errorf(unix.EINVAL, "GID %d of port %d of %s is not %v", local.GID.Index, local.Port, d.info.Name, local.GID.Addr)
		}
	}
	if err := q.claim(); err != nil {
		return verbs.QPAddress{}, err
	}
	own := verbs.QPAddress{QPN: q.number, PSN: rand.Uint32() >> 8, QKey: local.QKey, LID: uint16(port.lid), GID: local.GID.Addr}
	return own, q.prepare(localEnd{local, own.PSN})
}

// prepare makes a datagram QP ready too, since it needs no peer to receive.
func (q *qp) prepare(local localEnd) error {
	return q.whileAlive(func() error {
		q.local = &local
		q.port.Store(uint32(local.Port))
		attr := C.struct_ibv_qp_attr{
			qp_state: C.IBV_QPS_INIT, port_num: C.uint8_t(local.Port), pkey_index: C.uint16_t(local.PKeyIndex), qkey: C.uint32_t(local.QKey),
			qp_access_flags: C.IBV_ACCESS_REMOTE_READ | C.IBV_ACCESS_REMOTE_WRITE,
		}
		if q.device.info.Features.Has(verbs.Atomics) {
			attr.qp_access_flags |= C.IBV_ACCESS_REMOTE_ATOMIC
		}
		if !q.isDatagram {
			return q.modify(attr, C.IBV_QP_PORT|C.IBV_QP_PKEY_INDEX|C.IBV_QP_ACCESS_FLAGS)
		}
		if err := q.modify(attr, C.IBV_QP_PORT|C.IBV_QP_PKEY_INDEX|C.IBV_QP_QKEY); err != nil {
			return err
		}
		if err := q.modify(C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTR}, 0); err != nil {
			return err
		}
		return q.modify(C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTS, sq_psn: C.uint32_t(local.psn)}, C.IBV_QP_SQ_PSN)
	})
}

func (q *qp) ConnectTo(peer verbs.QPAddress, params verbs.ConnParams) (verbs.ConnInfo, error) {
	d := q.device
	if err := cmp.Or(d.info.Require(verbs.ManualConnect), provider.CheckManual(peer, params, d.info.Limits.Reads)); err != nil {
		return verbs.ConnInfo{}, err
	}
	info := verbs.ConnInfo{QPN: q.number, IRD: max(params.IRD, 1), ORD: max(params.ORD, 1)}
	err := q.whileAlive(func() (err error) {
		if q.local == nil || q.connected {
			return provider.ErrNotPrepared
		}
		if err := d.checkMTU(params.MTU, q.local.Port); err != nil {
			return err
		}
		route := q.local.routeTo(peer, params)
		if q.isDatagram {
			err = q.setDestination(destination{route: route, qpn: peer.QPN, qkey: peer.QKey, mtu: params.MTU})
		} else {
			err = q.connectTo(peer, route, info, params)
		}
		q.connected, info.Path = err == nil, d.pathFrom(q.local.LocalPath, params.MTU)
		d.describeFlow(&info.Path, route, q.isDatagram)
		return err
	})
	if d.info.Transport == verbs.RoCE {
		info.Local, info.Remote = netip.AddrPortFrom(info.Path.GID.Addr.Unmap(), 0), netip.AddrPortFrom(peer.GID.Unmap(), 0)
	}
	return info, err
}

func (l *localEnd) routeTo(peer verbs.QPAddress, params verbs.ConnParams) C.struct_ibv_ah_attr {
	route := C.struct_ibv_ah_attr{dlid: C.uint16_t(peer.LID), sl: C.uint8_t(l.ServiceLevel), port_num: C.uint8_t(l.Port)}
	if l.GID.Addr.IsValid() {
		route.is_global = 1
		route.grh = C.struct_ibv_global_route{
			dgid: peer.GID.As16(), sgid_index: C.uint8_t(l.GID.Index), hop_limit: hopLimit,
			traffic_class: C.uint8_t(provider.TOSOr(params, 0)), flow_label: C.uint32_t(flowLabelFor(params.SourcePort)),
		}
	}
	return route
}

func (q *qp) connectTo(peer verbs.QPAddress, route C.struct_ibv_ah_attr, depths verbs.ConnInfo, params verbs.ConnParams) error {
	orUsual := func(changed, usual C.int) C.uint8_t {
		if changed < 0 {
			return C.uint8_t(usual)
		}
		return C.uint8_t(changed)
	}
	change := q.device.changes(params)
	if err := q.modify(C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_RTR, ah_attr: route, path_mtu: mtuCode(params.MTU), dest_qp_num: C.uint32_t(peer.QPN), rq_psn: C.uint32_t(peer.PSN),
		max_dest_rd_atomic: C.uint8_t(depths.IRD), min_rnr_timer: C.KRP_RNR_TIMER,
	}, C.IBV_QP_AV|C.IBV_QP_PATH_MTU|C.IBV_QP_DEST_QPN|C.IBV_QP_RQ_PSN|C.IBV_QP_MAX_DEST_RD_ATOMIC|C.IBV_QP_MIN_RNR_TIMER); err != nil {
		if q.device.info.Transport == verbs.RoCE && errno.Of(err) != unix.EINVAL { // the kernel looks the peer's MAC address up here
			return errno.Errorf(unix.EHOSTUNREACH, "cannot reach GID %v from GID %d, %v: %w", peer.GID, q.local.GID.Index, q.local.GID.Addr, err)
		}
		return err
	}
	return q.modify(C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_RTS, sq_psn: C.uint32_t(q.local.psn), max_rd_atomic: C.uint8_t(depths.ORD),
		timeout: orUsual(change.timeout, usualTimeout), retry_cnt: orUsual(change.retries, mostRetries), rnr_retry: mostRetries,
	}, C.IBV_QP_SQ_PSN|C.IBV_QP_MAX_QP_RD_ATOMIC|C.IBV_QP_TIMEOUT|C.IBV_QP_RETRY_CNT|C.IBV_QP_RNR_RETRY)
}

package perftest

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

// The Q_Keys of datagrams: perftest's own, and the connection manager's.
const manualQKey, resolvedQKey = 0x11111111, 0x01234567

// mostRetries is the most that the wire has room for. librdmacm lowers a larger --retry_count to it too.
const mostRetries = 7

func (t *test) connParams() verbs.ConnParams {
	params := verbs.ConnParams{IRD: t.reads, ORD: t.reads, TOS: t.typeOfService()}
	if t.readsBack() {
		params.IRD, params.ORD = min(t.info.Limits.Reads, checkedReads), min(t.info.Limits.Reads, checkedReads)
	}
	if t.retries != unset {
		params.Retries = new(min(t.retries, mostRetries))
	}
	if t.ackTimeout != 0 {
		params.AckTimeout = 4096 * time.Nanosecond << t.ackTimeout
	}
	return params
}

// prepareByHand fills in each lane's keys.
func (t *test) prepareByHand() error {
	gid, err := t.chooseGID()
	if err != nil {
		return err
	}
	for _, l := range t.lanes {
		own, err := l.qp.Prepare(verbs.LocalPath{Port: t.devicePort, GID: gid, PKeyIndex: t.pkeyIndex, ServiceLevel: t.serviceLevel, QKey: manualQKey})
		if err != nil {
			return err
		}
		l.own.LID, l.own.QPN, l.own.PSN, l.own.GID, l.own.GIDIndex = uint32(own.LID), own.QPN, own.PSN, own.GID, int32(gid.Index)
		if !gid.Addr.IsValid() {
			l.own.GIDIndex = unset
		}
	}
	return nil
}

func (t *test) connectByHand() error {
	for _, l := range t.lanes {
		if err := checkGIDs(l.own.GID, l.theirs.GID, t.sideByCM); err != nil {
			return err
		}
		params := t.connParams()
		params.MTU = t.pathMTU
		if t.hasResponses() {
			params.ORD = min(params.ORD, max(int(l.theirs.Reads), 1))
		}
		theirs := verbs.QPAddress{QPN: l.theirs.QPN, PSN: l.theirs.PSN, LID: uint16(l.theirs.LID), GID: l.theirs.GID, QKey: manualQKey}
		if _, err := l.qp.ConnectTo(theirs, params); errors.Is(err, unix.EINVAL) { // which here is no bad command
			return errno.Wrap(unix.EPROTO, fmt.Errorf("cannot connect to the peer's QP: %w", err))
		} else if err != nil {
			return errno.NormalizeUnreachable(err)
		}
	}
	return nil
}

// checkGIDs lets a binary key have a GID that is not used.
func checkGIDs(own, theirs netip.Addr, isBinary bool) error {
	switch {
	case own.IsValid() != theirs.IsValid() && (own.IsValid() || !isBinary):
		return errno.New(unix.EPROTO, "only one end has a GID: give both -x, or check that both are on InfiniBand or both on RoCE")
	case own.IsValid() && own.Is4In6() != theirs.Is4In6():
		return errno.Errorf(unix.EPROTO, "this end's GID is %v and the peer's is %v, which are of different families: choose them with -x or --ipv6", own.Unmap(), theirs.Unmap())
	}
	return nil
}

// connectByCM makes the data connections of -R, between two barriers with no keys in them. data is nil at the end that dials.
func (t *test) connectByCM(data *dispatcher) error {
	params, connect := t.connParams(), t.requestConnection
	if t.info.Transport != verbs.IWARP && t.peer.isKrpingd() { // perftest takes the connection manager's
		params.MTU = t.pathMTU
	}
	if t.peer.isKrpingd() && !t.datagrams {
		params.PrivateData = markFor(t.id)
	}
	if data != nil {
		var mark []byte
		if params.PrivateData != nil {
			mark, params.PrivateData = markFor(t.peer.extras.ID), nil
		}
		requests, forget := data.expect(t.side.remote.Addr(), mark, t.qps)
		defer forget()
		connect = func(l *lane, params verbs.ConnParams) (verbs.ConnInfo, error) {
			return t.acceptConnection(requests, l, params)
		}
	}
	if err := t.emptyBarrier(); err != nil {
		return err
	}
	for i, l := range t.lanes {
		info, err := connect(l, params)
		if err == nil {
			err = t.noteConnection(l, info)
		}
		if err == nil && t.datagrams && (t.isLatency || t.duplex || t.reversed) {
			err = t.showWayBack(l, info)
		}
		if err != nil {
			return fmt.Errorf("making connection %d of %d: %w", i+1, t.qps, err)
		}
	}
	return t.emptyBarrier()
}

func (t *test) emptyBarrier() error {
	_, err := t.exchangeKeys(wire.Keys{})
	return harness.During("waiting for the peer to connect", err)
}

// requestConnection tries again, since perftest listens anew only after the barrier.
func (t *test) requestConnection(l *lane, params verbs.ConnParams) (info verbs.ConnInfo, err error) {
	patient := t.Options
	patient.Wait = new(cmp.Or(t.Timeout, time.Minute))
	err = patient.RetryRefused(t.stop, func() (refused bool, err error) {
		if l.qp.Err() != nil {
			if err := l.scope.Free(); err != nil {
				return false, err
			}
			if err := t.openQueues(l); err != nil {
				return false, err
			}
		}
		ctx, cancel := t.UntilTimeout(t.stop)
		defer cancel()
		info, err = l.qp.Connect(ctx, verbs.Route{Source: t.side.local.Addr(), Remote: t.side.remote}, params)
		if left := t.side.latest().end; err != nil && left != nil {
			return false, left
		}
		return errors.Is(err, unix.ECONNREFUSED), err
	})
	return info, err
}

func (t *test) acceptConnection(requests <-chan verbs.Request, l *lane, params verbs.ConnParams) (verbs.ConnInfo, error) {
	ctx, cancel := t.untilPeerLeaves()
	defer cancel()
	select {
	case request := <-requests:
		defer caller{request: request}.turnAway()
		if t.datagrams && t.sends() { // for the datagram that shows the way back
			if err := t.postReceive(l, l.target); err != nil {
				return verbs.ConnInfo{}, err
			}
		}
		return t.faults.Admit(guard.HandOver(request, t.session)).Accept(ctx, l.qp, params)
	case <-ctx.Done():
		return verbs.ConnInfo{}, context.Cause(ctx)
	}
}

// noteConnection fills in the keys. The report shows the GID and the MTU that the connection manager has chosen, whatever -x and -m say.
func (t *test) noteConnection(l *lane, info verbs.ConnInfo) error {
	path := info.Path
	l.own.QPN, l.own.LID, l.own.GID, l.own.GIDIndex = cmp.Or(info.QPN, l.qp.Number()), uint32(t.localPort.LID), path.GID.Addr, int32(path.GID.Index)
	switch {
	case t.isSoftware() || t.info.Transport == verbs.IWARP:
		l.own.GID, l.own.GIDIndex = netip.AddrFrom16(info.Local.Addr().As16()), int32(max(t.gidIndex, 0))
	case t.given["-i"] && t.devicePort != path.Port:
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do -i %d: with -R the address chooses the port, and it has chosen %d", t.devicePort, path.Port)
	case t.gidIndex == unset && t.info.Transport == verbs.InfiniBand:
		l.own.GID, l.own.GIDIndex = netip.Addr{}, unset
	}
	if !t.datagrams {
		t.pathMTU = cmp.Or(path.MTU, t.pathMTU)
	}
	return nil
}

// showWayBack has the client send one datagram, from which the server learns where to send its own.
func (t *test) showWayBack(l *lane, info verbs.ConnInfo) (err error) {
	const length = 4
	ctx, cancel := t.untilPeerLeaves()
	defer cancel()
	if t.dials() {
		hello := verbs.SendRequest{Op: verbs.OpSendImmediate, Local: []verbs.SGE{part(l.source, 0, length)}}
		binary.BigEndian.PutUint32(hello.Immediate[:], l.own.QPN)
		_, err = l.qp.PostSend([]verbs.SendRequest{hello})
	}
	var done [1]verbs.Completion
	if err == nil {
		_, err = l.cq.Wait(ctx, done[:])
	}
	err = cmp.Or(err, l.qp.Err())
	if err != nil || t.dials() {
		return harness.During("at the client's first datagram", err)
	}
	client := verbs.QPAddress{QPN: done[0].SourceQPN, LID: done[0].SourceLID, GID: netip.AddrFrom16(info.Remote.Addr().As16()), QKey: resolvedQKey}
	params := t.connParams()
	params.MTU = t.pathMTU
	_, err = l.qp.ConnectTo(client, params)
	return err
}

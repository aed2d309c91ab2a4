package iwarp

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

func checkParams(params verbs.ConnParams) error {
	return cmp.Or(provider.CheckParams(params, maxPrivateData, soft.MaxReads), provider.CheckMTU(params.MTU, 0))
}

func (q *qp) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	if err := checkParams(params); err != nil {
		return verbs.ConnInfo{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if err := q.claim(cancel); err != nil {
		return verbs.ConnInfo{}, err
	}

	conn, agreed, err := q.device.initiateAny(ctx, route, params)
	if errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, errNoHandshake) && !isRejection(err) {
		if mapped, found := askPortMapper(ctx, route); found && mapped != route.Remote.Port() {
			route.Remote = netip.AddrPortFrom(route.Remote.Addr(), mapped)
			conn, agreed, err = q.device.initiateAny(ctx, route, params)
		}
	}
	if err != nil {
		return verbs.ConnInfo{}, q.abandon(err)
	}
	return q.establish(conn, agreed)
}

func isRejection(err error) bool {
	_, is := errors.AsType[*verbs.RejectError](err)
	return is
}

// initiateAny goes on to the next kind of request while the responder closes the connection. Intel's does
// that unless it is peer-to-peer, and an old one unless it is of revision 1.
func (d *device) initiateAny(ctx context.Context, route verbs.Route, params verbs.ConnParams) (conn *net.TCPConn, agreed negotiated, err error) {
	for kind := d.config.Handshake; ; kind++ {
		conn, agreed, err = initiate(ctx, route, requestFor(kind, params), params)
		if !errors.Is(err, errNoHandshake) || kind >= Revision1 {
			return conn, agreed, err
		}
	}
}

// closingWait is how long a connect waits for an earlier connection with the same ports to finish closing.
// The closing takes one round trip.
const closingWait = 100 * time.Millisecond

// dial connects from sourcePort, or from any free port if sourcePort is 0 or cannot be had. An earlier connection
// that is in TIME_WAIT does not keep the port, provided that it used TCP timestamps (RFC 6191).
func dial(ctx context.Context, route verbs.Route, sourcePort uint16, tos uint8) (conn *net.TCPConn, err error) {
	dialer := net.Dialer{
		KeepAliveConfig: keepAlive(),
		Control: func(_, _ string, raw syscall.RawConn) error {
			inet.ShareSourcePort(raw)
			if sourcePort != 0 && route.Remote.Addr().Is6() {
				omitFlowLabel(raw)
			}
			return setTOS(raw, route.Remote.Addr(), tos)
		},
	}
	dialer.SetMultipathTCP(false)
	if sourcePort != 0 {
		err = timeout.Retry(ctx, closingWait, func() (bool, error) {
			conn, err = dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(route.Source, sourcePort), route.Remote)
			return errors.Is(err, unix.EADDRNOTAVAIL), err
		})
		if !errors.Is(err, unix.EADDRINUSE) && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return conn, err
		}
	}
	return dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(route.Source, 0), route.Remote)
}

// initiate opens a TCP connection and does the initiator's half of the handshake on it.
func initiate(ctx context.Context, route verbs.Route, request wire.Handshake, params verbs.ConnParams) (*net.TCPConn, negotiated, error) {
	conn, err := dial(ctx, route, params.SourcePort, provider.TOSOr(params, 0))
	switch {
	case errors.Is(err, unix.ECONNRESET):
		return nil, negotiated{}, errNoHandshake // the listener closed with this connection in its queue
	case err != nil:
		err = soft.SocketError(ctx, "cannot connect to "+route.Remote.String(), err)
		return nil, negotiated{}, provider.Stalled(err, "TCP's connection request (SYN) got no answer: is the host up, and does the path let the port through?")
	}
	setDeadAfter(conn)
	stop := interruptOn(ctx, conn)
	agreed, err := exchange(conn, request)
	if !stop() {
		err = provider.Stalled(context.Cause(ctx), "TCP connected, but the MPA request got no reply: the server is stuck, or is no iWARP server")
	}
	if err != nil {
		_ = conn.Close()
		return nil, negotiated{}, err
	}
	return conn, agreed, nil
}

func exchange(conn *net.TCPConn, request wire.Handshake) (negotiated, error) {
	if _, err := conn.Write(request.Append(nil)); err != nil {
		return negotiated{}, errNoHandshake
	}
	reply, err := readHandshake(conn, true)
	switch {
	case err != nil:
		return negotiated{}, err
	case reply.Reject:
		return negotiated{}, &verbs.RejectError{PrivateData: reply.PrivateData}
	case reply.Markers:
		return negotiated{}, errno.New(unix.EOPNOTSUPP, "the peer wants MPA markers, which this device does not send")
	}
	agreed, cause := agree(request, reply)
	if cause != wire.NoCause {
		_, _ = conn.Write(terminateFrame(wire.Terminate{Cause: cause}, agreed.CRC)) // a courtesy
		return negotiated{}, errno.Errorf(unix.EPROTO, "cannot agree to the peer's MPA reply: %v", cause)
	}
	return agreed, nil
}

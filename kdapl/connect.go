package kdapl

import (
	"bytes"
	"context"
	"errors"
	"math"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// A Qualifier names a service point on its host.
type Qualifier uint64

// port returns the qualifier itself, or for one above 65535 the port that OpenFabrics DAPL gives it.
func (q Qualifier) port() uint16 {
	if q > math.MaxUint16 {
		q = q%32001 + 33534
	}
	return uint16(q)
}

// Forever is the timeout that never expires.
const Forever time.Duration = math.MaxInt64

// QoS is a quality of service. Only the zero value, best effort, is supported.
type QoS uint8

// ConnectParams describes a request for a connection.
type ConnectParams struct {
	Addr      netip.Addr
	Qualifier Qualifier
	// Timeout must be above 0.
	Timeout     time.Duration
	PrivateData []byte
	QoS         QoS
}

// A connection is the goroutine that takes an EP from a pending state to Disconnected.
type connection struct {
	qp     verbs.QP
	cancel context.CancelFunc
	// draining is closed by a graceful disconnect.
	draining chan struct{}
	done     chan struct{}
	// ending is the event for the first cause of the end. The EP's lock guards it.
	ending *Event
}

// A handshake connects the QP. After an error, the event says how it failed.
type handshake func(ctx context.Context, qp verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, Event)

// Connect starts to connect an [Unconnected] EP. Its connection EVD then gets either
// [ConnectionEstablished] and later one event for the end, or one event for the failure.
func (ep *EP) Connect(params ConnectParams) error {
	ia, err := lock(ep)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	ia.trace.printf("kDAPL: dapl_ep_connect (%v, %v, %X, %d, %X)", at(ep), params.Addr, params.Qualifier, len(params.PrivateData), params.QoS)
	if err := ep.check("connect", Unconnected); err != nil {
		return err
	}
	if err := ep.checkConfigured(); err != nil {
		return err
	}
	switch most := ia.info.Limits.ConnectData; {
	case !params.Addr.IsValid() || params.Addr.IsMulticast():
		return addressMalformed.because("%v is not an address to connect to", params.Addr)
	case params.Qualifier == 0:
		return badArgument(3).because("no service point has the qualifier 0")
	case params.Timeout <= 0:
		return badArgument(4).because("the timeout is %v: use Forever for none", params.Timeout)
	case len(params.PrivateData) > most:
		return badArgument(5).because("a request takes %d bytes of private data, not %d", most, len(params.PrivateData))
	case params.QoS != 0:
		return ErrModelNotSupported.because("adapter %s has no quality of service but best effort", ia.adapter.Name)
	}
	remote := netip.AddrPortFrom(params.Addr.Unmap(), params.Qualifier.port())
	ep.start(ActiveConnectionPending, params.PrivateData, func(ctx context.Context, qp verbs.QP, conn verbs.ConnParams) (verbs.ConnInfo, Event) {
		ctx, cancel := context.WithTimeoutCause(ctx, params.Timeout, errno.Errorf(unix.ETIMEDOUT, "no answer from %v in %v", remote, params.Timeout))
		defer cancel()
		route, err := ia.resolve(ctx, remote)
		if err != nil {
			return verbs.ConnInfo{}, connectFailure(err)
		}
		info, err := qp.Connect(ctx, route, conn)
		if err != nil {
			return info, connectFailure(err)
		}
		return info, Event{Number: ConnectionEstablished, PrivateData: info.PrivateData}
	})
	return nil
}

func (ep *EP) checkConfigured() error {
	switch {
	case ep.config.ConnectEVD == nil:
		return badConnectEVD.because("the EP has no connection EVD")
	case ep.config.PZ == nil:
		return errNoPZ()
	}
	return nil
}

// resolve keeps to the adapter's addresses, and among them to the one that the route prefers.
func (ia *IA) resolve(ctx context.Context, remote netip.AddrPort) (verbs.Route, error) {
	route, err := ia.device.Resolve(ctx, netip.Addr{}, remote)
	if err == nil && ia.adapter.Serves(route.Source) {
		return route, nil
	}
	i := slices.IndexFunc(ia.adapter.Addrs, func(a netip.Addr) bool { return a.Is4() == remote.Addr().Is4() && !a.IsUnspecified() })
	switch {
	case i >= 0 && (err == nil || errors.Is(err, unix.ENODEV)):
		return ia.device.Resolve(ctx, ia.adapter.Addrs[i], remote)
	case err == nil:
		err = errno.Errorf(unix.EHOSTUNREACH, "adapter %s has no address from which to reach %v", ia.adapter.Name, remote.Addr())
	}
	return route, err
}

func connectFailure(err error) Event {
	event := Event{Number: ConnectionUnreachable, Err: err}
	//exhaustive:ignore // the default is for every other errno
	switch errno.Of(err) {
	case unix.ECONNREFUSED:
		event.Number = ConnectionNonPeerRejected
	case unix.ETIMEDOUT:
		event.Number = ConnectionTimedOut
	case unix.ECONNRESET, unix.EPROTO, unix.EOPNOTSUPP:
		event.Number = ConnectionBroken
	default:
	}
	if rejection, ok := errors.AsType[*verbs.RejectError](err); ok {
		event.Number, event.PrivateData = ConnectionPeerRejected, bytes.TrimPrefix(rejection.PrivateData, []byte(rejectHeader))
	}
	return event
}

func (ep *EP) start(pending EPState, privateData []byte, connect handshake) {
	ctx, cancel := context.WithCancel(context.Background())
	pair := ep.pair
	conn := &connection{qp: pair.qp, cancel: cancel, draining: make(chan struct{}), done: make(chan struct{})}
	ep.mu.Lock()
	defer ep.mu.Unlock()
	ep.state, ep.conn, pair.early = pending, conn, nil
	params := verbs.ConnParams{PrivateData: slices.Clone(privateData), IRD: pair.attr.ReadsIn, ORD: pair.attr.ReadsOut}
	go func() {
		defer close(conn.done)
		conn.contain(ep, func() {
			info, event := connect(ctx, pair.qp, params)
			if event.Err == nil {
				ep.establish(info, event)
				event = conn.awaitEnd(ctx, pair)
			}
			ep.end(conn, event)
		})
	}()
}

// contain runs a goroutine of the connection, and breaks the connection if that panics.
func (c *connection) contain(ep *EP, work func()) {
	if err := catch(work); err != nil {
		_ = catch(func() { ep.end(c, Event{Number: ConnectionBroken, Err: err}) }) // the event has the first cause
	}
}

func (ep *EP) establish(info verbs.ConnInfo, event Event) {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if ep.conn.ending == nil {
		ep.state, ep.local, ep.remote, event.EP = Connected, info.Local, info.Remote, ep
		ep.config.ConnectEVD.post(event)
	}
}

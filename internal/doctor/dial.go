package doctor

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A dialOutcome is what came of looking for a listener.
type dialOutcome struct {
	// conn is nil if there is none.
	conn *rpc.Conn
	port uint16
	// hasAnswered says that TCP got there and back, if only with a refusal.
	hasAnswered, hasConnected bool
	// rejection is an ICMP error, or the failure of ARP.
	rejection error
}

// An origin is the local end of a connection. addr may be invalid, and boundTo is as for [inet.SendBy].
type origin struct {
	addr    netip.Addr
	boundTo string
}

// An effort says how hard a listener is looked for.
type effort struct {
	limit time.Duration
	// connections is how many are made to a port that takes them and sends no hello.
	connections int32
}

// dial looks for a listener on each port. It starts a new attempt every so often, since one may be lost or take
// a bad path, and TCP would repeat that one only after a second.
func dial(ctx context.Context, source origin, addr netip.Addr, ports []uint16, e effort) (outcome dialOutcome) {
	const attemptEvery = 100 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, e.limit)
	defer cancel()
	var workers sync.WaitGroup
	var mu sync.Mutex
	attempt := func(source origin, port uint16, answers *portAnswers) {
		conn, err := greet(ctx, source, netip.AddrPortFrom(addr, port), e.limit/2, answers)
		mu.Lock()
		defer mu.Unlock()
		outcome.hasAnswered = outcome.hasAnswered || err == nil || answers.isRefused.Load()
		outcome.hasConnected = outcome.hasConnected || err == nil
		if errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EACCES) {
			outcome.rejection = inet.Bare(err)
		}
		if conn != nil && outcome.conn == nil {
			outcome.conn, outcome.port = conn, port
			cancel()
		} else if conn != nil {
			conn.Close()
		}
	}
	for _, port := range ports {
		workers.Go(func() {
			var answers portAnswers
			needsMore := func() bool {
				return ctx.Err() == nil && !answers.isRefused.Load() && answers.connections.Load() < e.connections
			}
			tick := time.NewTicker(attemptEvery)
			defer tick.Stop()
			// Every second attempt follows the routes, in case the listener answers by another interface.
			for sources := [2]origin{source, {addr: source.addr}}; needsMore(); slices.Reverse(sources[:]) {
				from := sources[0]
				workers.Go(func() { attempt(from, port, &answers) })
				select {
				case <-tick.C:
				case <-ctx.Done():
				}
			}
		})
	}
	workers.Wait()
	return outcome
}

// portAnswers is what TCP has answered on one port so far.
type portAnswers struct {
	isRefused   atomic.Bool
	connections atomic.Int32
}

// greet returns a connection on which a listener has spoken in time, or nil. Its error is that of connecting.
func greet(ctx context.Context, source origin, to netip.AddrPort, limit time.Duration, answers *portAnswers) (*rpc.Conn, error) {
	dialer := net.Dialer{Control: hardened(source.boundTo)}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(source.addr, 0), to)
	if errors.Is(err, unix.ECONNREFUSED) {
		answers.isRefused.Store(true)
	}
	if err != nil {
		return nil, err
	}
	answers.connections.Add(1)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	listener, _ := rpc.Dial(ctx, conn, "the listener", rpc.DefaultMaxAnswer) // Whatever sends no hello is no listener.
	return listener, nil
}

// A control sets the options of a socket before it is bound.
type control = func(network, address string, raw syscall.RawConn) error

// hardened keeps a connection alive on the links that it is there to examine. Its segments are small enough
// for any path, and a lost segment is sent again without a growing pause. boundTo is as for [inet.SendBy].
func hardened(boundTo string) control {
	// Every IPv4 path must carry segments of this size.
	const smallestMSS = 536
	// Linear timeouts hold only for the first few tries of a short message. Linux 6.15 added a limit for all, and this is its lowest value.
	const longestPauseMS = 1000
	return func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { // The connection also works without these options.
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, smallestMSS)
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_THIN_LINEAR_TIMEOUTS, 1)
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_RTO_MAX_MS, longestPauseMS)
			inet.SendBy(int(fd), boundTo)
		})
	}
}

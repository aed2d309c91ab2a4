package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// DefaultPort is the listener's port, for TCP and UDP. Its RDMA connections come to the next port.
const DefaultPort = 9997

// The listener's limits.
const (
	// maxWaiting is for connections that have no check yet. Past it the oldest is closed, so idle ones keep nobody out.
	maxWaiting = 256
	// maxChecks is for the checks of all callers, and maxChecksOfOne for those of one address.
	maxChecks, maxChecksOfOne = 32, 8
	// connectionLimit and maxCalls are well above what one check needs.
	connectionLimit = 30 * time.Second
	maxCalls        = 10_000
	// acceptPause is the wait after a failed accept, as when the process has no descriptor to spare.
	acceptPause = 50 * time.Millisecond
)

var (
	errBusy    = errno.New(unix.EAGAIN, "it has as many checks under way as it takes: try again")
	errTooMany = errno.New(unix.EAGAIN, "that is more calls than one check may make")
)

// A Listener is the far end of the check of a link.
type Listener struct {
	reception agent.Reception
	tcp       net.Listener
	udp       *net.UDPConn
	port      uint16

	mu      sync.Mutex
	waiting []net.Conn
	// checks has the caller of each check that is under way.
	checks []netip.Addr
}

// Listen opens the ports. An invalid address means every address, of both families.
func Listen(ctx context.Context, prober *probe.Prober, addr netip.Addr, port uint16) (*Listener, error) {
	if err := prober.CheckPort(port); err != nil {
		return nil, err
	}
	local := fmt.Sprint(":", port)
	if addr.IsValid() {
		local = netip.AddrPortFrom(addr, port).String()
	}
	config := net.ListenConfig{Control: hardenControl}
	config.SetMultipathTCP(false)
	tcp, err := config.Listen(ctx, "tcp", local)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on TCP port %d: %w (--port sets this)", port, inet.Bare(err))
	}
	udp, err := (&net.ListenConfig{Control: sharePort}).ListenPacket(ctx, "udp", local)
	if err != nil {
		_ = tcp.Close()
		return nil, fmt.Errorf("cannot listen on UDP port %d: %w (--port sets this)", port, inet.Bare(err))
	}
	l := &Listener{reception: agent.NewReception(prober), tcp: tcp, port: port}
	l.udp, _ = udp.(*net.UDPConn)
	return l, nil
}

// sharePort lets the sockets of a listener's flows have its port. Only the same user can do that.
func sharePort(_, _ string, raw syscall.RawConn) (err error) {
	return cmp.Or(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }), err)
}

// Banner says where the listener listens.
func (l *Listener) Banner() string {
	return fmt.Sprintf("listening on port %d, TCP and UDP, and during a check on RDMA port %d", l.port, l.port+1)
}

// Serve answers until ctx ends, and then closes the ports. log is told of each check, from many goroutines.
func (l *Listener) Serve(ctx context.Context, log func(line string)) {
	var workers sync.WaitGroup
	defer workers.Wait()
	context.AfterFunc(ctx, func() { _ = l.tcp.Close() })
	defer func() { _ = l.udp.Close() }()
	workers.Go(func() { answerEchoes(l.udp) })
	for ctx.Err() == nil {
		conn, err := l.tcp.Accept()
		if err != nil {
			_ = timeout.Sleep(ctx, acceptPause)
			continue
		}
		l.admit(conn)
		workers.Go(func() { l.converse(ctx, conn, log) })
	}
}

func (l *Listener) admit(conn net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.waiting) == maxWaiting {
		_ = l.waiting[0].Close()
		l.waiting = slices.Delete(l.waiting, 0, 1)
	}
	l.waiting = append(l.waiting, conn)
}

// begin makes a check of a waiting connection, if there is room for one.
func (l *Listener) begin(conn net.Conn, from netip.Addr) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	own := 0
	for _, addr := range l.checks {
		if addr == from {
			own++
		}
	}
	if len(l.checks) == maxChecks || own == maxChecksOfOne {
		return false
	}
	l.waiting = slices.DeleteFunc(l.waiting, func(c net.Conn) bool { return c == conn })
	l.checks = append(l.checks, from)
	return true
}

func (l *Listener) end(conn net.Conn, from netip.Addr, hadCheck bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting = slices.DeleteFunc(l.waiting, func(c net.Conn) bool { return c == conn })
	if hadCheck {
		i := slices.Index(l.checks, from)
		l.checks = slices.Delete(l.checks, i, i+1)
	}
}

func (l *Listener) converse(ctx context.Context, conn net.Conn, log func(line string)) {
	ctx, cancel := context.WithTimeout(ctx, connectionLimit)
	defer cancel()
	from := inet.AddrPortOf(conn.RemoteAddr()).Addr()
	far := l.reception.Admit(agent.Stranger{
		At: inet.AddrPortOf(conn.LocalAddr()).Addr(), From: from, Port: l.port,
		OnLink: func(addr netip.Addr) { log(fmt.Sprintf("%v checks its link to %v", from, addr)) },
	})
	methods, calls, hasCheck := far.Methods(), 0, false
	// The server runs one call at a time, so the counts need no lock.
	handle := func(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error) {
		calls++
		hasCheck = hasCheck || l.begin(conn, from)
		switch {
		case !hasCheck:
			return nil, errBusy
		case calls > maxCalls:
			return nil, errTooMany
		}
		return methods.Call(ctx, method, request, limit)
	}
	_ = rpc.Server{Handler: rpc.CallerFunc(handle), MaxCalls: 1}.Serve(ctx, conn) // The caller's report has any failure.
	far.Close()
	l.end(conn, from, hasCheck)
}

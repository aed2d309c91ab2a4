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
	"github.com/krpingd/krpingd/internal/host"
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
	maxCalls        = 40_000
	// acceptPause is the wait after a failed accept, as when the process has no descriptor to spare.
	acceptPause = 50 * time.Millisecond
)

var (
	errBusy    = errno.New(unix.EAGAIN, "it has reached its limit of checks at one time: try again")
	errTooMany = errno.New(unix.EAGAIN, "that is more calls than one check may make")
)

// A Listener is the far end of the check of a link.
type Listener struct {
	reception agent.Reception
	// tcp has the socket for every interface, and then one for each NIC.
	tcp  []net.Listener
	addr netip.Addr
	udp  *net.UDPConn
	port uint16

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
	tcp, err := inet.Bind(ctx, func() (*net.TCPListener, error) { return listenTCP(ctx, local, hardened("")) })
	if err != nil {
		return nil, fmt.Errorf("cannot listen on TCP port %d: %w (--port sets this)", port, inet.Bare(err))
	}
	udp, err := (&net.ListenConfig{Control: sharePort}).ListenPacket(ctx, "udp", local)
	if err != nil {
		_ = tcp.Close()
		return nil, fmt.Errorf("cannot listen on UDP port %d: %w (--port sets this)", port, inet.Bare(err))
	}
	l := &Listener{reception: agent.NewReception(prober), tcp: []net.Listener{tcp}, addr: addr, port: port}
	l.udp, _ = udp.(*net.UDPConn)
	l.listenOnNICs(ctx, tcp, host.TakePorts(prober.Devices))
	return l, nil
}

func listenTCP(ctx context.Context, local string, options control) (*net.TCPListener, error) {
	config := net.ListenConfig{Control: options}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(ctx, "tcp", local)
	tcp, _ := listener.(*net.TCPListener)
	return tcp, err
}

// listenOnNICs makes a caller of a NIC's address get its answers through that NIC, as RDMA does. The routes alone may not
// lead there: the NIC may be in a VRF, or another NIC may have a better route. Where this fails, the first socket still answers.
func (l *Listener) listenOnNICs(ctx context.Context, first *net.TCPListener, s host.Snapshot) {
	// The first socket shares its port only from now on, so a second listener still finds the port taken.
	if raw, err := first.SyscallConn(); err != nil || sharePort("", "", raw) != nil {
		return
	}
	for _, e := range s.Endpoints(nil) {
		if e.ByLID || e.FollowsRoutes() || l.addr.IsValid() && !l.addr.IsUnspecified() && l.addr != e.Addr() {
			continue
		}
		bound := func(network, address string, raw syscall.RawConn) error {
			return cmp.Or(hardened(e.BoundTo())(network, address, raw), sharePort(network, address, raw))
		}
		if tcp, err := listenTCP(ctx, netip.AddrPortFrom(e.Addr(), l.port).String(), bound); err == nil {
			l.tcp = append(l.tcp, tcp)
		}
	}
}

// sharePort lets the sockets of a listener's flows have its port. Only the same user can do that.
func sharePort(_, _ string, raw syscall.RawConn) (err error) {
	return cmp.Or(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }), err)
}

// Banner says where the listener listens.
func (l *Listener) Banner() string {
	banner := fmt.Sprintf("listening on port %d, TCP and UDP, and during a check on RDMA port %d", l.port, l.port+1)
	switch {
	case l.addr.IsLoopback():
		return fmt.Sprintf("%s, only at the loopback address %v, which no other host can reach", banner, l.addr)
	case l.addr.IsValid() && !l.addr.IsUnspecified():
		return fmt.Sprintf("%s, only at %v", banner, l.addr)
	}
	return banner
}

// Serve answers until ctx ends, and then closes the ports. log is told of each check, from many goroutines.
func (l *Listener) Serve(ctx context.Context, log func(line string)) {
	var workers sync.WaitGroup
	defer workers.Wait()
	defer func() { _ = l.udp.Close() }()
	workers.Go(func() { answerEchoes(l.udp) })
	for _, tcp := range l.tcp {
		context.AfterFunc(ctx, func() { _ = tcp.Close() })
		workers.Go(func() {
			for ctx.Err() == nil {
				conn, err := tcp.Accept()
				if err != nil {
					_ = timeout.Sleep(ctx, acceptPause)
					continue
				}
				l.admit(conn)
				workers.Go(func() { l.converse(ctx, conn, log) })
			}
		})
	}
	<-ctx.Done()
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

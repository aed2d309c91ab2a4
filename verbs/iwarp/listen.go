package iwarp

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/listen"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/soft"
)

const (
	// requestLimit is how long a TCP connection has to send its MPA request.
	requestLimit = 10 * time.Second
	// backlog is how many requests may wait for Next. Past it they are refused.
	backlog = 4096
	// acceptPause gives a process that is out of descriptors time to close some.
	acceptPause = 50 * time.Millisecond
)

// A listener owns one goroutine that accepts, and one for each connection whose request is due.
type listener struct {
	seal.Provider
	device   *device
	tcp      *net.TCPListener
	addr     netip.AddrPort
	requests *provider.Backlog[*request]
	workers  sync.WaitGroup

	mu sync.Mutex
	// pending has the connections whose request is due, oldest first.
	pending []*net.TCPConn
}

// Listen leaves the TOS to each acceptance.
func (d *device) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	if listen.NewParams(options).Datagram {
		return nil, d.Info().Require(verbs.Datagrams)
	}
	local = soft.Unmapped(local)
	if !local.IsValid() {
		return nil, errno.New(unix.EINVAL, "there is no address to listen on")
	}
	network := "tcp4"
	if local.Addr().Is6() {
		network = "tcp6"
	}
	config := net.ListenConfig{KeepAliveConfig: keepAlive()}
	config.SetMultipathTCP(false)
	generic, err := inet.Bind(context.Background(), func() (net.Listener, error) {
		return config.Listen(context.Background(), network, local.String())
	})
	if err != nil {
		return nil, inet.ExplainZone(soft.SocketError(context.Background(), "cannot listen on "+local.String(), err), local.Addr())
	}
	tcp, _ := generic.(*net.TCPListener)
	l := &listener{
		device: d, tcp: tcp, requests: provider.NewBacklog[*request](context.Background(), backlog),
		addr: netip.AddrPortFrom(local.Addr(), inet.AddrPortOf(tcp.Addr()).Port()),
	}
	l.workers.Go(l.acceptAll)
	return l, nil
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) acceptAll() {
	var conn *net.TCPConn
	defer provider.Recover(func(cause error) {
		l.requests.Fail(cause)
		if conn != nil {
			_ = conn.Close()
		}
	})
	for {
		var err error
		conn, err = l.tcp.AcceptTCP()
		if err == nil {
			l.track(conn)
			accepted := conn
			l.workers.Go(func() { l.readRequest(accepted) })
			continue
		}
		select {
		case <-l.requests.Context().Done():
			return
		case <-time.After(acceptPause):
		}
	}
}

func (l *listener) track(conn *net.TCPConn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.pending) == l.device.config.MaxHandshakes {
		_ = l.pending[0].Close()
		l.pending = slices.Delete(l.pending, 0, 1)
	}
	l.pending = append(l.pending, conn)
}

// untrack reports whether conn was still tracked, and so is still open.
func (l *listener) untrack(conn *net.TCPConn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.pending, conn)
	if i >= 0 {
		l.pending = slices.Delete(l.pending, i, i+1)
	}
	return i >= 0
}

// readRequest queues a connection once it has sent a good request. Any other never reaches Next.
func (l *listener) readRequest(conn *net.TCPConn) {
	// Anyone can send a request, so a panic over one must not end the listener.
	defer provider.Recover(func(error) {
		_ = conn.Close()
		l.untrack(conn)
	})
	ctx, cancel := context.WithTimeout(l.requests.Context(), requestLimit)
	defer cancel()
	stop := interruptOn(ctx, conn)
	frame, err := readHandshake(conn, false)
	if tracked := l.untrack(conn); !stop() || !tracked || err != nil {
		_ = conn.Close()
		return
	}
	r := &request{device: l.device, conn: conn, frame: frame}
	if frame.Markers {
		_ = r.Reject(nil)
		return
	}
	if !l.requests.Offer(r) {
		_ = conn.Close()
	}
}

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	r, err := l.requests.Next(ctx)
	if err != nil {
		return nil, err
	}
	return r, nil
}

// Close drops waiting requests without a reply. To their initiators it is as if nobody had been
// listening, which, unlike a rejection, is worth another try.
func (l *listener) Close() error {
	waiting, err := l.requests.Close()
	if err != nil {
		return err
	}
	err = l.tcp.Close()
	l.workers.Wait()
	for _, r := range waiting {
		_ = r.conn.Close()
	}
	return err
}

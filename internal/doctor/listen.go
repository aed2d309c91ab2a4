package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/devices"
)

// The listener's limits.
const (
	// maxWaiting is for connections that have yet to ask. Past it the oldest is closed, so idle ones keep nobody out.
	maxWaiting = 256
	// maxSessions is for those that have asked, and maxSessionsOfOne for one address.
	maxSessions, maxSessionsOfOne = 32, 8
	sessionLimit                  = 30 * time.Second
	maxQuestions                  = 10_000
	// maxOpens keeps an asker from making and freeing QPs all the time.
	maxOpens = 8
)

var errBusy = errors.New("it has as many checks under way as it takes: try again")

// A Listener is the far end of the check of a link.
type Listener struct {
	set     *devices.Set
	tcp     net.Listener
	udp     *net.UDPConn
	port    uint16
	servers servers

	mu       sync.Mutex
	waiting  []net.Conn
	sessions []netip.Addr
}

// Listen opens the ports. An invalid address stands for all, of both families.
func Listen(ctx context.Context, set *devices.Set, addr netip.Addr, port uint16) (*Listener, error) {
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
	l := &Listener{set: set, tcp: tcp, port: port, servers: servers{running: make(map[serverKey]*server)}}
	l.udp, _ = udp.(*net.UDPConn)
	return l, nil
}

// serverPort is that of the krping servers. A listener with no port of its own has them pick theirs.
func (l *Listener) serverPort() uint16 {
	if l.port == 0 {
		return 0
	}
	return l.port + 1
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
		if err != nil { // as with no descriptor to spare
			_ = timeout.Sleep(ctx, 50*time.Millisecond)
			continue
		}
		l.admit(conn)
		workers.Go(func() {
			if bug := errno.Catch(func() error { l.converse(ctx, conn, log); return nil }); bug != nil {
				log(bug.Error())
			}
		})
	}
}

// ServeTo is Serve with its log as lines of text. A reader that has stalled loses some, and stalls no check.
// A reader that has left ends the listener.
func (l *Listener) ServeTo(ctx context.Context, out io.Writer) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	out = osutil.WatchReader(out, stop)
	_, _ = fmt.Fprintf(out, "listening on port %d, TCP and UDP, and during a check on RDMA port %d\n", l.port, l.serverPort())
	lines := make(chan string, 64)
	defer close(lines)
	go func() {
		for line := range lines {
			_, _ = fmt.Fprintln(out, line)
		}
	}()
	l.Serve(ctx, func(line string) {
		select {
		case lines <- line:
		default:
		}
	})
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

// begin ends the wait of a connection, and reports whether there is room for its session.
func (l *Listener) begin(conn net.Conn, from netip.Addr, hasAsked bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting = slices.DeleteFunc(l.waiting, func(c net.Conn) bool { return c == conn })
	own := 0
	for _, addr := range l.sessions {
		if addr == from {
			own++
		}
	}
	if !hasAsked || len(l.sessions) == maxSessions || own == maxSessionsOfOne {
		return false
	}
	l.sessions = append(l.sessions, from)
	return true
}

func (l *Listener) end(from netip.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.sessions, from)
	l.sessions = slices.Delete(l.sessions, i, i+1)
}

func (l *Listener) converse(ctx context.Context, conn net.Conn, log func(line string)) {
	ctx, cancel := context.WithTimeout(ctx, sessionLimit)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	from := inet.AddrPortOf(conn.RemoteAddr()).Addr()

	_, _ = io.WriteString(conn, greeting) // the read fails too
	q, err := readMessage[question](conn)
	if !l.begin(conn, from, err == nil) {
		refuse(conn, err)
		return
	}
	defer l.end(from)
	a := &agent{set: l.set, listener: l, askedAt: inet.AddrPortOf(conn.LocalAddr()).Addr(), askedFrom: from}
	defer a.close()
	for asked, opens := 0, 0; err == nil && asked < maxQuestions && opens <= maxOpens; asked++ {
		reply, failure := a.ask(ctx, q)
		if failure != nil {
			reply = answer{Error: failure.Error()}
		} else if q.Op == opDescribe {
			log(fmt.Sprintf("%v checks its link to %v", from, a.facts.Addr))
		}
		if q.Op == opOpen {
			opens++
		}
		if err = writeMessage(conn, reply); err == nil {
			q, err = readMessage[question](conn)
		}
	}
	if err != nil {
		refuse(conn, err)
	}
}

// refuse says why a session ends, where an asker can use that. why is nil if there is no room.
func refuse(conn net.Conn, why error) {
	if why == nil {
		why = errBusy
	}
	if errors.Is(why, errDamaged) || errors.Is(why, errBusy) {
		_ = writeMessage(conn, answer{Error: why.Error()}) // it is closed next
	}
}

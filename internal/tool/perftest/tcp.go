package perftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
)

// A tcpTransport is the usual side channel.
type tcpTransport struct {
	conn    *net.TCPConn
	sending sync.Mutex
	buffer  [wire.MaxFrame]byte
}

func newTCPChannel(conn *net.TCPConn) *channel {
	inet.NoticeDeadPeer(conn)
	return newChannel(&tcpTransport{conn: conn}, inet.AddrPortOf(conn.LocalAddr()), inet.AddrPortOf(conn.RemoteAddr()))
}

func (t *tcpTransport) send(ctx context.Context, message []byte) error {
	t.sending.Lock()
	defer t.sending.Unlock()
	defer context.AfterFunc(ctx, func() { _ = t.conn.SetWriteDeadline(time.Now()) })()
	_ = t.conn.SetWriteDeadline(time.Time{})
	_, err := t.conn.Write(message)
	return explainTCP(ctx, err)
}

func (t *tcpTransport) receive(ctx context.Context) ([]byte, error) {
	defer context.AfterFunc(ctx, func() { _ = t.conn.SetReadDeadline(time.Now()) })()
	n, err := t.conn.Read(t.buffer[:])
	return t.buffer[:n], explainTCP(ctx, err)
}

func (t *tcpTransport) close() error { return t.conn.Close() }

func explainTCP(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		return errPeerLeft
	}
	return fmt.Errorf("the peer's host stopped answering on the side channel: %w", inet.Bare(err))
}

func dialTCP(ctx context.Context, source netip.Addr, remote netip.AddrPort) (*channel, error) {
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		inet.ShareSourcePort(raw)
		return nil
	}}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(source, 0), remote)
	if err != nil {
		if deadline, has := ctx.Deadline(); has && !time.Now().Before(deadline) {
			<-ctx.Done() // the socket has the same deadline, and its timer may fire first
		}
		return nil, fmt.Errorf("cannot connect to TCP port %d of %v: %w", remote.Port(), remote.Addr(),
			cmp.Or(context.Cause(ctx), errno.NormalizeUnreachable(inet.ExplainZone(inet.Bare(err), remote.Addr()))))
	}
	return newTCPChannel(conn), nil
}

// A tcpListener takes callers by TCP.
type tcpListener struct {
	listener *net.TCPListener
	giveBack func()
}

func (j *job) listenTCP(local netip.AddrPort) (*tcpListener, error) {
	giveBack, err := j.Guard.TakePort(local.Port(), j.session)
	if err != nil {
		return nil, err
	}
	network := "tcp" // which on :: takes IPv4 too
	if local.Addr().Is4() {
		network = "tcp4"
	}
	listener, err := inet.Bind(context.Background(), func() (*net.TCPListener, error) {
		return net.ListenTCP(network, net.TCPAddrFromAddrPort(local))
	})
	if err != nil {
		giveBack()
		return nil, fmt.Errorf("cannot listen on TCP port %d of %v (-p sets it): %w", local.Port(), local.Addr(), inet.Bare(err))
	}
	return &tcpListener{listener, giveBack}, nil
}

func (l *tcpListener) addr() netip.AddrPort { return inet.AddrPortOf(l.listener.Addr()) }

func (l *tcpListener) next(ctx context.Context) (caller, error) {
	defer context.AfterFunc(ctx, func() { _ = l.listener.SetDeadline(time.Now()) })()
	for {
		conn, err := l.listener.AcceptTCP()
		if err == nil {
			return caller{conn: conn}, nil
		}
		if err := timeout.Sleep(ctx, 50*time.Millisecond); err != nil { // or else the process is out of descriptors
			return caller{}, err
		}
	}
}

func (l *tcpListener) close() {
	_ = l.listener.Close() // perhaps for the second time
	l.giveBack()
}

package dtest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
)

// The side channel is plain TCP, on which the server says where to make the RDMA connection.
const (
	sidePort        = 15828
	announcementLen = 128
	// krpingdMark ends a krpingd server's announcement, where the real one has leftover memory. It
	// promises a byte once the receives for the pings are posted.
	krpingdMark = "KRPD"
	// realPause is how long the real ends sleep in the place of that byte.
	realPause = time.Second
)

type announcement struct {
	// addr is not valid if the server has no IPv4 address to give.
	addr        netip.Addr
	provider    string
	fromKrpingd bool
}

// The address is its four bytes read as a little-endian number.
var announcementForm = regexp.MustCompile(`^[[:xdigit:]]{4}:[[:xdigit:]]{8}:[[:xdigit:]]{8}:([[:xdigit:]]{8}):([^\x00]*)\x00`)

func (a announcement) encode() []byte {
	var number uint32
	if a.addr.Is4() {
		number = binary.LittleEndian.Uint32(a.addr.AsSlice())
	}
	message := make([]byte, announcementLen)
	copy(message, fmt.Sprintf("0000:00000000:00000000:%08x:%s", number, a.provider[:min(len(a.provider), 63)]))
	copy(message[announcementLen-len(krpingdMark):], krpingdMark)
	return message
}

func decodeAnnouncement(message []byte) (a announcement, err error) {
	fields := announcementForm.FindSubmatch(message)
	if fields == nil {
		return a, errno.Errorf(unix.EPROTO, "what listens at port %d is no dtest server: it said %.40q", sidePort, message)
	}
	if number, _ := strconv.ParseUint(string(fields[1]), 16, 32); number != 0 {
		a.addr, _ = netip.AddrFromSlice(binary.LittleEndian.AppendUint32(nil, uint32(number)))
	}
	a.provider, a.fromKrpingd = string(fields[2]), bytes.HasSuffix(message, []byte(krpingdMark))
	return a, nil
}

// A sideServer is the server's end. It answers until the RDMA connection comes, so that a port
// scan does not use the server up.
type sideServer struct {
	listener *net.TCPListener
	running  sync.WaitGroup
	// conns is the latest few. Only one goroutine has it at a time.
	conns []*net.TCPConn
	// failure is set if the answering has ended in a panic.
	failure error
}

func listenSideChannel(addr netip.Addr) (*sideServer, error) {
	local := &net.TCPAddr{IP: addr.AsSlice(), Port: sidePort}
	listener, err := inet.Bind(context.Background(), func() (*net.TCPListener, error) { return net.ListenTCP("tcp", local) })
	if err != nil {
		return nil, fmt.Errorf("cannot listen for the side channel on %v: %w", local, inet.Bare(err))
	}
	return &sideServer{listener: listener}, nil
}

func localAddr(conn *net.TCPConn) netip.Addr {
	local, _ := conn.LocalAddr().(*net.TCPAddr)
	return local.AddrPort().Addr().Unmap()
}

// awaitConn returns the address at which the first caller has reached this machine.
func (s *sideServer) awaitConn(ctx context.Context) (netip.Addr, error) {
	defer context.AfterFunc(ctx, func() { _ = s.listener.Close() })()
	conn, err := s.listener.AcceptTCP()
	if err != nil {
		return netip.Addr{}, cmp.Or(context.Cause(ctx), err)
	}
	s.conns = append(s.conns, conn)
	return localAddr(conn), nil
}

// start answers each caller. So few bytes always fit in a new socket, and a caller that has left
// needs none.
func (s *sideServer) start(announce func(reached netip.Addr) announcement) {
	for _, conn := range s.conns {
		_, _ = conn.Write(announce(localAddr(conn)).encode())
	}
	s.running.Go(func() { s.failure = errno.Catch(func() error { return s.answerAll(announce) }) })
}

func (s *sideServer) answerAll(announce func(reached netip.Addr) announcement) error {
	for {
		conn, err := s.listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return nil
		} else if err != nil {
			time.Sleep(50 * time.Millisecond) // the process is out of descriptors
			continue
		}
		_, _ = conn.Write(announce(localAddr(conn)).encode())
		s.conns = append(s.conns, conn)
		if len(s.conns) > 16 {
			_ = s.conns[0].Close()
			s.conns = s.conns[1:]
		}
	}
}

// stop frees the port.
func (s *sideServer) stop() {
	_ = s.listener.Close() // perhaps for the second time
	s.running.Wait()
}

// sayReady is called after stop.
func (s *sideServer) sayReady() {
	for _, conn := range s.conns {
		_, _ = conn.Write([]byte{1})
	}
}

func (s *sideServer) close() error {
	s.stop()
	for _, conn := range s.conns {
		_ = conn.Close()
	}
	return s.failure
}

// A sideChannel is the client's end.
type sideChannel struct {
	conn    *net.TCPConn
	reached netip.Addr
	announcement
}

func (t *test) dialSideChannel(addrs []netip.Addr) (*sideChannel, error) {
	w, side := t.watch, new(sideChannel)
	defer w.Disarm()
	if err := t.RetryRefusedAt(w, addrs, func(host netip.Addr, limit time.Duration) (refused bool, err error) {
		w.Arm()
		remote := netip.AddrPortFrom(host, sidePort)
		side.reached = host
		dialer := net.Dialer{Timeout: limit, Control: func(_, _ string, raw syscall.RawConn) error {
			inet.ShareSourcePort(raw)
			return nil
		}}
		if side.conn, err = dialer.DialTCP(w, "tcp", netip.AddrPort{}, remote); err != nil {
			err = fmt.Errorf("cannot connect to %v: %w", remote, cmp.Or(context.Cause(w), errno.NormalizeUnreachable(inet.ExplainZone(inet.Bare(err), host))))
		}
		return errors.Is(err, unix.ECONNREFUSED), err
	}); err != nil {
		return nil, err
	}
	t.scope.Add(side.conn.Close)
	message := make([]byte, announcementLen)
	w.Arm()
	err := side.read(w, message)
	if err == nil {
		side.announcement, err = decodeAnnouncement(message)
	}
	return side, err
}

func (s *sideChannel) read(ctx context.Context, into []byte) error {
	defer context.AfterFunc(ctx, func() { _ = s.conn.SetReadDeadline(time.Now()) })()
	if _, err := io.ReadFull(s.conn, into); err != nil {
		return fmt.Errorf("waiting for the server on the side channel: %w", cmp.Or(context.Cause(ctx), errno.New(unix.ECONNRESET, "the server closed it")))
	}
	return nil
}

// awaitReady returns once the server has posted its receives for the pings.
func (t *test) awaitReady() error {
	if !t.side.fromKrpingd {
		return timeout.Sleep(t.watch, realPause)
	}
	t.watch.Arm()
	defer t.watch.Disarm()
	return t.side.read(t.watch, make([]byte, 1))
}

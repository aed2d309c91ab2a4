package iwarp

import (
	"net"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestNoFPDUIsLargerThanASegment(t *testing.T) {
	const size, taggedOverhead = 5000, 2 + 14 + 4
	for _, mss := range []int{88, 300, 536, 1000} {
		s := newSubjectOf(t, Config{}, size)
		l := s.listen()
		dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) { testenv.Must(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, mss)) })
		}}
		conn, err := dialer.DialContext(s.ctx, "tcp", l.Addr().String())
		tcp, _ := conn.(*net.TCPConn)
		p := newRawPeer(t, tcp, err)
		p.write(usualRequest().Append(nil))
		request, err := l.Next(s.ctx)
		testenv.Must(t, err)
		_, err = request.Accept(s.ctx, s.qp, verbs.ConnParams{})
		testenv.Must(t, err)
		p.handshake(true)
		p.send(s.writeAt(0), nil) // a responder does not speak first

		// Timestamps, if they are on, take some of what was announced.
		raw, err := tcp.SyscallConn()
		testenv.Must(t, err)
		segment := 0
		testenv.Must(t, raw.Control(func(fd uintptr) { segment, err = unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG) }))
		testenv.Must(t, err)

		s.post(verbs.SendRequest{Op: verbs.OpWrite, Local: s.first(size)}, verbs.SendRequest{Op: verbs.OpWrite, Local: s.first(copyLimit)})
		for left := size + copyLimit; left > 0; {
			_, payload := p.frame()
			if fpdu := (taggedOverhead + len(payload) + 3) &^ 3; fpdu > segment {
				t.Fatalf("an FPDU has %d bytes and a segment %d", fpdu, segment)
			}
			left -= len(payload)
		}
	}
}

package iwarp

import (
	"net"
	"net/netip"
	"testing"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

const flowPort = 65001

func listenRaw(t *testing.T, at netip.AddrPort) *net.TCPListener {
	l, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(at))
	testenv.Must(t, err)
	testenv.CloseLater(t, l)
	return l
}

// connectFromFlowPort connects a QP from the listener's own address, and checks that its path has the port that the listener sees.
func connectFromFlowPort(t *testing.T, l *net.TCPListener) (*subject, *rawPeer, verbs.Path) {
	t.Helper()
	s, to := newSubjectOf(t, Config{}, 1), inet.AddrPortOf(l.Addr())
	var info verbs.ConnInfo
	result := make(chan error, 1)
	go func() {
		var err error
		params := verbs.ConnParams{SourcePort: flowPort, TOS: new(uint8(0x6a))}
		info, err = s.qp.Connect(s.ctx, verbs.Route{Source: to.Addr(), Remote: to}, params)
		result <- err
	}()
	conn, err := l.AcceptTCP()
	p := newRawPeer(t, conn, err)
	p.handshake(false)
	reply := usualReply()
	p.write(reply.Append(nil))
	testenv.Must(t, <-result)
	testenv.Equal(t, "the source port on the wire", inet.AddrPortOf(conn.RemoteAddr()).Port(), info.Path.SourcePort)
	return s, p, info.Path
}

func TestASourcePortCanBeRepeatedAtOnce(t *testing.T) {
	l := listenRaw(t, netip.AddrPortFrom(testenv.NeedRoCEAddr(t), 0))
	for range 3 {
		s, p, path := connectFromFlowPort(t, l)
		testenv.Equal(t, "the path, with no ECN bits", path, verbs.Path{Port: 1, SourcePort: flowPort, TOS: 0x68, HasTOS: true})
		s.qp.Disconnect() // The end that closes first is left in TIME_WAIT.
		p.expectEOF()
		testenv.Must(t, p.conn.Close())
	}
}

func TestASourcePortThatIsTakenIsNotClaimed(t *testing.T) {
	for name, take := range map[string]func(*testing.T, *net.TCPListener){
		"ByAListener": func(t *testing.T, l *net.TCPListener) {
			listenRaw(t, netip.AddrPortFrom(inet.AddrPortOf(l.Addr()).Addr(), flowPort))
		},
		"ByAConnectionToTheSameServer": func(t *testing.T, l *net.TCPListener) { connectFromFlowPort(t, l) },
	} {
		t.Run(name, func(t *testing.T) {
			l := listenRaw(t, netip.AddrPortFrom(testenv.NeedRoCEAddr(t), 0))
			take(t, l)
			if _, _, path := connectFromFlowPort(t, l); path.SourcePort == flowPort {
				t.Fatal("the connection has a port that is taken")
			}
		})
	}
}

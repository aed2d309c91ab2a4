package roce

import (
	"net"
	"net/netip"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// flowOf connects a QP to the peer, checks that its path describes the packet that the peer then gets, and returns the path.
func (s *scene) flowOf(params verbs.ConnParams) verbs.Path {
	s.Helper()
	q, cq := s.newQP()
	var info verbs.ConnInfo
	result := make(chan error, 1)
	go func() {
		var err error
		info, err = q.Connect(s.ctx, verbs.Route{Source: s.ours, Remote: netip.AddrPortFrom(s.theirs, 1)}, params)
		result <- err
	}()
	asked := s.awaitMessage(wire.REQ)
	s.tell(wire.Message{Attribute: wire.REP, LocalID: rawID, RemoteID: asked.LocalID, QPN: rawQPN, IRD: 1})
	testenv.Must(s, <-result)
	s.postSend(q)
	send, _ := s.await(wire.SendOnly)
	testenv.Equal(s, "the source port on the wire", s.sourcePort, info.Path.SourcePort)
	testenv.Equal(s, "the type of service on the wire", s.tos, info.Path.TOS)
	s.write(s.packet(wire.Header{Opcode: wire.Acknowledge, QPN: asked.QPN, PSN: send.PSN, Syndrome: wire.ACK}))
	testenv.Equal(s, "the status", s.status(cq), verbs.Success)
	return info.Path
}

const flowPort = 65001

func TestConnectionsShareTheSourcePortThatTheyAskFor(t *testing.T) {
	s := newScene(t, Config{})
	for _, peer := range []*scene{s, s.withNewPeer()} {
		path := peer.flowOf(verbs.ConnParams{SourcePort: flowPort, TOS: new(uint8(0x6a))})
		testenv.Equal(t, "the source port", path.SourcePort, flowPort)
		testenv.Equal(t, "the type of service", path.TOS, 0x6a)
	}
}

func TestASourcePortThatIsTakenIsNotClaimed(t *testing.T) {
	s := newScene(t, Config{})
	other, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(s.ours, flowPort)))
	testenv.Must(t, err)
	testenv.CloseLater(t, other)
	if path := s.flowOf(verbs.ConnParams{SourcePort: flowPort}); path.SourcePort == flowPort || path.SourcePort == wire.Port {
		t.Fatalf("the connection sends from port %d, and not from a free port", path.SourcePort)
	}
}

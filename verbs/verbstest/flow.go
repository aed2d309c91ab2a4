package verbstest

import (
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func flowCases() []testCase {
	return []testCase{
		{name: "SourcePortRepeats", run: sourcePortRepeats},
		{name: "SourcePortTooLow", run: sourcePortTooLow},
		{name: "TrafficClass", run: trafficClass},
		{name: "FlowByHand", needs: verbs.ManualConnect, run: flowByHand},
	}
}

// unusedPort returns a port above the range from which Linux gives ports to other programs' sockets.
func unusedPort() uint16 { return 61000 + rand.N[uint16](4000) }

// paths connects a new pair through listener, exchanges a message each way, and returns the ends with their paths.
func (s *suite) paths(listener verbs.Listener, asked, answered verbs.ConnParams) (ends [2]*end, active, passive verbs.Path) {
	ends = [2]*end{s.newEnd(), s.newEnd()}
	result := ends[0].startConnect(listener.Addr(), asked)
	accepted, err := s.next(listener).Accept(s.ctx, ends[1].qp, answered)
	s.must(err)
	connected := <-result
	s.must(connected.err)
	ends[0].tell(ends[1])
	ends[1].tell(ends[0])
	return ends, connected.info.Path, accepted.Path
}

// hasPort checks that a device which chooses flows reports the port that was asked for, and that no other device does.
func (s *suite) hasPort(path verbs.Path, port uint16) {
	s.Helper()
	if (path.SourcePort == port) != s.ChoosesFlows {
		s.Fatalf("asked for source port %d and got %d, on a device with ChoosesFlows=%v", port, path.SourcePort, s.ChoosesFlows)
	}
}

// The end that disconnects first is left in TCP's TIME_WAIT, so each end has a turn.
func sourcePortRepeats(s *suite) {
	listener, params := s.listen(), verbs.ConnParams{SourcePort: unusedPort()}
	for round := range 4 {
		ends, active, passive := s.paths(listener, params, verbs.ConnParams{})
		s.hasPort(active, params.SourcePort)
		if s.info.Transport == verbs.IWARP && passive.SourcePort != 0 {
			testenv.Equal(s, "the source port of the accepting end", passive.SourcePort, listener.Addr().Port())
		}
		ends[round%2].qp.Disconnect()
		testenv.Fails(s, ends[1-round%2].ended(), verbs.ErrPeerDisconnected)
	}
}

func sourcePortTooLow(s *suite) {
	refused := <-s.newEnd().startConnect(s.listen().Addr(), verbs.ConnParams{SourcePort: verbs.FirstFlowPort - 1})
	testenv.Fails(s, refused.err, unix.EINVAL, "source port")
}

// hasTOS checks the type of service of a path. Every RoCE device must know it, and so must a device that chooses flows.
func (s *suite) hasTOS(path verbs.Path, want uint8) {
	s.Helper()
	if !path.HasTOS && s.info.Transport != verbs.RoCE && !s.ChoosesFlows {
		want = 0
	} else {
		testenv.Equal(s, "knowing the type of service", path.HasTOS, true)
	}
	testenv.Equal(s, "the type of service", path.TOS, want)
}

func trafficClass(s *suite) {
	asked, answered := uint8(26<<2), uint8(10<<2)
	listener, err := s.Device.Listen(netip.AddrPortFrom(s.Addr, 0), verbs.ListenWithTOS(&answered))
	s.must(err)
	testenv.CloseLater(s, listener)
	_, active, passive := s.paths(listener, verbs.ConnParams{TOS: &asked}, verbs.ConnParams{TOS: &answered})
	s.hasTOS(active, asked)
	s.hasTOS(passive, answered)
}

func flowByHand(s *suite) {
	a, b := s.newEnd(), s.newEnd()
	atA, atB := a.prepare(), b.prepare()
	params := verbs.ConnParams{MTU: smallMTU, SourcePort: unusedPort(), TOS: new(uint8(26 << 2))}
	info, err := a.qp.ConnectTo(atB, params)
	s.must(err)
	b.connectTo(atA)
	a.tell(b)
	s.hasPort(info.Path, params.SourcePort)
	s.hasTOS(info.Path, *params.TOS)
}

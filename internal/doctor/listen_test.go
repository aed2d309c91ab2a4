package doctor

import (
	"context"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func newProber() *probe.Prober {
	return probe.New(devices.NewSet("", 0), guard.New(math.MaxInt64, 1000), false)
}

func startListener(t *testing.T, changes ...func(*Listener)) netip.AddrPort {
	addr := testenv.NeedRoCEAddr(t)
	ctx, stop := context.WithCancel(t.Context())
	l, err := Listen(ctx, newProber(), addr, DefaultPort)
	testenv.Must(t, err)
	for _, change := range changes {
		change(l)
	}
	var serving sync.WaitGroup
	serving.Go(func() { l.Serve(ctx, func(string) {}) })
	t.Cleanup(func() {
		stop()
		serving.Wait()
	})
	return netip.AddrPortFrom(addr, DefaultPort)
}

var loopback = netip.MustParseAddr("127.0.0.1")

func connect(t *testing.T, to netip.AddrPort) net.Conn {
	conn, err := new(net.Dialer).DialTCP(t.Context(), "tcp", netip.AddrPortFrom(loopback, 0), to)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func checkLink(t *testing.T, device string, at netip.AddrPort) *Report {
	near := agent.New(newProber())
	defer near.Close()
	report, err := Link(testenv.Context(t), near.Methods(), nil, Target{Addr: at.Addr(), Device: device})
	testenv.Must(t, err)
	return report
}

func mustPass(t *testing.T, device string, at netip.AddrPort) {
	report := checkLink(t, device, at)
	testenv.Equal(t, report.String(), report.Verdict, finding.Passed)
	testenv.Contains(t, report.String(), "device "+device, "plain IP: 64 of 64 flows", "validated pings")
}

func TestALinkDoesNotPassInSoftwareThatWasNotNamed(t *testing.T) {
	report := checkLink(t, "", startListener(t))
	testenv.Equal(t, report.String(), report.Verdict, finding.Failed)
	testenv.Equal(t, "having run a ping", strings.Contains(report.String(), "validated pings"), false)
}

func TestListenerSurvivesGarbageAndAFlood(t *testing.T) {
	at, random := startListener(t), rand.NewChaCha8([32]byte{})
	udp, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(at))
	testenv.Must(t, err)
	testenv.CloseLater(t, udp)
	oldest := connect(t, at)
	for i := range 2 * maxWaiting {
		connect(t, at) // and stays idle
		garbage := make([]byte, i+8)
		_, _ = random.Read(garbage)
		_, _ = connect(t, at).Write(append([]byte(rpc.Marker[:i%2*len(rpc.Marker)]), garbage...))
		_, _ = udp.Write(garbage)
	}
	_, err = io.Copy(io.Discard, oldest) // It returns once the listener has closed the connection.
	testenv.Must(t, err)
	testenv.Eventually(t, "an echo", func() bool { return echoes(t.Context(), loopback, at) })
	mustPass(t, "iwarp0", at)
	mustPass(t, "roce0", at)
}

// A stallingListener leaves its first connections unanswered, as TCP does under heavy loss.
type stallingListener struct {
	net.Listener
	stalls int
}

func (l *stallingListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil || l.stalls == 0 {
			return conn, err
		}
		l.stalls--
		_, _ = io.Copy(io.Discard, conn)
		_ = conn.Close()
	}
}

func TestListenerThatStallsTwiceIsFound(t *testing.T) {
	mustPass(t, "iwarp0", startListener(t, func(l *Listener) { l.tcp[0] = &stallingListener{Listener: l.tcp[0], stalls: 2} }))
}

func TestListenerLimitsOneCaller(t *testing.T) {
	at := startListener(t)
	openLink := func() error {
		conn, err := rpc.Dial(t.Context(), connect(t, at), "the listener", rpc.DefaultMaxAnswer)
		testenv.Must(t, err)
		_, err = agent.OpenLink.Call(t.Context(), conn, agent.LinkRequest{Addr: at.Addr(), Peer: loopback}, testenv.Patience)
		return err
	}
	for range maxChecksOfOne {
		testenv.Must(t, openLink())
	}
	testenv.Fails(t, openLink(), unix.EAGAIN, errBusy.Error())
	mustPass(t, "iwarp0", at) // That check comes from another address.
}

func TestTwoMembersOfAClusterAreCheckedWithNoListener(t *testing.T) {
	var members [2]Member
	for i := range members {
		a := agent.New(newProber())
		t.Cleanup(a.Close)
		own := netip.PrefixFrom(netip.AddrFrom4([4]byte{127, 0, 0, byte(1 + i)}), 8)
		members[i] = Member{Agent: a.Methods(), Name: fmt.Sprint("node", i), Endpoint: host.Endpoint{
			Addrs: []netip.Prefix{own}, MTU: 9000, Kind: host.Software, Device: "iwarp0", Transport: verbs.IWARP,
		}}
	}
	counts, err := Survey(testenv.Context(t), members[0], members[1], 0, SurveyPlan{Flows: 100, Packets: 1000})
	testenv.Must(t, err)
	want := Surveyed{Flows: 100, Sent: 1000, IsPlainIP: true}
	testenv.Equal(t, "the survey", counts, [2]Surveyed{want, want})
	report, err := Between(testenv.Context(t), members[0], members[1], 0, host.Class{})
	testenv.Must(t, err)
	testenv.Contains(t, report.String(), "node0: 127.0.0.1", "node1: 127.0.0.2", "validated pings", "\npassed")

	lost := &rpc.LostError{Server: "node1"}
	members[1].Agent = rpc.CallerFunc(func(context.Context, string, []byte, time.Duration) ([]byte, error) { return nil, lost })
	_, err = Between(testenv.Context(t), members[0], members[1], 0, host.Class{})
	testenv.Fails(t, err, lost)
}

// Under heavy loss, a connection can be made and then stall before the listener's hello.
func TestAListenerIsFoundAlthoughSeveralConnectionsStaySilent(t *testing.T) {
	const silent = 5
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(loopback, 0)))
	testenv.Must(t, err)
	var serving sync.WaitGroup
	defer serving.Wait()
	defer func() { _ = listener.Close() }()
	serving.Go(func() {
		for count := 0; ; count++ {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			serving.Go(func() {
				defer func() { _ = conn.Close() }()
				if count < silent {
					_, _ = io.Copy(io.Discard, conn) // It ends when the caller gives up.
				} else {
					_ = rpc.Server{}.Serve(t.Context(), conn) // It ends when the caller leaves.
				}
			})
		}
	})
	patient := effort{limit: testenv.Patience, connections: laterDial().connections}
	found := dial(t.Context(), origin{}, loopback, []uint16{netip.MustParseAddrPort(listener.Addr().String()).Port()}, patient)
	if found.conn == nil {
		t.Fatal("no listener was found")
	}
	found.conn.Close()
}

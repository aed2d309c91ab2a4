package doctor

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/testenv"
)

func startListener(t *testing.T, changes ...func(*Listener)) netip.AddrPort {
	addr := testenv.NeedRoCEAddr(t)
	ctx, stop := context.WithCancel(t.Context())
	l, err := Listen(ctx, devices.NewSet("", 0), addr, DefaultPort)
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

func connect(t *testing.T, to netip.AddrPort) *remoteAgent {
	conn, err := new(net.Dialer).DialTCP(t.Context(), "tcp", netip.AddrPortFrom(loopback, 0), to)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = io.ReadFull(conn, make([]byte, len(greeting)))
	testenv.Must(t, err)
	return &remoteAgent{conn: conn}
}

func mustPass(t *testing.T, device string, at netip.AddrPort) {
	report, err := Link(testenv.Context(t), devices.NewSet(device, 0), Target{Addr: at.Addr()})
	testenv.Must(t, err)
	testenv.Equal(t, report.String(), report.Verdict, Passed)
	testenv.Contains(t, report.String(), "device "+device, "plain IP: 64 of 64 flows", "validated pings")
}

func TestALinkDoesNotPassInSoftwareThatWasNotNamed(t *testing.T) {
	report, err := Link(testenv.Context(t), devices.NewSet("", 0), Target{Addr: startListener(t).Addr()})
	testenv.Must(t, err)
	testenv.Equal(t, report.String(), report.Verdict, Failed)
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
		binary.BigEndian.PutUint32(garbage, uint32(i<<(i%3*8)))
		_, _ = connect(t, at).conn.Write(garbage)
		_, _ = udp.Write(garbage)
	}
	_, err = oldest.conn.Read(make([]byte, 1))
	testenv.Fails(t, err, io.EOF)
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
	mustPass(t, "iwarp0", startListener(t, func(l *Listener) { l.tcp = &stallingListener{Listener: l.tcp, stalls: 2} }))
}

func TestListenerLimitsOneAsker(t *testing.T) {
	at := startListener(t)
	hello := question{Op: opDescribe, Addr: at.Addr(), Peer: loopback}
	for range maxSessionsOfOne {
		_, err := connect(t, at).ask(t.Context(), hello)
		testenv.Must(t, err)
	}
	_, err := connect(t, at).ask(t.Context(), hello)
	testenv.Contains(t, err.Error(), errBusy.Error())
	mustPass(t, "iwarp0", at) // from another address
}

func TestListenerSendsOnlyToWhoeverAsks(t *testing.T) {
	at, other := startListener(t), netip.MustParseAddr("127.0.0.2")
	far := connect(t, at)
	for _, q := range []question{{Op: opDescribe, Addr: at.Addr(), Peer: other, Software: "roce0"}, {Op: opOpen, Medium: plainIP, Largest: smallSize}, {Op: opJoin}} {
		_, err := far.ask(t.Context(), q)
		testenv.Must(t, err)
	}
	for _, q := range []question{{Op: opExchange, Burst: burst{Flows: 1, Count: 1, Size: smallSize}}, {Op: opOpen, Medium: rdma, Largest: 256}, {Op: opServe}} {
		_, err := far.ask(t.Context(), q)
		testenv.Contains(t, err.Error(), errNotAsker.Error())
	}
}

func TestServerTakesOnlyItsAsker(t *testing.T) {
	at := startListener(t)
	far := connect(t, at)
	_, err := far.ask(t.Context(), question{Op: opDescribe, Addr: at.Addr(), Peer: loopback, Software: "iwarp0"})
	testenv.Must(t, err)
	a, err := far.ask(t.Context(), question{Op: opServe})
	testenv.Must(t, err)
	for source, want := range map[netip.Addr]error{loopback: nil, loopback.Next(): unix.ECONNREFUSED} {
		p := pinger{device: devices.NewSet("", 0).Software[0], source: source, addr: at.Addr(), port: a.Port}
		round, err := p.run(t.Context(), p.ping(pingSize, 0, "count=1"))
		testenv.Must(t, err)
		testenv.Equal(t, source.String(), errors.Is(round[0].err, want), true)
	}
}

func FuzzMessage(f *testing.F) {
	var seed bytes.Buffer
	testenv.Must(f, writeMessage(&seed, question{Op: opExchange, Burst: burst{Flows: 1, Count: 1}}))
	f.Add(seed.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		q, err := readMessage[question](bytes.NewReader(data))
		if err != nil {
			return
		}
		var again bytes.Buffer
		testenv.Must(t, writeMessage(&again, q))
		same, err := readMessage[question](&again)
		testenv.Must(t, err)
		testenv.Equal(t, "the question", same, q)
	})
}

// FuzzQuestions gets past the CRC. The agent's flows lead nowhere.
func FuzzQuestions(f *testing.F) {
	f.Add([]byte(`[{"Op":"exchange","Train":1,"Burst":{"Flows":5,"First":7,"Count":8,"Size":128,"Large":4096}},{"Op":"join"},{"Op":"serve"}]`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var questions []question
		_ = json.Unmarshal(data, &questions)
		sink := &modelFlows{random: rand.New(rand.NewPCG(0, 0)), peer: new(modelFlows)}
		a := &agent{peer: loopback, flows: sink, isJoined: true, largest: 4096}
		defer a.close()
		for _, q := range questions {
			before := len(sink.peer.inbox)
			if q.Op != opOpen {
				_, _ = a.ask(t.Context(), q)
			}
			if sent := len(sink.peer.inbox) - before; sent > flowCount*flowDepth/2 {
				t.Fatalf("%+v drew %d packets", q, sent)
			}
		}
	})
}

// FuzzAnswer is for an asker whose listener lies.
func FuzzAnswer(f *testing.F) {
	f.Add([]byte(`{"Facts":{"Host":{"Name":"b","Subnets":[{"Members":[{}]}],"Devices":[{"Ports":[{"State":"down"}]}]}},"Route":{"Detour":"eth1","MTU":1}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var a answer
		_ = json.Unmarshal(data, &a)
		o := healthyEnds()
		o.there, o.routes[back] = &a.Facts, a.Route
		report := o.diagnose()
		testenv.Equal(t, "lines", bytes.Count([]byte(report.String()), []byte("\n")), len(report.Checks)+3*len(report.Findings)+2)
		_, err := json.Marshal(report)
		testenv.Must(t, err)
	})
}

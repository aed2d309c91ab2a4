package agent

import (
	"context"
	"encoding/json"
	"math"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/krping"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var loopback = netip.MustParseAddr("127.0.0.1")

func newProber(isGuest bool) *probe.Prober {
	return probe.New(devices.NewSet("", 0), guard.New(math.MaxInt64, 100), isGuest)
}

func methodsOf(t testing.TB, a *Agent) rpc.Mux {
	t.Cleanup(a.Close)
	return a.Methods()
}

func forStranger(t testing.TB) rpc.Mux {
	return methodsOf(t, NewReception(newProber(false)).Admit(Stranger{At: loopback, From: loopback, OnLink: func(netip.Addr) {}}))
}

func try[Request, Answer any](t *testing.T, to rpc.Mux, method rpc.Method[Request, Answer], request Request) error {
	_, err := method.Call(t.Context(), to, request, testenv.Patience)
	return err
}

func must[Request, Answer any](t *testing.T, to rpc.Mux, method rpc.Method[Request, Answer], request Request) Answer {
	t.Helper()
	answer, err := method.Call(t.Context(), to, request, testenv.Patience)
	testenv.Must(t, err)
	return answer
}

func onLoopback(port uint16) ServeRequest {
	return ServeRequest{At: host.Endpoint{Device: "iwarp0", Addrs: []netip.Prefix{netip.PrefixFrom(loopback, 8)}}, Port: port}
}

func oneFlow(link int, medium probe.Medium) On[probe.FlowSpec] {
	return On[probe.FlowSpec]{link, probe.FlowSpec{Medium: medium, Largest: 256, Count: 1, Depth: 2}}
}

func ping(size int) probe.Traffic {
	return probe.Traffic{Kind: krping.Ping, Size: size, Count: 1, Timeout: testenv.Patience}
}

func TestASeriesEndsAtItsFirstFailure(t *testing.T) {
	a := methodsOf(t, New(newProber(false)))
	testenv.Equal(t, "the named device", must(t, a, Describe, "iwarp0").Named, "iwarp0")
	server := must(t, a, Serve, onLoopback(0))
	r := must(t, a, Measure, Series{
		Path:   probe.Path{Device: "iwarp0", From: loopback, To: server.Addr},
		Stages: []probe.Traffic{ping(MaxProbeSize), ping(MaxProbeSize + 1), ping(1)}, Limit: testenv.Patience,
	})
	testenv.Equal(t, "the results", len(r.Results), 2)
	testenv.Equal(t, "the first passing, and the second being rejected", r.Results[0].Passed() && r.Results[1].Failure.IsRejection, true)
}

func TestAStrangerCanOnlyBeTheFarEndOfOneLink(t *testing.T) {
	far := forStranger(t)
	for _, method := range []string{string(Describe), string(Serve), string(Measure), string(Reach), string(RunProbes), string(StartStream)} {
		_, err := far.Call(t.Context(), method, []byte("{}"), time.Second)
		testenv.Fails(t, err, unix.EOPNOTSUPP)
	}
	testenv.Fails(t, try(t, far, ServeLink, On[rpc.None]{Link: 1}), errOutOfOrder)
	testenv.Fails(t, try(t, far, OpenLink, LinkRequest{Addr: loopback, Peer: netip.MustParseAddr("224.0.0.1")}), unix.EINVAL)
	testenv.Contains(t, try(t, far, OpenLink, LinkRequest{Addr: netip.MustParseAddr("192.0.2.77"), Peer: loopback}).Error(), "NAT")
	end := must(t, far, OpenLink, LinkRequest{Addr: loopback, Peer: loopback, Device: "mlx5_0"})
	testenv.Equal(t, "the device that a stranger has named", end.Host.Named+end.Device, "")
	must(t, far, CloseLink, On[rpc.None]{Link: end.Link})
	testenv.Fails(t, try(t, far, OpenLink, LinkRequest{Addr: loopback, Peer: loopback}), errOutOfOrder)
}

func TestAListenerSendsOnlyToWhoeverAsks(t *testing.T) {
	far := forStranger(t)
	link := must(t, far, OpenLink, LinkRequest{Addr: loopback, Peer: loopback.Next(), Device: "roce0"}).Link
	must(t, far, OpenFlows, oneFlow(link, probe.PlainIP))
	testenv.Fails(t, try(t, far, JoinFlows, On[probe.FlowAddrs]{Link: link}), errOutOfOrder)
	must(t, far, JoinFlows, On[probe.FlowAddrs]{link, probe.FlowAddrs{Numbers: []uint32{9}}})
	testenv.Fails(t, try(t, far, Exchange, On[probe.Burst]{link, probe.Burst{Flows: 1, Count: 1, Size: probe.SmallestPacket}}), errNotCaller)
	testenv.Fails(t, try(t, far, OpenFlows, oneFlow(link, probe.RDMA)), errNotCaller)
	testenv.Fails(t, try(t, far, ServeLink, On[rpc.None]{Link: link}), errNotCaller)
}

func TestTheServerOfALinkTakesOnlyItsPeerAndEndsWithTheLink(t *testing.T) {
	far, near := forStranger(t), newProber(false)
	link := must(t, far, OpenLink, LinkRequest{Addr: loopback, Peer: loopback, Device: "iwarp0"}).Link
	server := must(t, far, ServeLink, On[rpc.None]{Link: link}).Addr
	from := func(source netip.Addr) probe.Result {
		return near.Run(t.Context(), probe.Spec{Path: probe.Path{Device: "iwarp0", From: source, To: server}, Traffic: ping(64)})
	}
	testenv.Equal(t, "the peer passing", from(loopback).Passed(), true)
	testenv.Equal(t, "another host being rejected", from(loopback.Next()).Failure.IsRejection, true)
	must(t, far, CloseLink, On[rpc.None]{Link: link})
	testenv.Contains(t, from(loopback).Failure.Text, "connection refused")
}

func TestAGuestGetsNoPrivilegedPort(t *testing.T) {
	guest := newProber(true)
	if guest.CheckPort(1) == nil {
		testenv.Lacks(t, "ports that need privilege")
	}
	a := methodsOf(t, New(guest))
	testenv.Fails(t, try(t, a, Serve, onLoopback(1)), unix.EACCES)
	link := must(t, a, OpenLink, LinkRequest{Addr: loopback, Peer: loopback, Device: "iwarp0", IsFar: true, Port: 1}).Link
	testenv.Fails(t, try(t, a, OpenFlows, oneFlow(link, probe.PlainIP)), unix.EACCES)
	testenv.Fails(t, try(t, a, ServeLink, On[rpc.None]{Link: link}), unix.EACCES)
}

// countingFlows lead nowhere.
type countingFlows struct {
	probe.Flows
	sent int
}

func (*countingFlows) Receive(func(int, []byte)) error { return nil }
func (*countingFlows) Close()                          {}

func (c *countingFlows) Send(_ context.Context, b probe.Burst) error {
	return b.Each(func(int, int) error {
		c.sent++
		return nil
	})
}

func TestAListenerSendsToALIDOnlyAfterItHasHeardFromThere(t *testing.T) {
	flows, burst := new(countingFlows), probe.Burst{Flows: 1, Count: 1, Size: probe.SmallestPacket}
	l := &link{agent: &Agent{stranger: new(Stranger)}, flows: flowState{Flows: flows, isJoined: true, spec: oneFlow(0, probe.RDMA).Args}}
	l.ByLID = true
	for want, heard := range []int{0, 1} {
		l.flows.tally.Intact = heard
		_, err := l.exchange(t.Context(), burst)
		testenv.Must(t, err)
		testenv.Equal(t, "the packets sent", flows.sent, want)
	}
}

func TestAHostThatRefusesHasAnswered(t *testing.T) {
	testenv.Equal(t, "loopback", must(t, methodsOf(t, New(newProber(false))), Reach, loopback.String()), Answers)
}

// FuzzBurst checks that no request draws more packets than the receiver has room for.
func FuzzBurst(f *testing.F) {
	f.Add([]byte(`{"Batch":1,"Flows":5,"First":7,"Count":8,"Size":128,"Large":4096}`))
	f.Add([]byte(`{"Count":1,"First":-1,"Size":128}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var b probe.Burst
		_ = json.Unmarshal(data, &b)
		flows := new(countingFlows)
		spec := probe.FlowSpec{Largest: 4096, Count: 16, Depth: probe.FlowDepth}
		l := &link{agent: new(Agent), flows: flowState{Flows: flows, isJoined: true, spec: spec}}
		_, _ = l.exchange(t.Context(), b)
		if flows.sent > spec.Count*spec.Depth {
			t.Fatalf("%+v drew %d packets", b, flows.sent)
		}
	})
}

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

func ping(size int) probe.Traffic {
	return probe.Traffic{Kind: krping.Ping, Size: size, Count: 1, Timeout: testenv.Patience}
}

func TestASeriesEndsAtItsFirstFailure(t *testing.T) {
	a := methodsOf(t, New(newProber(false)))
	testenv.Equal(t, "the named device", must(t, a, Describe, "iwarp0").Named, "iwarp0")
	port := must(t, a, Serve, ServeRequest{Device: "iwarp0", Addr: netip.AddrPortFrom(loopback, 0)})
	r := must(t, a, Measure, Series{
		Path:   probe.Path{Device: "iwarp0", From: loopback, To: netip.AddrPortFrom(loopback, port)},
		Stages: []probe.Traffic{ping(MaxProbeSize), ping(MaxProbeSize + 1), ping(1)}, Limit: testenv.Patience,
	})
	testenv.Equal(t, "the results", len(r.Results), 2)
	testenv.Equal(t, "the first passing, and the second being rejected", r.Results[0].Passed() && r.Results[1].Failure.IsRejection, true)
}

func TestAStrangerCanOnlyBeTheFarEndOfOneLink(t *testing.T) {
	far := forStranger(t)
	for _, method := range []string{string(Describe), string(Serve), string(Measure), string(RunProbes), string(StartStream)} {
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
	must(t, far, OpenFlows, On[FlowsRequest]{link, FlowsRequest{probe.PlainIP, probe.SmallestPacket}})
	must(t, far, JoinFlows, On[probe.FlowAddrs]{Link: link})
	testenv.Fails(t, try(t, far, Exchange, On[probe.Burst]{link, probe.Burst{Flows: 1, Count: 1, Size: probe.SmallestPacket}}), errNotCaller)
	testenv.Fails(t, try(t, far, OpenFlows, On[FlowsRequest]{link, FlowsRequest{probe.RDMA, 256}}), errNotCaller)
	testenv.Fails(t, try(t, far, ServeLink, On[rpc.None]{Link: link}), errNotCaller)
}

func TestTheServerOfALinkTakesOnlyItsPeerAndEndsWithTheLink(t *testing.T) {
	far, near := forStranger(t), newProber(false)
	link := must(t, far, OpenLink, LinkRequest{Addr: loopback, Peer: loopback, Device: "iwarp0"}).Link
	server := netip.AddrPortFrom(loopback, must(t, far, ServeLink, On[rpc.None]{Link: link}))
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
	testenv.Fails(t, try(t, a, Serve, ServeRequest{Device: "iwarp0", Addr: netip.AddrPortFrom(loopback, 1)}), unix.EACCES)
	link := must(t, a, OpenLink, LinkRequest{Addr: loopback, Peer: loopback, Device: "iwarp0", IsFar: true, Port: 1}).Link
	testenv.Fails(t, try(t, a, OpenFlows, On[FlowsRequest]{link, FlowsRequest{probe.PlainIP, probe.SmallestPacket}}), unix.EACCES)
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

// FuzzBurst checks that no request draws more packets than the receiver has room for.
func FuzzBurst(f *testing.F) {
	f.Add([]byte(`{"Batch":1,"Flows":5,"First":7,"Count":8,"Size":128,"Large":4096}`))
	f.Add([]byte(`{"Count":1,"First":-1,"Size":128}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var b probe.Burst
		_ = json.Unmarshal(data, &b)
		flows := new(countingFlows)
		l := &link{agent: new(Agent), flows: flowState{Flows: flows, isJoined: true, largest: 4096}}
		_, _ = l.exchange(t.Context(), b)
		if flows.sent > probe.FlowCount*probe.BurstPerFlow {
			t.Fatalf("%+v drew %d packets", b, flows.sent)
		}
	})
}

package doctor

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

var modelFlows = probe.FlowSpec{Medium: probe.RDMA, Largest: 4096, Count: probe.FlowCount, Depth: probe.FlowDepth}

// A modelPath is one direction of a made-up link.
type modelPath struct {
	dead, narrow                      probe.FlowMask
	largest                           int
	loss, largeLoss, damage, overflow float64
	// queue, unless 0, is how many packets of one burst pass. late is how many polls a packet takes to arrive.
	queue, late int
}

type modelPacket struct {
	flow, due int
	payload   []byte
}

// A modelEnd stands in for the agent at one end of a made-up link.
type modelEnd struct {
	path    modelPath
	random  *rand.Rand
	peer    *modelEnd
	inbox   []modelPacket
	polls   int
	dropped uint64
	batch   uint32
	tally   probe.Tally
}

func (m *modelEnd) send(b probe.Burst) error {
	sent, p := 0, m.path
	return b.Each(func(flow, size int) error {
		payload := make([]byte, 16)
		probe.FillPayload(payload, b.Batch)
		sent++
		isDropped := p.dead&(1<<flow) != 0 || p.narrow&(1<<flow) != 0 && size > 1024 || p.largest != 0 && size > p.largest
		switch {
		case isDropped, p.queue != 0 && sent > p.queue, m.random.Float64() < p.loss, size > 2000 && m.random.Float64() < p.largeLoss:
		case m.random.Float64() < p.overflow:
			m.peer.dropped++
		case m.random.Float64() < p.damage:
			payload[m.random.IntN(len(payload))] ^= 1
			fallthrough
		default:
			m.peer.inbox = append(m.peer.inbox, modelPacket{flow, m.peer.polls + p.late, payload})
		}
		return nil
	})
}

func (m *modelEnd) methods() rpc.Mux {
	mux := make(rpc.Mux)
	agent.Exchange.Handle(mux, func(_ context.Context, r agent.On[probe.Burst]) (probe.Tally, error) {
		if r.Args.Batch != m.batch {
			m.batch, m.tally = r.Args.Batch, probe.Tally{}
		}
		m.polls++
		m.inbox = slices.DeleteFunc(m.inbox, func(p modelPacket) bool {
			if p.due < m.polls {
				m.tally.Add(m.batch, p.flow, p.payload)
			}
			return p.due < m.polls
		})
		if r.Args.Count == 0 {
			return m.tally, nil
		}
		return m.tally, errors.Join(r.Args.Check(modelFlows), m.send(r.Args))
	})
	agent.ReadCounters.Handle(mux, func(context.Context, agent.On[agent.CountersRequest]) (agent.Counters, error) {
		return agent.Counters{Counters: host.Counters{Overflows: m.dropped}}, nil
	})
	return mux
}

func healthyEnds() *results {
	end := func(name, addr string) agent.End {
		return agent.End{
			Host: host.Snapshot{Name: name, Named: "roce0", SoftwareTransport: verbs.RoCE}, Addr: netip.MustParseAddr(addr),
			Endpoint: host.Endpoint{Kind: host.Software, Device: "roce0", Transport: verbs.RoCE}, HasDatagrams: true,
		}
	}
	there, r := end("b", "192.0.2.2"), host.Route{Interface: "eth0", MTU: 9000, PathMTU: 9000, RDMAMTU: 4096}
	return &results{target: Target{Addr: there.Addr}, here: end("a", "192.0.2.1"), there: &there, routes: [2]host.Route{r, r}}
}

func testModel(t *testing.T, random *rand.Rand, paths [2]modelPath) *Report {
	o := healthyEnds()
	o.rdma = &lossTest{allowed: 4096}
	ends, flows := [2]*modelEnd{{path: paths[out], random: random}, {path: paths[back], random: random}}, &flowSet{spec: modelFlows}
	for i, end := range ends {
		end.peer, flows.agents[i] = ends[1-i], &remote{caller: end.methods()}
	}
	testenv.Must(t, lossTester{flows: flows, lossTest: o.rdma}.testRDMA(t.Context(), true))
	return o.diagnose()
}

func causesOf(r *Report) string {
	var causes []string
	for _, f := range r.Findings {
		causes = append(causes, string(f.Cause))
	}
	slices.Sort(causes)
	return strings.Join(causes, "+")
}

func TestTheLossTestNamesEachFaultAndNoOther(t *testing.T) {
	for _, c := range []struct {
		path modelPath
		want string
	}{
		{modelPath{}, ""},
		{modelPath{overflow: 0.05}, ""},
		{modelPath{queue: 30}, ""},
		{modelPath{late: 2}, ""},
		{modelPath{loss: 0.001}, "loss"},
		{modelPath{loss: 0.001, overflow: 0.05}, "loss"},
		{modelPath{loss: 0.3}, "loss"},
		{modelPath{loss: 1}, "blocked"},
		{modelPath{dead: 1 << 17}, "bad_path"},
		{modelPath{dead: probe.AllFlows - 1}, "bad_path"},
		{modelPath{narrow: 0x1111}, "bad_path"},
		{modelPath{largest: 1400}, "mtu_black_hole"},
		{modelPath{largest: 200}, "mtu_black_hole"},
		{modelPath{damage: 0.001}, "corruption"},
		{modelPath{damage: 1}, "corruption"},
		{modelPath{dead: 0xff, loss: 0.01}, "bad_path+loss"},
		{modelPath{largest: 3000, damage: 0.01}, "corruption+mtu_black_hole"},
		{modelPath{largest: 3000, dead: 0xf0f0, loss: 0.01}, "bad_path+loss+mtu_black_hole"},
	} {
		t.Run(fmt.Sprintf("%+v", c.path), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				for seed := range uint64(8) {
					var paths [2]modelPath
					paths[seed%2] = c.path
					report := testModel(t, rand.New(rand.NewPCG(seed, 0)), paths)
					testenv.Equal(t, report.String(), causesOf(report), c.want)
				}
			})
		})
	}
}

func TestALossOfLargePacketsIsFoundAtItsRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for seed := range uint64(20) {
			report := testModel(t, rand.New(rand.NewPCG(seed, 0)), [2]modelPath{out: {largeLoss: 0.001}})
			testenv.Equal(t, report.String(), causesOf(report), "loss")
			rate := report.Findings[0].LossRate
			testenv.Equal(t, fmt.Sprint("a rate of ", rate, " being within a factor of two"), rate > 0.0005 && rate < 0.002, true)
		}
	})
}

func TestBisectionFindsEachPathMTU(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, size := range probe.PathMTUs()[:4] {
			report := testModel(t, rand.New(rand.NewPCG(1, 0)), [2]modelPath{back: {largest: size + 100}})
			testenv.Contains(t, report.String(),
				fmt.Sprintf("with %d bytes of data arrive, and those with %d do not, from 192.0.2.2 to 192.0.2.1", size, 2*size))
		}
	})
}

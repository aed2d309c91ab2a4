package doctor

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// A modelPath is one direction of a made-up link.
type modelPath struct {
	dead, narrow           flowSet
	largest                int
	loss, damage, overflow float64
	// queue, unless 0, is how many packets of one burst pass. late is how many looks a packet takes to arrive.
	queue, late int
}

type modelPacket struct {
	flow, due int
	payload   []byte
}

// modelFlows go through a real agent.
type modelFlows struct {
	path    modelPath
	random  *rand.Rand
	peer    *modelFlows
	inbox   []modelPacket
	looks   int
	dropped uint64
}

func (*modelFlows) addrs() flowAddrs     { return flowAddrs{} }
func (*modelFlows) join(flowAddrs) error { return nil }
func (*modelFlows) close()               {}
func (m *modelFlows) overflows() uint64  { return m.dropped }

func (m *modelFlows) send(_ context.Context, train uint32, b burst) error {
	sent, p := 0, m.path
	return b.each(func(flow, size int) error {
		payload := make([]byte, 16)
		fillPayload(payload, train)
		sent++
		switch {
		case p.dead&(1<<flow) != 0, p.narrow&(1<<flow) != 0 && size > 1024, p.largest != 0 && size > p.largest, p.queue != 0 && sent > p.queue, m.random.Float64() < p.loss:
		case m.random.Float64() < p.overflow:
			m.peer.dropped++
		case m.random.Float64() < p.damage:
			payload[m.random.IntN(len(payload))] ^= 1
			fallthrough
		default:
			m.peer.inbox = append(m.peer.inbox, modelPacket{flow, m.peer.looks + p.late, payload})
		}
		return nil
	})
}

func (m *modelFlows) receive(each func(int, []byte)) error {
	m.looks++
	m.inbox = slices.DeleteFunc(m.inbox, func(p modelPacket) bool {
		if p.due < m.looks {
			each(p.flow, p.payload)
		}
		return p.due < m.looks
	})
	return nil
}

func healthyEnds() observations {
	end := func(name, addr string) endFacts {
		return endFacts{Host: hostFacts{Name: name}, Addr: netip.MustParseAddr(addr), Device: "roce0", Transport: verbs.RoCE, IsNamed: true}
	}
	there, r := end("b", "192.0.2.2"), routeFacts{Interface: "eth0", MTU: 9000, PathMTU: 9000, RDMAMTU: 4096}
	return observations{target: Target{Addr: there.Addr}, here: end("a", "192.0.2.1"), there: &there, routes: [2]routeFacts{r, r}}
}

func surveyModel(t *testing.T, random *rand.Rand, paths [2]modelPath) *Report {
	o := healthyEnds()
	ends := [2]*modelFlows{{path: paths[out], random: random}, {path: paths[back], random: random}}
	s := surveyor{&track{medium: rdma}, &survey{allowed: 4096}}
	for i, end := range ends {
		end.peer = ends[1-i]
		s.ends[i] = &agent{peer: o.target.Addr, flows: end, isJoined: true, largest: 4096}
	}
	o.rdma = s.survey
	testenv.Must(t, s.examineRDMA(t.Context()))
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

func TestSurveyNamesEachFaultAndNoOther(t *testing.T) {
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
		{modelPath{dead: allFlows - 1}, "bad_path"},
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
					report := surveyModel(t, rand.New(rand.NewPCG(seed, 0)), paths)
					testenv.Equal(t, report.String(), causesOf(report), c.want)
				}
			})
		})
	}
}

func TestBisectionFindsEachPathMTU(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, size := range rdmaSizes[:4] {
			report := surveyModel(t, rand.New(rand.NewPCG(1, 0)), [2]modelPath{back: {largest: size + 100}})
			testenv.Contains(t, report.String(), fmt.Sprintf("with %d bytes of data arrive, and those with %d do not, from 192.0.2.2 to 192.0.2.1", size, 2*size))
		}
	})
}

package kdapl

import (
	"context"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// A model is what DAT's tables say of one IA. It has the codes as numbers, from those tables.
type model struct {
	*rapid.T
	ctx      context.Context
	ia       *IA
	dtos     *EVD
	requests *EVD
	// events has the connection events that came ahead of the one that was awaited.
	events []Event

	// Each list keeps its freed objects, so that calls are tried on those too.
	pzs  []*modelPZ
	evds []*modelEVD
	eps  []*modelEP
	lmrs []*modelLMR
	sps  []*modelSP
	crs  []*modelCR
}

type life struct{ freed bool }

func (l *life) isLive() bool { return !l.freed }

type modelPZ struct {
	life
	real *PZ
}

type modelEVD struct {
	life
	real *EVD
}

type modelEP struct {
	life
	real  *EP
	state EPState
	pz    *modelPZ
	conn  *modelEVD
	// peer is the other end of its connection, or of the attempt at one.
	peer            *modelEP
	receives, sends int
}

// A modelLMR has an RMR of its own.
type modelLMR struct {
	life
	real  *LMR
	pz    *modelPZ
	rmr   *RMR
	bound bool
}

type modelSP struct {
	life
	real      interface{ Free() error }
	qualifier Qualifier
	provider  bool
	isRSP     bool
	reserved  *modelEP
}

type modelCR struct {
	life
	real *CR
	// from is nil once the caller has given up.
	from, own *modelEP
}

// A rule gives its code if it applies.
type rule struct {
	applies bool
	code    Code
}

// gives checks a call against the first rule that applies, and reports whether none did.
func (m *model) gives(err error, rules ...rule) bool {
	m.Helper()
	var want Code
	if i := slices.IndexFunc(rules, func(r rule) bool { return r.applies }); i >= 0 {
		want = rules[i].code
	}
	if got := codeOf(err); got != want {
		m.Fatalf("the code is %#x, want %#x: %v", uint32(got), uint32(want), err)
	}
	return want == 0
}

func (ep *modelEP) stale() rule { return rule{ep.freed, 0x8005000c} }

func (ep *modelEP) in(legal ...EPState) rule {
	subtypes := map[EPState]Code{0: 0x2e, 6: 0x2f, 4: 0x30, 7: 0x31, 9: 0x32, 11: 0x33, 2: 0x34, 12: 0x35, 10: 0x36}
	return rule{!slices.Contains(legal, ep.state), 0x80070000 | subtypes[ep.state]}
}

func (ep *modelEP) configured() []rule {
	return []rule{{ep.conn == nil, 0x80050017}, {ep.pz == nil, 0x80070038}}
}

// pick mostly returns a live object.
func pick[T interface{ isLive() bool }](m *model, list []T) T {
	if live := slices.DeleteFunc(slices.Clone(list), func(o T) bool { return !o.isLive() }); len(live) > 0 && m.often() {
		list = live
	}
	if len(list) == 0 {
		m.Skip("there is no such object yet")
	}
	return list[rapid.IntRange(0, len(list)-1).Draw(m.T, "index")]
}

func (m *model) often() bool { return rapid.IntRange(0, 7).Draw(m.T, "chance") != 5 }

func live[T interface{ isLive() bool }](list []T, also func(T) bool) (count int) {
	for _, o := range list {
		if o.isLive() && (also == nil || also(o)) {
			count++
		}
	}
	return count
}

// await takes the next connection event of an EP, which must be one of wanted.
func (m *model) await(ep *modelEP, wanted ...EventNumber) {
	for {
		if i := slices.IndexFunc(m.events, func(e Event) bool { return e.EP == ep.real }); i >= 0 {
			number := m.events[i].Number
			m.events = slices.Delete(m.events, i, i+1)
			if !slices.Contains(wanted, number) {
				m.Fatalf("the event is %v, want one of %v", number, wanted)
			}
			return
		}
		m.events = append(m.events, must(ep.conn.real.Wait(m.ctx)))
	}
}

// ends takes the one event that ends an EP's connection, and the flushes of all that it had posted.
func (m *model) ends(ep *modelEP, wanted ...EventNumber) {
	if ep != nil {
		m.await(ep, wanted...)
		ep.state, ep.peer = Disconnected, nil
		m.flushes(ep)
	}
}

func (m *model) flushes(ep *modelEP) {
	for ; ep.receives+ep.sends > 0; ep.receives-- {
		event := must(m.dtos.Wait(m.ctx))
		if event.Status != DTOFlushed {
			m.Fatalf("a DTO ended with %v, want a flush", event.Status)
		}
		// Both ends flush at once, so this one may be the other's.
		if owner := m.eps[event.Cookie]; owner != ep {
			owner.receives--
			ep.receives++
		}
	}
	ep.receives, ep.sends = 0, 0
}

// breakOff follows an abrupt end at ep.
func (m *model) breakOff(ep *modelEP) {
	peer := ep.peer
	switch ep.state {
	case ActiveConnectionPending:
		for _, cr := range m.crs {
			if cr.from == ep {
				cr.from = nil
			}
		}
		if peer != nil {
			peer.peer = nil
		}
	case CompletionPending:
		m.ends(peer, ConnectionPeerRejected)
	case Connected, DisconnectPending:
		m.ends(peer, ConnectionDisconnected, ConnectionBroken)
	case Unconnected, Reserved, PassiveConnectionPending, TentativeConnectionPending, Disconnected:
		return
	}
	m.ends(ep, ConnectionDisconnected)
}

// check compares the states and the counts, and finds any event too many.
func (m *model) check() {
	for i, ep := range m.eps {
		if info, err := ep.real.Query(); m.gives(err, ep.stale()) && info.State != ep.state {
			m.Fatalf("EP %d is in %v, want %v", i, info.State, ep.state)
		}
	}
	for _, evd := range m.evds {
		m.gives(errorOf(evd.real.Dequeue()), rule{evd.freed, 0x80050000}, rule{true, 0x800d0000})
	}
	m.gives(errorOf(m.dtos.Dequeue()), rule{true, 0x800d0000})
	want := Usage{
		Adapter: "lo", Device: "iwarp0", PZs: live(m.pzs, nil), EVDs: 3 + live(m.evds, nil), EPs: live(m.eps, nil), CRs: live(m.crs, nil),
		PSPs: live(m.sps, func(sp *modelSP) bool { return !sp.isRSP }), RSPs: live(m.sps, func(sp *modelSP) bool { return sp.isRSP }),
		LMRs: live(m.lmrs, nil), RMRs: live(m.lmrs, nil),
	}
	if got := m.ia.registry.Usage()[0]; got != want || len(m.events) > 0 {
		m.Fatalf("the IA has %+v and the events %v, want %+v", got, m.events, want)
	}
}

func TestRandomCallsFollowTheTables(t *testing.T) {
	seen := make(map[EPState]bool)
	rapid.Check(t, func(rt *rapid.T) {
		device := &gatedDevice{Device: iwarp.New(iwarp.Config{})}
		registry := registryOf(device)
		testenv.Must(t, registry.Add(loopbackEntry))
		m := &model{T: rt, ctx: testenv.Context(t), ia: must(registry.Open("lo", IAConfig{}))}
		defer func() {
			if err := m.ia.Close(Abrupt); err != nil || device.open != 0 || len(registry.Usage()) != 0 {
				rt.Fatalf("the close gave %v, and left %d QPs and listeners", err, device.open)
			}
		}()
		m.dtos = must(m.ia.CreateEVD(EVDConfig{QueueLen: 256, Flags: EVDDTO | EVDRMRBind}))
		m.requests = must(m.ia.CreateEVD(EVDConfig{QueueLen: 8, Flags: EVDCR}))
		for _, step := range []func(){m.createPZ, m.createEVD, m.createEP, m.createEP, m.createEP, m.createPSP} {
			step()
		}
		actions := map[string]func(*rapid.T){"": func(*rapid.T) {
			m.check()
			for _, ep := range m.eps {
				seen[ep.state] = true
			}
		}}
		for name, call := range m.calls() {
			actions[name] = func(*rapid.T) { call() }
		}
		for range 6 {
			rt.Repeat(actions)
		}
	})
	testenv.Equal(t, "the number of states reached", len(seen), 9)
}

package fabric

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
)

// A clos is a made-up cluster whose hosts are joined by two or three tiers of switches.
type clos struct {
	*madeUp
	// With cores, each of the pods has that many leaves and spines, and each spine has that many cores above it.
	leaves, spines, hostsPerLeaf, pods, cores int
	isUnnumbered, hasNoNames                  bool
	// ignoresPorts has the NICs choose their own source ports, sprays has each packet take its own path, and isSilent has only the leaves answer.
	ignoresPorts, sprays, isSilent bool
	// isFlat puts all hosts in one subnet.
	isFlat     bool
	background float64
	spoiled    []spoil
	// spineFor, unless nil, takes the place of the hash.
	spineFor func(to int) int
}

// A hop is a host, which has the tier -1, or a switch.
type hop struct{ tier, index int }

func (h hop) String() string {
	if h.tier < 0 {
		return hostName(h.index)
	}
	return fmt.Sprint([]string{"leaf", "spine", "core"}[h.tier], h.index+1)
}

// A spoil is a fault of one direction of a link, or of every link into a switch.
type spoil struct {
	from, to hop
	isSwitch bool
	cause    finding.Cause
	rate     float64
}

// String is as placed gives it.
func (s spoil) String() string {
	switch {
	case s.isSwitch:
		return fmt.Sprint(s.cause, " ", s.to)
	case s.from.tier < 0:
		return fmt.Sprintf("%s %v>%v %[2]v", s.cause, s.from, s.to)
	case s.to.tier < 0:
		return fmt.Sprintf("%s %v>%v %[3]v", s.cause, s.from, s.to)
	}
	return fmt.Sprintf("%s %v>%v", s.cause, s.from, s.to)
}

// placed is the errors in short, with their links, switches and hosts.
func placed(r *report.Report) string {
	var all []string
	for _, f := range r.Findings {
		words := []string{string(f.Cause)}
		for _, link := range f.Links {
			words = append(words, link.From+">"+link.To)
		}
		if f.IsError() {
			all = append(all, strings.Join(slices.Concat(words, f.Switches, f.Hosts), " "))
		}
	}
	slices.Sort(all)
	return strings.Join(all, "; ")
}

func (c *clos) expected() string {
	var all []string
	for _, s := range c.spoiled {
		all = append(all, s.String())
	}
	slices.Sort(all)
	return strings.Join(all, "; ")
}

func (c *clos) addrOf(host int) netip.Addr {
	leaf := host / c.hostsPerLeaf
	return netip.AddrFrom4([4]byte{10, byte(leaf >> 8), byte(leaf), byte(1 + host%c.hostsPerLeaf)})
}

func (c *clos) hostAt(addr netip.Addr) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.places[addr].host
}

func (c *clos) mustRun(t testing.TB, options Options) *report.Report {
	t.Helper()
	c.prepareHosts()
	return c.madeUp.mustRun(t, options)
}

func (c *clos) prepareHosts() {
	if c.madeUp == nil {
		c.madeUp = new(madeUp)
	}
	c.pods = max(c.pods, 1)
	c.hosts, c.outer = c.pods*c.leaves*c.hostsPerLeaf, c
	if c.describe == nil {
		c.describe = func(host int, a *Arrival) {
			a.Ports[0].Addrs = []netip.Prefix{netip.PrefixFrom(c.addrOf(host), map[bool]int{false: 24, true: 8}[c.isFlat])}
			a.Ports[0].Gateways = []netip.Addr{netip.IPv4Unspecified()}
		}
	}
}

func (c *clos) pathOf(from, to int, port uint16) []hop {
	hash := rand.NewPCG(c.seed+uint64(port), uint64(from)<<32|uint64(to)).Uint64() >> 8
	a, b, spine := from/c.hostsPerLeaf, to/c.hostsPerLeaf, int(hash%uint64(c.spines))
	if c.spineFor != nil {
		spine = c.spineFor(to)
	}
	path := []hop{{-1, from}, {0, a}}
	if a != b {
		path = append(path, hop{1, a/c.leaves*c.spines + spine})
		if a/c.leaves != b/c.leaves {
			path = append(path, hop{2, spine*c.cores + int(hash>>20%uint64(c.cores))}, hop{1, b/c.leaves*c.spines + spine})
		}
		path = append(path, hop{0, b})
	}
	return append(path, hop{-1, to})
}

// A fate is what the faults on a path do to it.
type fate struct {
	isDead, isNarrow, isSlow bool
	loss                     float64
}

func (c *clos) fateOf(path []hop) (f fate) {
	f.loss = c.background
	for i := 1; i < len(path); i++ {
		for _, s := range c.spoiled {
			if s.to == path[i] && (s.isSwitch || s.from == path[i-1]) {
				f.isDead, f.isNarrow = f.isDead || s.cause == finding.BadPath, f.isNarrow || s.cause == finding.MTUBlackHole
				f.isSlow, f.loss = f.isSlow || s.cause == finding.Slow, f.loss+s.rate
			}
		}
	}
	return f
}

// answerOf is the address from which a switch answers a packet that has come from another hop.
func (c *clos) answerOf(at, from hop) netip.Addr {
	if c.isUnnumbered || from.tier < 0 {
		return netip.AddrFrom16([16]byte{0: 0xfd, 1: 1, 2: byte(at.tier), 3: byte(at.index >> 8), 4: byte(at.index)})
	}
	lower, upper, isLower := from, at, byte(0)
	if at.tier < from.tier {
		lower, upper, isLower = at, from, 1
	}
	return netip.AddrFrom16([16]byte{0: 0xfd, 2: byte(lower.tier), 3: byte(lower.index >> 8), 4: byte(lower.index),
		5: byte(upper.index >> 8), 6: byte(upper.index), 15: isLower})
}

func (c *clos) Names(_ context.Context, addrs []netip.Addr) map[netip.Addr]string {
	names := make(map[netip.Addr]string)
	for _, addr := range addrs {
		if addr.IsValid() && !c.hasNoNames {
			names[addr] = switchAt(addr).String()
		}
	}
	return names
}

func switchAt(addr netip.Addr) hop {
	b := addr.As16()
	if b[1] == 1 || b[15] == 1 {
		return hop{int(b[2]), int(b[3])<<8 | int(b[4])}
	}
	return hop{int(b[2]) + 1, int(b[5])<<8 | int(b[6])}
}

// answerPath is the way back from a hop. It follows from a hash of its own, which is the same for all flows of a host.
func (c *clos) answerPath(at hop, from, to int) (path []hop) {
	leaf := from / c.hostsPerLeaf
	down := []hop{{1, leaf/c.leaves*c.spines + at.index/max(c.cores, 1)}, {0, leaf}, {-1, from}}
	switch {
	case at.tier == 2:
		return append([]hop{at}, down...)
	case at.tier == 1 && at.index/c.spines == leaf/c.leaves:
		return append([]hop{at}, down[1:]...)
	}
	for port := uint16(at.index); !slices.Contains(path, at); port++ {
		path = c.pathOf(to, from, port)
	}
	return path[slices.Index(path, at):]
}

// Trace loses an answer that would come back over a dead link.
func (c *clos) Trace(_ context.Context, _ string, spec probe.TraceSpec) (all []probe.Traced, _ error) {
	from := c.hostAt(spec.From)
	for _, target := range spec.Targets {
		to, length := c.hostAt(target.To), 0
		var traced probe.Traced
		for _, ports := range target.Flows {
			path := c.pathOf(from, to, ports.Source)
			hops := make([]netip.Addr, len(path)-2)
			for i := 1; i < len(path); i++ {
				if c.fateOf(path[:i+1]).isDead || c.fateOf(c.answerPath(path[i], from, to)).isDead || c.isSilent && path[i].tier > 0 {
					continue
				}
				length, traced.IsReached = max(length, min(i, len(hops))), traced.IsReached || i > len(hops)
				if i <= len(hops) {
					hops[i-1] = c.answerOf(path[i], path[i-1])
				}
			}
			traced.Paths = append(traced.Paths, hops)
		}
		for i := range traced.Paths {
			traced.Paths[i] = traced.Paths[i][:length]
		}
		all = append(all, traced)
	}
	return all, nil
}

// random gives each call numbers of its own, which do not depend on the order of the calls of other hosts.
func (c *clos) random(from, to int) *rand.Rand {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.draws == nil {
		c.draws = make(map[[2]int]uint64)
	}
	c.draws[[2]int{from, to}]++
	return rand.New(rand.NewPCG(c.seed<<16+c.draws[[2]int{from, to}], uint64(from)<<32|uint64(to)))
}

func (c *clos) send(from, to int, port uint16, packets int, random *rand.Rand) doctor.FlowCount {
	if c.ignoresPorts || port == 0 {
		port = uint16(random.Uint32())
	}
	f, count := c.fateOf(c.pathOf(from, to, port)), doctor.FlowCount{Sent: packets}
	switch {
	case c.sprays:
		for range packets {
			if f := c.fateOf(c.pathOf(from, to, uint16(random.Uint32()))); f.isDead || random.Float64() < f.loss {
				count.Lost++
			}
		}
	case f.isDead || f.isNarrow:
		return doctor.FlowCount{Sent: 4, Lost: 4, PassesSmall: !f.isDead}
	default:
		for at := random.ExpFloat64() / f.loss; at < float64(packets) && count.Lost < packets; at += random.ExpFloat64() / f.loss {
			count.Lost++
		}
	}
	return count
}

func (c *clos) CountFlows(_ context.Context, near, far doctor.Member, firstPort uint16, plan doctor.SurveyPlan) (counts doctor.FlowCounts, _ error) {
	ends := [2]int{c.hostAt(near.Addr()), c.hostAt(far.Addr())}
	random := c.random(ends[0], ends[1])
	for direction := range counts.Flows {
		for flow := range plan.Flows {
			port := firstPort + uint16(min(int(firstPort), flow))
			count := c.send(ends[direction], ends[1-direction], port, 4+plan.Packets/plan.Flows, random)
			counts.Flows[direction] = append(counts.Flows[direction], count)
		}
	}
	return counts, nil
}

func (c *clos) Survey(ctx context.Context, near, far doctor.Member, plan doctor.SurveyPlan) (all [2]doctor.Surveyed, _ error) {
	counts, _ := c.CountFlows(ctx, near, far, 0, plan)
	for direction, flows := range counts.Flows {
		s := &all[direction]
		for _, f := range flows {
			s.Flows++
			if f.IsDead() {
				s.DeadFlows++
			} else if plan.Packets > 0 {
				s.Sent, s.Lost = s.Sent+uint32(f.Sent), s.Lost+uint32(f.Lost)
			}
		}
	}
	return all, nil
}

func (c *clos) Measure(_ context.Context, _ string, test Test) (Figures, error) {
	from, to, port := c.hostAt(test.From.Addr()), c.hostAt(test.To.Addr.Addr()), test.SourcePort
	random := c.random(from, to)
	if port == 0 || c.ignoresPorts {
		port = uint16(random.Uint32())
	}
	there, back := c.fateOf(c.pathOf(from, to, port)), c.fateOf(c.pathOf(to, from, port))
	f := Figures{LatencyUS: 3, Gbps: 392 - 20*random.Float64()}
	switch {
	case there.isDead || there.isNarrow || back.isDead:
		return Figures{Error: "no answer from the peer in 1s"}, nil
	case test.IsPingOnly:
		return Figures{}, nil
	case there.isSlow || there.loss > 0.001:
		f.Gbps /= 2
	}
	return f, nil
}

func (*clos) Examine(context.Context, doctor.Member, doctor.Member, host.Class) ([]finding.Finding, error) {
	return nil, nil
}

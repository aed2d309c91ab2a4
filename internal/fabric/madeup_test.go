package fabric

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A scope is what a fault lies in.
type scope string

const (
	inPort  scope = "port"  // of its one host, in its rail
	inHost  scope = "host"  // every port
	inLink  scope = "link"  // between its two hosts
	inGroup scope = "group" // between its hosts and the rest
	inRail  scope = "rail"  // between all hosts
	inAgent scope = "agent" // which never starts
)

const everyRail = -1

type fault struct {
	scope scope
	cause finding.Cause
	hosts []int
	rail  int
	// spells has the times at which the fault comes and goes in turn. If it is nil, the fault is always there.
	spells []time.Duration
	// tos, unless 0, is the only class that has the fault.
	tos uint8
}

func at(scope scope, cause finding.Cause, hosts ...int) fault {
	return fault{scope: scope, cause: cause, hosts: hosts}
}

func (f fault) spoils(a, b, rail int, class host.Class, now time.Duration) bool {
	hasA, hasB := slices.Contains(f.hosts, a), slices.Contains(f.hosts, b)
	changes, _ := slices.BinarySearch(f.spells, now+1)
	switch {
	case f.scope != inHost && f.rail != rail && f.rail != everyRail, f.spells != nil && changes%2 == 0, f.tos != 0 && f.tos != class.Value:
		return false
	case f.scope == inLink:
		return hasA && hasB
	}
	return hasA != hasB || f.scope == inRail
}

// A madeUp is a Cluster of NICs whose answers are worked out, and which checks how it is called.
type madeUp struct {
	hosts, rails int
	faults       []fault
	// crowded is how many in a hundred directions are slow, unless they are tested with nothing beside them.
	crowded uint32
	// takesTime makes each call last as long as a real one would. It is for a test that has a fake clock.
	takesTime bool
	seed      uint64
	// snapshot, unless nil, takes the place of the plain description of each host. Its device nicR must be in rail R.
	snapshot func(host int) host.Snapshot
	// describe and measure may change the answers.
	describe func(host int, a *Arrival)
	measure  func(from, to int, test Test, f *Figures) error

	// outer, unless nil, is the Cluster that embeds this one. draws is for its use.
	outer Cluster
	draws map[[2]int]uint64

	madeUpLoads

	arrivals chan Arrival
	started  time.Time
	mu       sync.Mutex
	places   map[netip.Addr]place
	isBusy   map[netip.Addr]bool
	// isMet has the rails in which a fault has spoiled a test, other than by slowing it.
	isMet map[int]bool
	// measured, surveyed and examined count the calls, and misuse is the first that was wrong.
	measured, surveyed, examined int
	misuse                       string
}

type place struct{ host, rail int }

func hostName(host int) string { return fmt.Sprintf("node%02d", host+1) }

func numberIn(name string) int {
	n, _ := strconv.Atoi(strings.TrimLeft(name, "abcdefghijklmnopqrstuvwxyz"))
	return n
}

func addrOf(host, rail int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(rail), byte(host >> 8), byte(host)})
}

func nicAt(addr netip.Addr, rail int) Candidate {
	return Candidate{Endpoint: host.Endpoint{
		Addrs: []netip.Prefix{netip.PrefixFrom(addr, 16)}, Interface: fmt.Sprint("eth", rail), MTU: 9000, Gbps: 400, LimitGbps: 392,
		Device: fmt.Sprint("nic", rail), Port: 1, Transport: verbs.RoCE, Firmware: "28.1", Kind: host.NIC,
	}}
}

func (m *madeUp) lacksAgent(host int) bool {
	return slices.ContainsFunc(m.faults, func(f fault) bool { return f.scope == inAgent && f.hosts[0] == host })
}

func (m *madeUp) arrival(host int) Arrival {
	a := Arrival{Host: hostName(host), Version: "1"}
	if m.snapshot != nil {
		a.Description = describe(m.snapshot(host), nil)
	} else {
		for rail := range m.rails {
			a.Ports = append(a.Ports, nicAt(addrOf(host, rail), rail))
		}
	}
	a.CPUs = 64
	if m.lacksAgent(host) {
		a = Arrival{Host: a.Host, Err: &rpc.LostError{Server: a.Host, Reason: "no route to host"}}
	}
	if m.describe != nil {
		m.describe(host, &a)
	}
	return a
}

func (m *madeUp) prepare() {
	m.arrivals, m.isBusy, m.places = make(chan Arrival, m.hosts), make(map[netip.Addr]bool), make(map[netip.Addr]place)
	m.rails, m.started, m.isMet = max(m.rails, 1), time.Now(), make(map[int]bool)
}

func (m *madeUp) run(ctx context.Context, options Options) (*report.Report, error) {
	m.prepare()
	for host := range m.hosts {
		options.Hosts = append(options.Hosts, hostName(host))
		m.arrivals <- m.arrival(host)
	}
	options.Started, options.Progress = time.Now(), func(string, int, int) {}
	r, err := Run(ctx, cmp.Or(m.outer, Cluster(m)), options)
	if m.misuse != "" {
		return nil, errors.New(m.misuse)
	}
	return r, err
}

func (m *madeUp) mustRun(t testing.TB, options Options) *report.Report {
	t.Helper()
	r, err := m.run(testenv.Context(t), options)
	testenv.Must(t, err)
	return r
}

func (m *madeUp) Arrivals() <-chan Arrival { return m.arrivals }

func (m *madeUp) Describe(_ context.Context, name string) (Description, error) {
	return m.arrival(numberIn(name) - 1).Description, nil
}

// Reach takes a host whose agent is lost for a dead one, unless its fault has the cause NotTested.
func (m *madeUp) Reach(_ context.Context, _, other string) (agent.Reachability, error) {
	number := numberIn(other) - 1
	if slices.ContainsFunc(m.faults, func(f fault) bool {
		return f.scope == inAgent && f.hosts[0] == number && f.cause != finding.NotTested
	}) {
		return agent.Silent, nil
	}
	return agent.Answers, nil
}

func (m *madeUp) Serve(_ context.Context, name string, at host.Endpoint) (probe.Contact, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.places[at.Addr()] = place{numberIn(name) - 1, numberIn(at.Device)}
	return probe.Contact{Addr: netip.AddrPortFrom(at.Addr(), 9999)}, nil
}

// Trace has one router between any two hosts.
func (*madeUp) Trace(_ context.Context, _ string, spec probe.TraceSpec) (all []probe.Traced, _ error) {
	for _, target := range spec.Targets {
		all = append(all, probe.Traced{IsReached: true, Paths: slices.Repeat([][]netip.Addr{{netip.IPv6Loopback()}}, len(target.Flows))})
	}
	return all, nil
}

func (*madeUp) Names(context.Context, []netip.Addr) map[netip.Addr]string { return nil }

func (m *madeUp) CountFlows(context.Context, doctor.Member, doctor.Member, uint16, doctor.SurveyPlan) (doctor.FlowCounts, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.misuse = "the flows between the hosts of one switch were counted"
	return doctor.FlowCounts{}, errors.New(m.misuse)
}

// A call is one test of a pair, while it runs.
type call struct {
	*madeUp
	addrs    [2]netip.Addr
	from, to place
	causes   []finding.Cause
	random   rand.PCG
}

// begin finds the faults that the pair has now. The caller must call end.
func (m *madeUp) begin(calls *int, a, b netip.Addr, class host.Class) *call {
	m.mu.Lock()
	defer m.mu.Unlock()
	*calls++
	if m.isBusy[a] || m.isBusy[b] {
		m.misuse = fmt.Sprintf("%v or %v was in two tests at once", a, b)
	}
	m.isBusy[a], m.isBusy[b] = true, true
	c, now := &call{madeUp: m, addrs: [2]netip.Addr{a, b}, from: m.places[a], to: m.places[b]}, time.Duration(0)
	if m.takesTime {
		now = time.Since(m.started)
	}
	c.random.Seed(m.seed+uint64(now), uint64(c.from.host)<<32|uint64(c.to.host)<<8|uint64(c.from.rail))
	for _, f := range m.faults {
		if f.spoils(c.from.host, c.to.host, c.from.rail, class, now) {
			c.causes = append(c.causes, f.cause)
		}
	}
	return c
}

// shows reports whether the pair has a fault of one of the causes, and notes that a test has met it.
func (c *call) shows(causes ...finding.Cause) bool {
	isThere := slices.ContainsFunc(c.causes, func(cause finding.Cause) bool { return slices.Contains(causes, cause) })
	if isThere {
		c.meet()
	}
	return isThere
}

func (c *call) meet() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isMet[c.from.rail] = true
}

// end adds a little noise to the time, so that no two calls end at once.
func (c *call) end(took time.Duration) {
	if c.takesTime {
		time.Sleep(took + time.Duration(c.random.Uint64()%uint64(took/8)))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isBusy[c.addrs[0]], c.isBusy[c.addrs[1]] = false, false
}

// draw returns how many of so many tries meet an event of that probability, which must be small.
func (c *call) draw(tries int, probability float64) (count int) {
	random := rand.New(&c.random)
	for at := random.ExpFloat64() / probability; at < float64(tries); at += random.ExpFloat64() / probability {
		count++
	}
	if count > 0 {
		c.meet()
	}
	return count
}

// These are the sizes of the made-up faults that lose packets.
const madeUpLossRate, madeUpDeadShare = 0.001, 1.0 / 32

func (m *madeUp) Survey(_ context.Context, near, far doctor.Member, plan doctor.SurveyPlan) (counts [2]doctor.Surveyed, _ error) {
	c, took := m.begin(&m.surveyed, near.Addr(), far.Addr(), plan.Class), 5*time.Millisecond+time.Duration(plan.Packets)*20*time.Microsecond
	for i := range counts {
		s := doctor.Surveyed{Flows: uint16(plan.Flows), Sent: uint32(plan.Packets)}
		if c.shows(finding.Blocked, finding.MTUBlackHole, finding.OneWay) {
			s.DeadFlows, s.Sent, took = s.Flows, 0, 250*time.Millisecond
		}
		if slices.Contains(c.causes, finding.BadPath) && !s.IsDead() {
			s.DeadFlows = uint16(c.draw(plan.Flows, madeUpDeadShare))
		}
		if slices.Contains(c.causes, finding.Loss) {
			s.Lost = uint32(c.draw(int(s.Sent), madeUpLossRate))
		}
		counts[i] = s
	}
	c.end(took)
	return counts, nil
}

func (m *madeUp) Measure(_ context.Context, _ string, test Test) (f Figures, err error) {
	c, took := m.begin(&m.measured, test.From.Addr(), test.To.Addr.Addr(), test.Class), 100*time.Millisecond
	noise := uint32(rand.NewPCG(uint64(c.from.host)<<8|uint64(c.from.rail), uint64(c.to.host)).Uint64() >> 40)
	f = Figures{LatencyUS: 3 + float64(noise%97)/100, Gbps: 392 - float64(noise%89)/4}
	if noise%100 < m.crowded && !test.IsThorough {
		f.Gbps /= 2
	}
	for _, cause := range c.causes {
		if cause == finding.Slow {
			f.Gbps /= 2
		}
	}
	if test.IsPingOnly {
		f, took = Figures{}, 20*time.Millisecond
	}
	if c.shows(finding.Blocked, finding.MTUBlackHole, finding.OneWay, finding.Corruption) {
		f, took = Figures{Error: "validated pings: no answer from the peer in 1s", IsCorrupt: c.shows(finding.Corruption)}, time.Second
	}
	if m.measure != nil {
		err = m.measure(c.from.host, c.to.host, test, &f)
	}
	if test.IsThorough {
		took *= thoroughFactor
	}
	c.end(took)
	return f, err
}

func (m *madeUp) Examine(_ context.Context, near, far doctor.Member, class host.Class) (found []finding.Finding, _ error) {
	c := m.begin(&m.examined, near.Addr(), far.Addr(), class)
	for _, cause := range c.causes {
		if cause != finding.Slow && (cause != finding.BadPath || c.draw(probe.FlowCount, madeUpDeadShare) > 0) && c.shows(cause) {
			found = append(found, finding.Finding{Cause: cause, Hosts: []string{near.Name, far.Name}, Text: "The doctor saw it.",
				Cure: finding.NewCure(finding.BothHosts, "", "true")})
		}
	}
	c.end(1500 * time.Millisecond)
	return found, nil
}

func (*madeUp) TestLoopback(context.Context, doctor.LoopbackPlan) (*doctor.Loopback, error) {
	return nil, errors.New("a made-up host has no GPU")
}

// named is the findings in short: "CAUSE HOST,HOST; ...", sorted.
func named(r *report.Report) string {
	var all []string
	for _, f := range r.Findings {
		all = append(all, strings.TrimSpace(string(f.Cause)+" "+strings.Join(f.Hosts, ",")))
	}
	slices.Sort(all)
	return strings.Join(all, "; ")
}

func countOf(r *report.Report, state report.State) (count int) {
	for _, p := range r.Pairs {
		if p.State == state {
			count++
		}
	}
	return count
}

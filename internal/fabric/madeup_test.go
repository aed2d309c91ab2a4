package fabric

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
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
	inAgent scope = "agent" // which never starts
)

type fault struct {
	scope scope
	cause finding.Cause
	hosts []int
	rail  int
}

func (f fault) spoils(a, b, rail int) bool {
	hasA, hasB := slices.Contains(f.hosts, a), slices.Contains(f.hosts, b)
	switch {
	case f.scope != inHost && f.rail != rail:
		return false
	case f.scope == inLink:
		return hasA && hasB
	}
	return hasA != hasB
}

// A madeUp is a Cluster of NICs whose answers are worked out, and which checks how it is called.
type madeUp struct {
	hosts, rails int
	faults       []fault
	// crowded is how many in a hundred directions are slow, unless they are tested with nothing beside them.
	crowded uint32
	// describe and measure may change the answers.
	describe func(host int, a *Arrival)
	measure  func(from, to int, test Test, f *Figures) error

	arrivals chan Arrival
	mu       sync.Mutex
	isBusy   map[netip.Addr]bool
	// measured and examined count the calls, and misuse is the first that was wrong.
	measured, examined int
	misuse             string
}

func hostName(host int) string { return fmt.Sprintf("node%02d", host+1) }

func addrOf(host, rail int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(rail), byte(host >> 8), byte(host)})
}

func placeOf(addr netip.Addr) (host, rail int) {
	b := addr.As4()
	return int(b[2])<<8 | int(b[3]), int(b[1])
}

func nicAt(addr netip.Addr, rail int) Candidate {
	return Candidate{Endpoint: host.Endpoint{
		Addrs: []netip.Prefix{netip.PrefixFrom(addr, 16)}, Interface: fmt.Sprint("eth", rail), MTU: 9000, Gbps: 400,
		Device: fmt.Sprint("nic", rail), Port: 1, Transport: verbs.RoCE, Firmware: "28.1", Kind: host.NIC,
	}}
}

func (m *madeUp) arrival(host int) Arrival {
	a := Arrival{Host: hostName(host), Version: "1"}
	a.CPUs = 64
	for rail := range m.rails {
		a.Ports = append(a.Ports, nicAt(addrOf(host, rail), rail))
	}
	if slices.ContainsFunc(m.faults, func(f fault) bool { return f.scope == inAgent && f.hosts[0] == host }) {
		a = Arrival{Host: a.Host, Err: &rpc.LostError{Server: a.Host, Reason: "no route to host"}}
	}
	if m.describe != nil {
		m.describe(host, &a)
	}
	return a
}

func (m *madeUp) run(ctx context.Context, options Options) (*report.Report, error) {
	m.arrivals, m.isBusy = make(chan Arrival, m.hosts), make(map[netip.Addr]bool)
	m.rails = max(m.rails, 1)
	for host := range m.hosts {
		options.Hosts = append(options.Hosts, hostName(host))
		m.arrivals <- m.arrival(host)
	}
	options.Started, options.Progress = time.Now(), func(string, int, int) {}
	r, err := Run(ctx, m, options)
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

func (m *madeUp) Serve(context.Context, string, host.Endpoint) (uint16, error) { return 9999, nil }

// occupy returns what ends the call.
func (m *madeUp) occupy(calls *int, a, b netip.Addr) func() {
	m.mu.Lock()
	defer m.mu.Unlock()
	*calls++
	if m.isBusy[a] || m.isBusy[b] {
		m.misuse = fmt.Sprintf("%v or %v was in two tests at once", a, b)
	}
	m.isBusy[a], m.isBusy[b] = true, true
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.isBusy[a], m.isBusy[b] = false, false
	}
}

func (m *madeUp) causes(from, to netip.Addr) (causes []finding.Cause) {
	a, rail := placeOf(from)
	b, _ := placeOf(to)
	for _, f := range m.faults {
		if f.spoils(a, b, rail) {
			causes = append(causes, f.cause)
		}
	}
	return causes
}

func (m *madeUp) Measure(_ context.Context, _ string, test Test) (f Figures, err error) {
	defer m.occupy(&m.measured, test.From.Addr(), test.To.Addr())()
	hash := fnv.New32a()
	_, _ = hash.Write(append(test.From.Addr().AsSlice(), test.To.Addr().AsSlice()...))
	noise := hash.Sum32() >> 8
	f = Figures{LatencyUS: 3 + float64(noise%97)/100, Gbps: 392 - float64(noise%89)/4}
	if noise%100 < m.crowded && !test.IsThorough {
		f.Gbps /= 2
	}
	for _, cause := range m.causes(test.From.Addr(), test.To.Addr()) {
		switch {
		case f.Error != "":
		case cause == finding.Slow:
			f.Gbps /= 2
		case cause == finding.Loss:
			f.Retransmissions = 40
		default:
			f = Figures{Error: "validated pings: no answer from the peer in 1s", IsCorrupt: cause == finding.Corruption}
		}
	}
	if m.measure != nil {
		from, _ := placeOf(test.From.Addr())
		to, _ := placeOf(test.To.Addr())
		err = m.measure(from, to, test, &f)
	}
	return f, err
}

func (m *madeUp) Examine(_ context.Context, near, far doctor.Member) (found []finding.Finding, err error) {
	defer m.occupy(&m.examined, near.Addr, far.Addr)()
	for _, cause := range m.causes(near.Addr, far.Addr) {
		if cause != finding.Slow {
			found = append(found, finding.Finding{Cause: cause, Hosts: []string{near.Name, far.Name}, Text: "The doctor saw it.",
				Cure: finding.NewCure(finding.BothHosts, "", "true")})
		}
	}
	return found, nil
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

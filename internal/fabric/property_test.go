package fabric

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

// A shape says how the rails of a made-up cluster are addressed.
type shape string

const (
	subnetPerRail shape = "a subnet for each rail"
	routed        shape = "routed /31 links"
	oneSubnet     shape = "all NICs in one subnet"
	linkLocal     shape = "169.254/16"
	withoutIP     shape = "InfiniBand without IP"
	ring          shape = "a ring with no switch"
)

// An extra is a port that a healthy host has and does not use.
type extra int

const (
	managementBond extra = 1 << iota
	sparePort
	portWithNoAddress
	deviceOfAnotherPod
)

// snapshotOf returns a healthy host. On a ring, nic0 leads to the next host and nic1 to the one before.
func snapshotOf(s shape, extras extra, number, hosts, rails int) host.Snapshot {
	snapshot := host.Snapshot{Name: hostName(number)}
	add := func(transport verbs.Transport, state string, own netip.Prefix) *host.Interface {
		n := len(snapshot.Devices)
		link := host.Interface{Name: fmt.Sprint("eth", n), MTU: 9000, IsUp: true}
		p := host.Port{Port: 1, State: state, Gbps: 400, MTU: 4096, Interface: link.Name, Link: link.Name}
		if own.IsValid() {
			link.Addrs, p.Addrs = []netip.Prefix{own}, []netip.Addr{own.Addr()}
		} else if transport == verbs.InfiniBand {
			p.LID, p.GIDs = 1+number*rails+n, []host.GID{{Type: "IB", Addr: netip.AddrFrom16([16]byte{0xfe, 0x80, 14: byte(n), 15: byte(number)})}}
		}
		pcie := sysfs.PCIe{Speed: 32, Width: 16, MaxSpeed: 32, MaxWidth: 16}
		snapshot.Devices = append(snapshot.Devices,
			host.Device{Name: fmt.Sprint("nic", n), Transport: transport, PCIe: pcie, Ports: []host.Port{p}})
		snapshot.Interfaces = append(snapshot.Interfaces, link)
		return &snapshot.Interfaces[n]
	}
	v4 := func(a, b, c, d, bits int) netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(a), byte(b), byte(c), byte(d)}), bits)
	}
	for rail := range rails {
		switch s {
		case subnetPerRail:
			add(verbs.RoCE, "active", v4(10, rail, 0, 1+number, 24))
		case routed:
			add(verbs.RoCE, "active", v4(10, rail, number, 1, 31)).Gateways = []netip.Addr{v4(10, rail, number, 0, 31).Addr()}
		case oneSubnet:
			add(verbs.RoCE, "active", v4(10, 0, rail, 1+number, 16))
		case linkLocal:
			add(verbs.RoCE, "active", v4(169, 254, rail, 1+number, 24))
		case withoutIP:
			add(verbs.InfiniBand, "active", netip.Prefix{})
		case ring:
			add(verbs.RoCE, "active", v4(10, 9, (number+hosts-rail)%hosts, 1+rail, 30))
		}
	}
	if extras&managementBond != 0 {
		link := add(verbs.RoCE, "active", v4(192, 168, 0, 1+number, 24))
		link.Bond, link.HasDefaultRoute = link.Name, true
	}
	if extras&sparePort != 0 {
		add(verbs.RoCE, "down", netip.Prefix{})
	}
	if extras&portWithNoAddress != 0 {
		add(verbs.RoCE, "active", netip.Prefix{})
	}
	if extras&deviceOfAnotherPod != 0 {
		snapshot.Devices = append(snapshot.Devices, host.Device{Name: "other", Error: "not given", Obstacle: ibverbs.NotGranted})
	}
	return snapshot
}

// A trial is a made-up cluster, with its faults.
type trial struct {
	shape
	extras  extra
	options Options
	*madeUp
}

func (c trial) String() string {
	return fmt.Sprintf("%d hosts, %d rails, %s, quick %v, parallel %d, faults %v", c.hosts, c.rails,
		c.shape, c.options.IsQuick, c.options.Parallel, c.faults)
}

func pick[T comparable](random *rand.Rand, all ...T) T { return all[random.IntN(len(all))] }

func drawTrial(seed uint64) trial {
	random := rand.New(rand.NewPCG(seed, 0))
	c := trial{shape: pick(random, subnetPerRail, routed, oneSubnet, linkLocal, withoutIP, ring), extras: extra(random.IntN(16))}
	c.madeUp = &madeUp{hosts: 3 + random.IntN(10), rails: 1 + random.IntN(2), takesTime: true, seed: seed}
	if c.shape == ring {
		c.rails = 2
	}
	c.options = Options{IsQuick: random.IntN(4) == 0, Parallel: pick(random, 0, 0, 1, 2)}
	c.snapshot = func(number int) host.Snapshot { return snapshotOf(c.shape, c.extras, number, c.hosts, c.rails) }
	// Most hosts must be healthy, or there is no telling who is at fault.
	free := random.Perm(c.hosts)[:(c.hosts-1)/2]
	for range random.IntN(4) {
		f := fault{scope: pick(random, inPort, inPort, inHost, inLink, inGroup, inRail, inAgent), rail: random.IntN(c.rails)}
		f.cause = pick(random, finding.Blocked, finding.MTUBlackHole, finding.Corruption, finding.Slow, finding.Loss, finding.BadPath)
		size := 1
		switch f.scope {
		case inAgent:
			f.cause = pick(random, finding.Unreachable, finding.NotTested)
		case inLink:
			size = 2
		case inGroup:
			// A loss between two groups of hosts lies in the switches, and is reported as a fault of the pairs that show it.
			size, f.cause = 2+random.IntN(max(len(free)-1, 1)), pick(random, finding.Blocked, finding.MTUBlackHole)
		case inRail:
			size, f.cause = 0, finding.Blocked
		case inPort, inHost:
		}
		if len(free) < size {
			continue
		}
		if c.shape == oneSubnet || c.shape == ring { // A fault of this model knows only the rail of the sender.
			f.rail = everyRail
		}
		f.hosts, free = free[:size], free[size:]
		// A fault comes and goes up to twice, within about the time that the run takes.
		for now, changes := time.Duration(0), random.IntN(5); len(f.spells) < changes; f.spells = append(f.spells, now) {
			now += time.Duration(random.ExpFloat64() * float64(time.Duration(c.hosts*pick(random, 30, 200, 600))*time.Millisecond))
		}
		if f.spells != nil && random.IntN(4) == 0 {
			f.spells[0] = 0
		}
		if f.scope != inAgent && c.shape != withoutIP && f.cause == finding.Blocked && random.IntN(6) == 0 {
			f.tos = 106
		}
		c.faults = append(c.faults, f)
	}
	return c
}

// mayBeNamed reports whether a host has a fault. On a cable, the two ends cannot be told apart.
func (c trial) mayBeNamed(name string) bool {
	number := numberIn(name) - 1
	return slices.ContainsFunc(c.faults, func(f fault) bool {
		isNeighbour := func(other int) bool { return (number+1)%c.hosts == other || (other+1)%c.hosts == number }
		onCable := c.shape == ring && (f.scope == inRail || slices.ContainsFunc(f.hosts, isNeighbour))
		return slices.Contains(f.hosts, number) || onCable
	})
}

// complaint returns what is wrong with a report, or "".
func (c trial) complaint(r *report.Report) string {
	for _, f := range r.Findings {
		for _, name := range f.Hosts {
			if !c.mayBeNamed(name) && f.Cause != finding.NotTested {
				return "it names the bystander " + name + ": " + f.Text
			}
		}
	}
	lacksAgent := slices.ContainsFunc(c.faults, func(f fault) bool { return f.scope == inAgent })
	switch {
	case (len(c.isMet) > 0 || lacksAgent) && r.Verdict == finding.Passed:
		return "it passes a fault that a test has met"
	case c.faults == nil && r.Verdict != finding.Passed:
		return "it does not pass a healthy cluster: " + r.Findings[0].Text
	}
	// A lasting fault of one host, with nothing else going on, must be an error that names that host.
	if f := c.faults; len(f) == 1 && f[0].spells == nil && f[0].tos == 0 &&
		(f[0].scope == inPort || f[0].scope == inHost) && !c.options.IsQuick {
		isNamed := func(found finding.Finding) bool {
			return found.IsError() && slices.Contains(found.Hosts, hostName(f[0].hosts[0]))
		}
		if !slices.ContainsFunc(r.Findings, isNamed) && (c.shape != ring || f[0].cause != finding.Slow) {
			return "it does not name the host at fault"
		}
	}
	return ""
}

// The variable CASES sets the number of cases, and FIRST_CASE the seed of the first.
func TestNoFaultThatWasMetPassesAndNoBystanderIsNamed(t *testing.T) {
	cases, _ := strconv.ParseUint(cmp.Or(os.Getenv("CASES"), "1000"), 10, 64)
	first, _ := strconv.ParseUint(os.Getenv("FIRST_CASE"), 10, 64)
	failures := 0
	for seed := first; seed < first+cases && failures < 20; seed++ {
		c, complaint := drawTrial(seed), ""
		synctest.Test(t, func(t *testing.T) {
			if r, err := c.run(t.Context(), c.options); err != nil {
				complaint = err.Error()
			} else if wrong := c.complaint(r); wrong != "" {
				complaint = wrong + "\nThe findings are: " + named(r)
			}
		})
		if complaint != "" {
			failures++
			t.Errorf("FIRST_CASE=%d (%v): %s", seed, c, complaint)
		}
	}
}

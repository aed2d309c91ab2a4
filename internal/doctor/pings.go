package doctor

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/krping"
)

const (
	// smallPing fits the buffer of any server. largePing is several packets on any link.
	smallPing, largePing = 64, 16 << 10
	// pingDepth is enough for one ping, and keeps the memory of many connections small.
	pingDepth = 16

	// manyFlows connections miss one bad path in eight in one run of 70. fewFlows are enough after datagrams have tried every flow.
	manyFlows, fewFlows = 32, 4
	// leastAtOnce is the smallest batch. Eight connections miss one bad path in three in one run of 26.
	leastAtOnce = 8
	// A batch of connections takes about batchTime, and no batch is begun after samplingTime.
	batchTime, samplingTime = 2 * time.Second, 3 * time.Second

	// firstTimeout allows for one retransmitted SYN. A ping that fails is repeated with a longer timeout, in case a host was busy.
	firstTimeout, smallRetryTimeout, largeRetryTimeout = 1500 * time.Millisecond, 3500 * time.Millisecond, 3 * time.Second
	// A run of large pings ends at whichever of these comes first.
	largeCount, largeDuration = 200, 200 * time.Millisecond

	// A ping has the server to itself for three times as long as a first ping took, within these bounds.
	leastStagger, mostStagger = 40 * time.Millisecond, 500 * time.Millisecond
)

// A pingResult is how one connection has fared.
type pingResult struct {
	probe.Result
	size int
	port uint16
}

func (p pingResult) isSilent() bool { return p.FailedWith(finding.Unreachable) }
func (p pingResult) isRefused() bool {
	return p.FailedWith(finding.NoListener) && !p.Failure.IsRejection
}

type pingRound []pingResult

func (r pingRound) count(matches func(pingResult) bool) (n int) {
	for _, p := range r {
		if matches(p) {
			n++
		}
	}
	return n
}

func (r pingRound) allPassed() bool { return r.count(pingResult.Passed) == len(r) }

// ping returns a connection of validated pings to a port of the far host. A count of 0 is endless.
func (r *results) ping(port uint16, size, count int, timeout time.Duration) probe.Spec {
	server := probe.Contact{Addr: netip.AddrPortFrom(r.target.Addr, port), Mailbox: r.mailbox}
	if r.here.ByLID {
		server.Addr = netip.AddrPortFrom(r.there.Addr, port)
	}
	path := probe.PathTo(server, r.here.Endpoint, r.class().Class)
	path.From = r.here.Addr // It has the zone of a link-local address.
	return probe.Spec{
		Path:    path,
		Traffic: probe.Traffic{Kind: krping.Ping, Size: size, Count: count, Depth: pingDepth, Validate: true, Timeout: timeout},
	}
}

func (r *results) stagger() time.Duration {
	return min(max(3*r.firstPingTook, leastStagger), mostStagger)
}

// runPings returns nothing of a round that was cut short.
func (c *check) runPings(ctx context.Context, specs []probe.Spec) (round pingRound, err error) {
	outcomes, err := call(ctx, c.agents[out], agent.RunProbes, agent.Batch{Specs: specs, Stagger: c.stagger()})
	for i, outcome := range outcomes[:min(len(outcomes), len(specs))] {
		round = append(round, pingResult{Result: outcome, size: specs[i].Size, port: specs[i].To.Port()})
	}
	return round, err
}

// smallPings makes many connections. If any of them fails, it makes as many again with a longer timeout.
func (c *check) smallPings(ctx context.Context) error {
	flows := manyFlows
	if c.rdma != nil || c.class().IsOptional {
		flows = fewFlows
	}
	atOnce := min(max(int(batchTime/c.stagger()), leastAtOnce), flows)
	for _, timeout := range []time.Duration{firstTimeout, smallRetryTimeout} {
		round, err := sampleFlows(flows, atOnce, func(n int) (pingRound, error) {
			return c.runPings(ctx, slices.Repeat([]probe.Spec{c.ping(c.serverPort, smallPing, 2, timeout)}, n))
		})
		if err != nil {
			return err
		}
		c.flows = append(c.flows, round)
		if round.allPassed() {
			break
		}
	}
	return nil
}

// sampleFlows makes further connections for as long as all of them pass and there is time.
func sampleFlows(flows, atOnce int, run func(n int) (pingRound, error)) (round pingRound, err error) {
	for start := time.Now(); len(round) < flows && round.allPassed() && time.Since(start) < samplingTime; {
		more, err := run(min(atOnce, flows-len(round)))
		if err != nil {
			return nil, err
		}
		round = append(round, more...)
	}
	return round, nil
}

// largePings runs a burst of large pings. If the burst fails it is repeated twice and, if it got no answer, so is each smaller size.
func (c *check) largePings(ctx context.Context) (err error) {
	burst := func(timeout time.Duration) probe.Spec {
		spec := c.ping(c.serverPort, largePing, largeCount, timeout)
		spec.Duration = largeDuration
		return spec
	}
	c.sizes, err = c.runPings(ctx, []probe.Spec{burst(firstTimeout)})
	if err != nil || c.sizes.allPassed() {
		return err
	}
	again := []probe.Spec{burst(largeRetryTimeout), burst(largeRetryTimeout)}
	if c.sizes[0].isSilent() {
		for _, size := range append(probe.PathMTUs(), largePing/2) {
			spec := c.ping(c.serverPort, size, 2, largeRetryTimeout)
			again = append(again, spec, spec)
		}
	}
	round, err := c.runPings(ctx, again)
	c.sizes = append(c.sizes, round...)
	return err
}

func (p pingResult) isPortTaken() bool { return p.Failure != nil && p.Failure.IsPortTaken }

func (p pingResult) isLimited() bool { return p.Failure != nil && p.Failure.IsLimit }

package doctor

// Where no datagrams can count the loss, the retransmissions of busy connections measure it.

import (
	"context"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// streamPackets is enough to meet a loss of one in a thousand many times. A second round sends twice as many.
	streamPackets = 28000
	// These limit the first and the second round, on a slow link.
	firstStreamLimit, secondStreamLimit = time.Second, 2500 * time.Millisecond
	streamConnections                   = 8
	// maxCount bounds a figure that a peer has given.
	maxCount = 1 << 30
)

// A retransmissionRound is the loss that some connections have recovered from.
type retransmissionRound struct {
	counts [2]count
	// hasDirection is false if only one end could count. The first count then has both directions.
	hasDirection bool
}

func countOf(sent, lost uint64) count {
	return count{Sent: int(min(sent, maxCount)), Intact: int(min(sent, maxCount) - min(lost, sent, maxCount))}
}

// stream returns the traffic of the first or the second round.
func (r *results) stream(isSecond bool) agent.Stream {
	// On RoCE only a later packet of the same message shows a gap, because a timeout may be a busy peer's.
	// TCP knows which of its retransmissions were needless, so small pings will do there.
	size := max(r.largestPing(), smallPing)
	if r.here.Transport == verbs.IWARP {
		size = smallPing
	}
	const controlPackets, leastMTU = 4, 1024 // A ping has this many small packets in each direction.
	s := agent.Stream{
		EnoughPackets: streamPackets, Limit: firstStreamLimit,
		PacketsPerIteration: 2 * (controlPackets + uint64(size/max(r.routes[out].RDMAMTU, leastMTU))),
	}
	pairs := streamConnections / 2
	if isSecond { // One pair of large connections is too gentle to fill a queue.
		s.EnoughPackets, s.Limit, pairs = 2*streamPackets, secondStreamLimit, 1
	}
	ping := r.ping(r.serverPort, size, 0, 2*s.Limit)
	s.Stagger, s.Specs = r.stagger(), slices.Repeat([]probe.Spec{ping}, streamConnections)
	if size > smallPing {
		// A ping's data goes out as the answer to a Read, and this end is not told of gaps in such an answer.
		// It is told of gaps in its Sends, which only a krpingd server takes.
		sends := ping
		sends.Kind, sends.Op, sends.Depth, sends.Validate = krping.Bandwidth, verbs.OpSend, 1, false
		s.Specs = slices.Repeat([]probe.Spec{ping, sends}, pairs)
	}
	return s
}

// countRetransmissions stores nothing if the device shows no retransmissions. A first round that has lost packets is confirmed by a second.
func (c *check) countRetransmissions(ctx context.Context) error {
	for _, isSecond := range []bool{false, true} {
		round, err := c.runStream(ctx, c.stream(isSecond))
		if err != nil || round.counts[out].Sent == 0 {
			return err
		}
		c.retransmissions = append(c.retransmissions, round)
		if round.counts[out].lost()+round.counts[back].lost() == 0 {
			break
		}
	}
	return nil
}

func (c *check) runStream(ctx context.Context, s agent.Stream) (round retransmissionRound, err error) {
	before, err := c.readStreamCounters(ctx)
	if err != nil {
		return round, err
	}
	done, err := call(ctx, c.agents[out], agent.StartStream, s)
	if err != nil {
		return round, err
	}
	after, err := c.readStreamCounters(ctx) // The counts of a TCP connection end with it.
	if err == nil {
		_, err = call(ctx, c.agents[out], agent.StopStream, rpc.None{})
	}
	return retransmissionsIn(before, after, done, s.PacketsPerIteration), err
}

func (c *check) readStreamCounters(ctx context.Context) (counters [2]agent.Counters, err error) {
	for dir, a := range c.agents {
		if a != nil && err == nil {
			counters[dir], err = call(ctx, a, agent.ReadCounters, agent.CountersRequest{ServerPort: c.serverPort})
		}
	}
	return counters, err
}

// retransmissionsIn uses the best evidence that the device has: its counts for each connection, those of TCP, or those of its port.
func retransmissionsIn(before, after [2]agent.Counters, done probe.Result, packetsPerPing uint64) (r retransmissionRound) {
	overflows := uint64(risen(before[out].Overflows, after[out].Overflows, maxCount))
	switch p := done.Packets; {
	case p != nil:
		r.counts[out] = countOf(p.Sent+p.Received, p.Gaps-min(p.Gaps, overflows+p.ChecksumErrors))
		r.counts[out].Corrupted = int(p.ChecksumErrors)
		r.counts[out].Intact -= r.counts[out].Corrupted
	case after[out].Segments > 0:
		r.hasDirection = after[back].Segments > 0
		for dir, c := range after {
			r.counts[dir] = countOf(c.Segments, c.Retransmissions)
		}
	case before[out].Gaps != nil && after[out].Gaps != nil:
		r.counts[out] = countOf(done.Iterations*packetsPerPing, uint64(risen(*before[out].Gaps, *after[out].Gaps, maxCount)))
	}
	return r
}

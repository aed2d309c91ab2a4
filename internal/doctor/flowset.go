package doctor

import (
	"context"
	"errors"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/probe"
)

// A direction indexes what is measured in both directions.
type direction int

const (
	out  direction = iota // from the near end to the far end
	back                  // from the far end to the near end
)

var directions = []direction{out, back}

func (d direction) reverse() direction { return 1 - d }

// A count says what became of the packets of one direction. A packet that is in no other field was lost on the way.
type count struct {
	Sent, Intact, Corrupted, Overflowed int
	Heard                               probe.FlowMask
	// failedChecksum is how many of the corrupted packets the receiver's device or kernel has dropped.
	failedChecksum int
}

func (c count) arrived() int      { return c.Intact + c.Corrupted + c.Overflowed }
func (c count) lost() int         { return max(c.Sent-c.arrived(), 0) }
func (c count) lossRate() float64 { return float64(c.lost()) / float64(max(c.Sent, 1)) }

// A packetBatch is a number of packets in each direction, sent in bursts. Each burst is counted before the next is
// sent, so that no packet finds a full buffer.
type packetBatch struct {
	flows probe.FlowMask
	// size and large are as in [probe.Burst].
	size, large    int
	packets, burst int
	// The batch ends early after limit, or once enoughLost packets are missing. Either may be 0.
	limit      time.Duration
	enoughLost int
	// anyWillDo ends the wait for late packets once one has arrived in each direction. outOnly has the far end send nothing.
	anyWillDo, outOnly bool
}

// A flowSet sends batches of packets between the joined flows of two agents.
type flowSet struct {
	agents [2]*remote
	medium probe.Medium
	// batch is the number of the latest batch.
	batch uint32
	// uncounted is how many packets the far end has sent since the near end last counted.
	uncounted int
	// counters is the last reading of the receiver's counters in each direction.
	counters [2]agent.Counters
}

// errAtFarEnd is matched by the error of openFlowSet if the far end could not open its flows.
var errAtFarEnd = errors.New("the far end has failed")

func openFlowSet(ctx context.Context, agents [2]*remote, medium probe.Medium, largest int) (s *flowSet, err error) {
	var addrs [2]probe.FlowAddrs
	for _, dir := range directions {
		addrs[dir], err = call(ctx, agents[dir], agent.OpenFlows, agent.FlowsRequest{Medium: medium, Largest: largest})
		if err != nil && dir == back {
			return nil, errno.Tag(err, errAtFarEnd)
		} else if err != nil {
			return nil, err
		}
	}
	for _, dir := range directions {
		if _, err := call(ctx, agents[dir], agent.JoinFlows, addrs[dir.reverse()]); err != nil {
			return nil, err
		}
	}
	s = &flowSet{agents: agents, medium: medium}
	return s, s.explainLoss(ctx, new([2]count))
}

// A late packet is given up after quietPolls polls in which nothing has arrived. Each pause is pollPause longer than
// the one before. The polls are counted and not timed, so that they last longer on a busy machine.
const quietPolls, pollPause = 4, 20 * time.Millisecond

func missingIn(counts [2]count) int { return max(counts[out].lost(), counts[back].lost()) }

func (s *flowSet) run(ctx context.Context, b packetBatch) (counts [2]count, err error) {
	s.batch++
	start, burst := time.Now(), min(b.burst, b.flows.Count()*probe.BurstPerFlow)
	hasEnough := func() bool { return b.enoughLost > 0 && missingIn(counts) >= b.enoughLost }
	for sent := 0; sent < b.packets && err == nil; sent += burst {
		if hasEnough() {
			err = s.explainLoss(ctx, &counts)
		}
		if err != nil || hasEnough() || b.limit > 0 && time.Since(start) > b.limit {
			break
		}
		next := probe.Burst{Flows: b.flows, First: sent, Count: min(burst, b.packets-sent), Size: b.size, Large: b.large}
		err = s.exchange(ctx, next, b.outOnly, &counts)
	}
	if err == nil {
		err = s.awaitLatePackets(ctx, b.anyWillDo, &counts)
	}
	if err == nil && missingIn(counts) > 0 {
		err = s.explainLoss(ctx, &counts)
	}
	return counts, err
}

func (s *flowSet) awaitLatePackets(ctx context.Context, anyWillDo bool, counts *[2]count) error {
	isDone := func() bool {
		return missingIn(*counts) == 0 || anyWillDo && counts[out].arrived() > 0 && counts[back].arrived() > 0
	}
	err := s.catchUp(ctx, counts)
	for quiet := 0; err == nil && !isDone() && quiet < quietPolls; quiet++ {
		before := *counts
		if err = timeout.Sleep(ctx, time.Duration(quiet)*pollPause); err == nil {
			err = s.exchange(ctx, probe.Burst{}, false, counts)
		}
		if *counts != before {
			quiet = 0
		}
	}
	return err
}

// exchange sends a burst in each direction. Each end first counts what the other end has sent. The call follows
// those packets, so most of them have arrived by then.
func (s *flowSet) exchange(ctx context.Context, b probe.Burst, outOnly bool, counts *[2]count) error {
	if err := s.countAndSend(ctx, out, b, counts); err != nil {
		return err
	}
	counts[out].Sent += b.Count
	if outOnly {
		b = probe.Burst{}
	}
	s.uncounted = b.Count
	return s.countAndSend(ctx, back, b, counts)
}

// countAndSend has the sender of one direction count the packets of the other direction, and send a burst.
func (s *flowSet) countAndSend(ctx context.Context, dir direction, b probe.Burst, counts *[2]count) error {
	b.Batch = s.batch
	tally, err := call(ctx, s.agents[dir], agent.Exchange, b)
	c := &counts[dir.reverse()]
	c.Intact, c.Corrupted, c.Heard = tally.Intact(), int(tally.Corrupted)+c.failedChecksum, tally.Heard()
	if dir == out {
		c.Sent, s.uncounted = c.Sent+s.uncounted, 0
	}
	return err
}

// catchUp counts the far end's last burst.
func (s *flowSet) catchUp(ctx context.Context, counts *[2]count) error {
	if s.uncounted == 0 {
		return nil
	}
	return s.countAndSend(ctx, out, probe.Burst{}, counts)
}

// explainLoss asks each receiver how many of the missing packets it has dropped itself.
func (s *flowSet) explainLoss(ctx context.Context, counts *[2]count) error {
	if err := s.catchUp(ctx, counts); err != nil {
		return err
	}
	for _, dir := range directions {
		now, err := call(ctx, s.agents[dir.reverse()], agent.ReadCounters, agent.CountersRequest{Medium: s.medium})
		if err != nil {
			return err
		}
		c, before := &counts[dir], s.counters[dir]
		failed := risen(before.ChecksumErrors, now.ChecksumErrors, c.lost())
		c.Corrupted, c.failedChecksum = c.Corrupted+failed, c.failedChecksum+failed
		c.Overflowed += risen(before.Overflows, now.Overflows, c.lost())
		s.counters[dir] = now
	}
	return nil
}

// risen returns how much a counter has risen, up to most.
func risen(before, now uint64, most int) int { return int(min(max(now, before)-before, uint64(most))) }

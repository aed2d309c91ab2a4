package doctor

import (
	"cmp"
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
	// The batch ends early after limit, or once enoughLost packets are lost. Either may be 0.
	limit      time.Duration
	enoughLost int
	// window, unless 0, is how many packets may be missing before the sender waits for them, so that a slow link sets the pace.
	window int
	// expectsSilence ends those waits once one of them has brought no packet, because the flows are then dead and not slow.
	expectsSilence bool
	// anyWillDo ends the wait for late packets once one has arrived in each direction. outOnly has the far end send nothing.
	anyWillDo, outOnly bool
}

// A flowSet sends batches of packets between the joined flows of two agents.
type flowSet struct {
	agents [2]*remote
	spec   probe.FlowSpec
	// batch is the number of the latest batch.
	batch uint32
	// uncounted is how many packets have been sent in each direction since its receiver last counted.
	uncounted [2]int
	// counters is the last reading of the receiver's counters in each direction.
	counters [2]agent.Counters
}

// errAtFarEnd is matched by the error of openFlowSet if the far end could not open its flows.
var errAtFarEnd = errors.New("the far end has failed")

func openFlowSet(ctx context.Context, agents [2]*remote, spec probe.FlowSpec) (s *flowSet, err error) {
	var addrs [2]probe.FlowAddrs
	for _, dir := range directions {
		addrs[dir], err = call(ctx, agents[dir], agent.OpenFlows, spec)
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
	s = &flowSet{agents: agents, spec: spec}
	return s, s.explainLoss(ctx, new([2]count))
}

// A late packet is given up after quietPolls polls in which nothing has arrived. Each pause is pollPause longer than
// the one before. The polls are counted and not timed, so that they last longer on a busy machine.
const quietPolls, pollPause = 4, 20 * time.Millisecond

func missingIn(counts [2]count) int { return max(counts[out].lost(), counts[back].lost()) }

// fullSize returns a batch of packets of one size. Its bursts have about burstBytes.
func fullSize(flows probe.FlowMask, size, packets, burstBytes int) packetBatch {
	const window = 32
	burst := min(max(burstBytes/size, 4), window)
	return packetBatch{flows: flows, size: size, packets: packets, burst: burst, window: window}
}

// A gentle burst fits the smallest queue of a switch. A brisk burst fits the buffer of a socket that has the default size.
const gentleBytes, briskBytes = 48 << 10, 128 << 10

// A batchRun is a batch while it is being sent.
type batchRun struct {
	packetBatch
	counts [2]count
	// lost is how many packets of each direction have been given up, and missing is how many were missing at the last count.
	lost, missing [2]int
}

func (s *flowSet) run(ctx context.Context, b packetBatch) (_ [2]count, err error) {
	s.batch++
	b.burst = min(b.burst, b.flows.Count()*s.spec.Depth/2) // Half of a flow's room is for late packets.
	r, start := &batchRun{packetBatch: b}, time.Now()
	for sent := 0; sent < b.packets && err == nil; sent += b.burst {
		if b.enoughLost > 0 && max(r.lost[out], r.lost[back]) >= b.enoughLost || b.limit > 0 && time.Since(start) > b.limit {
			break
		}
		next := probe.Burst{Flows: b.flows, First: sent, Count: min(b.burst, b.packets-sent), Size: b.size, Large: b.large}
		for _, dir := range directions {
			if dir == back && b.outOnly {
				next = probe.Burst{}
			}
			if err == nil {
				err = s.countAndSend(ctx, dir, next, &r.counts)
			}
			if err == nil && r.isBehind(dir.reverse()) {
				err = s.settle(ctx, r)
			}
		}
	}
	if err == nil {
		err = s.settle(ctx, r)
	}
	return r.counts, err
}

// isBehind follows a count of one direction. It reports whether the sender must wait, because most of its last burst
// is missing, or because a whole window is.
func (r *batchRun) isBehind(dir direction) bool {
	before := r.missing[dir]
	r.missing[dir] = r.counts[dir].lost()
	return r.window > 0 && (2*(r.missing[dir]-before) > r.burst || r.missing[dir]-r.lost[dir] >= r.window)
}

func (r *batchRun) hasNewLoss() bool {
	return r.counts[out].lost() > r.lost[out] || r.counts[back].lost() > r.lost[back]
}

// settle waits for the packets that are missing, asks the receivers about any that do not come, and gives those up.
func (s *flowSet) settle(ctx context.Context, r *batchRun) error {
	err := s.awaitLatePackets(ctx, r)
	if r.expectsSilence && r.hasNewLoss() {
		r.window = 0
	}
	if err == nil && r.hasNewLoss() {
		err = s.explainLoss(ctx, &r.counts)
	}
	r.lost = [2]int{r.counts[out].lost(), r.counts[back].lost()}
	r.missing = r.lost
	return err
}

func (s *flowSet) awaitLatePackets(ctx context.Context, r *batchRun) error {
	counts := &r.counts
	isDone := func() bool {
		return !r.hasNewLoss() || r.anyWillDo && counts[out].arrived() > 0 && counts[back].arrived() > 0
	}
	err := s.catchUp(ctx, counts)
	for quiet := 0; err == nil && !isDone() && quiet < quietPolls; quiet++ {
		before := *counts
		if err = timeout.Sleep(ctx, time.Duration(quiet)*pollPause); err == nil {
			err = cmp.Or(s.countAndSend(ctx, out, probe.Burst{}, counts), s.countAndSend(ctx, back, probe.Burst{}, counts))
		}
		if *counts != before {
			quiet = 0
		}
	}
	return err
}

// countAndSend has the sender of one direction count the packets of the other direction, and send a burst.
// The call follows those packets, so most of them have arrived by then.
func (s *flowSet) countAndSend(ctx context.Context, dir direction, b probe.Burst, counts *[2]count) error {
	b.Batch = s.batch
	tally, err := call(ctx, s.agents[dir], agent.Exchange, b)
	c := &counts[dir.reverse()]
	c.Intact, c.Corrupted, c.Heard = tally.Intact, tally.Corrupted+c.failedChecksum, tally.Heard
	c.Sent, s.uncounted[dir.reverse()] = c.Sent+s.uncounted[dir.reverse()], 0
	s.uncounted[dir] += b.Count
	return err
}

// catchUp counts the last burst of each direction.
func (s *flowSet) catchUp(ctx context.Context, counts *[2]count) (err error) {
	for _, dir := range directions {
		if s.uncounted[dir] > 0 && err == nil {
			err = s.countAndSend(ctx, dir.reverse(), probe.Burst{}, counts)
		}
	}
	return err
}

// explainLoss asks each receiver how many of the missing packets it has dropped itself.
func (s *flowSet) explainLoss(ctx context.Context, counts *[2]count) error {
	if err := s.catchUp(ctx, counts); err != nil {
		return err
	}
	for _, dir := range directions {
		now, err := call(ctx, s.agents[dir.reverse()], agent.ReadCounters, agent.CountersRequest{Medium: s.spec.Medium})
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

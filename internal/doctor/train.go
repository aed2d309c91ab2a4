package doctor

import (
	"context"
	"time"

	"github.com/krpingd/krpingd/internal/base/timeout"
)

// A direction indexes what is measured both ways.
type direction int

const (
	out  direction = iota // from the asker to the listener
	back                  // and the other way
)

var directions = []direction{out, back}

// A count is the fate of the packets of one direction. What is in none of the other fields was lost on the way.
type count struct {
	Sent, Intact, Damaged, Overflowed int
	Heard                             flowSet
	// failedChecksum is those of Damaged that the receiver's device or kernel has dropped.
	failedChecksum int
}

func (c count) arrived() int { return c.Intact + c.Damaged + c.Overflowed }
func (c count) lost() int    { return max(c.Sent-c.arrived(), 0) }

// A train is so many packets each way, in bursts. Each burst is counted before the next, so none finds a full buffer.
type train struct {
	flows       flowSet
	size, large int
	packets     int
	burst       int
	// limit, unless 0, ends it early. So do enoughLost missing packets.
	limit      time.Duration
	enoughLost int
	// anyWillDo ends the wait once a packet has arrived each way. outOnly has the listener send nothing.
	anyWillDo, outOnly bool
}

// A track runs trains between the joined flows of two agents.
type track struct {
	// ends has the sender of each direction.
	ends   [2]asker
	medium medium
	trains uint32
	// read is the last reading of each receiver's counters.
	read [2]counters
}

func openTrack(ctx context.Context, ends [2]asker, m medium, largest int) (*track, error) {
	t := &track{ends: ends, medium: m}
	var addrs [2]flowAddrs
	for i, end := range ends {
		a, err := end.ask(ctx, question{Op: opOpen, Medium: m, Largest: largest})
		if err != nil {
			return nil, err
		}
		addrs[i] = a.Flows
	}
	for i, end := range ends {
		if _, err := end.ask(ctx, question{Op: opJoin, Flows: addrs[1-i]}); err != nil {
			return nil, err
		}
	}
	return t, t.explain(ctx, new([2]count))
}

// A straggler is given up after so many looks, with pauses between, in which nothing has arrived. They are counted
// and not timed, so that they last longer on a busy machine.
const quietLooks, lookPause = 4, 20 * time.Millisecond

func (t *track) run(ctx context.Context, tr train) (counts [2]count, err error) {
	t.trains++
	start, step := time.Now(), min(tr.burst, tr.flows.count()*flowDepth/2)
	missing := func() int { return max(counts[out].lost(), counts[back].lost()) }
	for sent := 0; sent < tr.packets && err == nil; sent += step {
		hasEnough := func() bool { return tr.enoughLost > 0 && missing() >= tr.enoughLost }
		if hasEnough() {
			err = t.explain(ctx, &counts)
		}
		if err != nil || hasEnough() || tr.limit > 0 && time.Since(start) > tr.limit {
			break
		}
		b := burst{Flows: tr.flows, First: sent, Count: min(step, tr.packets-sent), Size: tr.size, Large: tr.large}
		err = t.exchange(ctx, b, tr.outOnly, &counts)
	}
	isDone := func() bool {
		return missing() == 0 || tr.anyWillDo && counts[out].arrived() > 0 && counts[back].arrived() > 0
	}
	for quiet := 0; err == nil && !isDone() && quiet < quietLooks; quiet++ {
		before := counts
		if err = timeout.Sleep(ctx, time.Duration(quiet)*lookPause); err == nil {
			err = t.exchange(ctx, burst{}, false, &counts)
		}
		if counts != before {
			quiet = 0
		}
	}
	if err == nil && missing() > 0 {
		err = t.explain(ctx, &counts)
	}
	return counts, err
}

// exchange sends a burst each way. The question and its answer follow the bursts, so most have arrived when they are counted.
func (t *track) exchange(ctx context.Context, b burst, outOnly bool, counts *[2]count) error {
	q := question{Op: opExchange, Train: t.trains, Burst: b}
	if _, err := t.ends[out].ask(ctx, q); err != nil {
		return err
	}
	if outOnly {
		q.Burst = burst{}
	}
	far, err := t.ends[back].ask(ctx, q)
	if err != nil {
		return err
	}
	near, err := t.ends[out].ask(ctx, question{Op: opExchange, Train: t.trains})
	counts[out].Sent += b.Count
	counts[back].Sent += q.Burst.Count
	for dir, got := range [2]tally{far.Tally, near.Tally} {
		c := &counts[dir]
		c.Intact, c.Damaged, c.Heard = got.intact(), int(got.Damaged)+c.failedChecksum, got.heard()
	}
	return err
}

// explain asks each receiver how many of the missing packets it has dropped itself.
func (t *track) explain(ctx context.Context, counts *[2]count) error {
	for _, dir := range directions {
		a, err := t.ends[1-dir].ask(ctx, question{Op: opCounters, Medium: t.medium})
		if err != nil {
			return err
		}
		c, before, now := &counts[dir], t.read[dir], a.Counters
		failed := risen(before.Damaged, now.Damaged, c.lost())
		c.Damaged, c.failedChecksum = c.Damaged+failed, c.failedChecksum+failed
		c.Overflowed += risen(before.Overflows, now.Overflows, c.lost())
		t.read[dir] = now
	}
	return nil
}

func risen(before, now uint64, most int) int { return int(min(max(now, before)-before, uint64(most))) }

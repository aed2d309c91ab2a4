package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/krpingd/krpingd/verbs"
)

// A repairRound is the loss that connections have had to repair. Its counts have only Sent and Intact.
type repairRound struct {
	counts [2]count
	// hasDirection is false where one end alone was asked. It then has both directions in the first count.
	hasDirection bool
}

func countOf(sent, lost uint64) count {
	const most = 1 << 30 // a peer's figures may be anything
	return count{Sent: int(min(sent, most)), Intact: int(min(sent, most) - min(lost, sent, most))}
}

// measureRepairs is for a link on which no survey can count the loss. It leaves o alone if the device shows none.
func (e *examination) measureRepairs(ctx context.Context, p pinger, size int) error {
	// On RoCE only a later packet shows a gap, since a timeout may be a busy peer's. TCP knows its needless retransmits.
	if e.here.Transport == verbs.IWARP {
		size = pingSize
	}
	perPing, packets := 2*(4+uint64(size/max(e.routes[out].RDMAMTU, 1024))), uint64(28000)
	isEnough := func(r streamResult) bool {
		return r.packets == nil && r.pings*perPing >= packets || r.packets != nil && r.packets.Sent+r.packets.Received >= packets
	}
	for round, limit := range []time.Duration{time.Second, 2500 * time.Millisecond} {
		pings := slices.Repeat([]ping{p.ping(size, 2*limit, "count=0")}, 8)
		if size > pingSize {
			// A ping's data goes out as the answer to a Read, whose gaps this end is not told of. It is of those in
			// Sends, which only a krpingd server takes. The second round is too gentle to fill a queue.
			pings = slices.Repeat([]ping{pings[0], p.ping(size, 2*limit, "bw,op=send,txdepth=1")}, []int{4, 1}[round])
		}
		var before, after [2]counters
		read := func(into *[2]counters) (err error) {
			for i := 0; i < len(e.ends) && e.ends[i] != nil && err == nil; i++ {
				var a answer
				a, err = e.ends[i].ask(ctx, question{Op: opCounters, Port: p.port})
				into[i] = a.Counters
			}
			return err
		}
		if err := read(&before); err != nil {
			return err
		}
		done, err := p.stream(ctx, pings, isEnough, limit, func() error { return read(&after) })
		if err != nil {
			return err
		}
		repairs := repairsIn(before, after, done, perPing)
		if repairs.counts[out].Sent == 0 {
			return nil
		}
		e.repairs = append(e.repairs, repairs)
		if repairs.counts[out].lost()+repairs.counts[back].lost() == 0 {
			break
		}
		packets *= 2
	}
	return nil
}

// repairsIn takes the best evidence that the device has. perPing is about how many packets a ping needs.
func repairsIn(before, after [2]counters, done streamResult, perPing uint64) (r repairRound) {
	packets := done.packets
	overflows := uint64(risen(before[out].Overflows, after[out].Overflows, 1<<30))
	switch {
	case packets != nil:
		gaps := packets.NAKsSent.Sequence + packets.NAKsReceived.Sequence
		r.counts[out] = countOf(packets.Sent+packets.Received, gaps-min(gaps, overflows+packets.ICRCErrors))
		r.counts[out].Damaged = int(packets.ICRCErrors)
		r.counts[out].Intact -= r.counts[out].Damaged
	case after[out].Segments > 0:
		r.hasDirection = after[back].Segments > 0
		for dir, c := range after {
			r.counts[dir] = countOf(c.Segments, c.Retransmits)
		}
	case before[out].Gaps != nil && after[out].Gaps != nil:
		r.counts[out] = countOf(done.pings*perPing, uint64(risen(*before[out].Gaps, *after[out].Gaps, 1<<30)))
	}
	return r
}

package doctor

import (
	"context"
	"slices"
	"time"
)

// rdmaSizes are the path MTUs.
var rdmaSizes = []int{256, 512, 1024, 2048, 4096}

// A survey is what trains have shown of one medium. It is filled in step by step, and each step is whole or absent.
type survey struct {
	// passing has the flows on which something has arrived. It is valid once isMapped is set.
	passing  [2]flowSet
	isMapped bool
	// allowed is the largest size that both ends allow. hole is nil if that arrives.
	allowed int
	hole    *hole
	// narrow has the flows that carry small packets, and none of the size that the others do.
	narrow [2]flowSet
	// isHopeless says that it loses so much that the two doctors can hardly talk.
	isHopeless bool
	// loss has a first round and, if that lost any, a gentler one.
	loss [][2]count
	// damaged counts the packets that arrived changed, and damagedTrains the trains that had any.
	sent, damaged [2]int
	damagedTrains int
}

// A hole lets packets of one size through, and not those of the next.
type hole struct {
	passes, fails int
	swallows      [2]bool
}

func (s *survey) good() flowSet {
	return s.passing[out] & s.passing[back] &^ (s.narrow[out] | s.narrow[back])
}

// largest is the largest size that arrives.
func (s *survey) largest() int {
	if s.hole != nil {
		return s.hole.passes
	}
	return s.allowed
}

// A surveyor fills in a survey.
type surveyor struct {
	*track
	*survey
}

func (s surveyor) send(ctx context.Context, tr train) ([2]count, error) {
	counts, err := s.run(ctx, tr)
	for dir, c := range counts {
		s.sent[dir] += c.Sent
		s.damaged[dir] += c.Damaged
	}
	if counts[out].Damaged+counts[back].Damaged > 0 {
		s.damagedTrains++
	}
	return counts, err
}

func (s surveyor) examineRDMA(ctx context.Context) error {
	if err := s.mapFlows(ctx, false); err != nil || s.good() == 0 {
		return err
	}
	if err := s.findHole(ctx, append([]int{smallSize}, rdmaSizes[:slices.Index(rdmaSizes, s.allowed)+1]...)); err != nil {
		return err
	}
	if err := s.findNarrowFlows(ctx); err != nil {
		return err
	}
	return s.measureLoss(ctx)
}

// mapFlows finds those that carry small packets. One is dead only if it has lost 28 in a row.
func (s surveyor) mapFlows(ctx context.Context, outOnly bool) error {
	const rounds = 4
	suspects, each := allFlows, flowDepth/2
	var first [2]count
	for round := 0; round < rounds && suspects != 0; round++ {
		counts, err := s.send(ctx, train{flows: suspects, size: smallSize, packets: each * suspects.count(), burst: 256 >> round, outOnly: outOnly})
		if err != nil {
			return err
		}
		if round == 0 {
			first = counts
		}
		if round == 0 && s.medium == plainIP && !outOnly {
			if err := s.checkHeavyLoss(ctx, first); err != nil || s.isHopeless {
				return err
			}
		}
		for dir, c := range counts {
			s.passing[dir] |= c.Heard
		}
		suspects, each = allFlows&^s.good(), flowDepth
	}
	// Where the flows that work lose or damage much too, silence is no sign of a dead one.
	for dir, c := range first {
		if c.Damaged > 0 || c.Intact > 0 && c.Intact < c.Heard.count()*flowDepth/2*6/10 {
			s.passing[dir] = allFlows
		}
	}
	s.isMapped = true
	return nil
}

// checkHeavyLoss takes the first train, and confirms at once a loss that would leave no time for the other steps.
func (s surveyor) checkHeavyLoss(ctx context.Context, first [2]count) error {
	const heavy = 0.2
	isHeavy := func(round [2]count) bool { return max(round[out].rate(), round[back].rate()) > heavy }
	alive := first[out].Heard & first[back].Heard
	for dir := range first {
		first[dir].Sent = first[dir].Heard.count() * flowDepth / 2
	}
	if alive == 0 || !isHeavy(first) {
		return nil
	}
	second, err := s.send(ctx, train{flows: alive, size: smallSize, packets: 144, burst: 36})
	if err == nil && isHeavy(second) {
		s.loss, s.passing, s.isMapped, s.isHopeless = [][2]count{first, second}, [2]flowSet{allFlows, allFlows}, true, true
	}
	return err
}

// findNarrowFlows tries the largest size on every flow, since one member of a bond may have a smaller MTU.
func (s surveyor) findNarrowFlows(ctx context.Context) error {
	narrow := [2]flowSet{s.good(), s.good()}
	for _, each := range []int{1, 3, 8, 8, 8} {
		suspects := narrow[out] | narrow[back]
		if suspects == 0 {
			break
		}
		counts, err := s.send(ctx, train{flows: suspects, size: s.largest(), packets: each * suspects.count(), burst: 8})
		if err != nil {
			return err
		}
		for dir, c := range counts {
			narrow[dir] &^= c.Heard
			if c.Damaged+c.Overflowed > 0 { // which belong to no flow
				narrow[dir] = 0
			}
		}
	}
	if narrow[out]|narrow[back] != s.good() { // or else the link has died
		s.narrow = narrow
	}
	return nil
}

// arrives tries a size so many times, in each direction.
func (s surveyor) arrives(ctx context.Context, size, tries int) (got [2]bool, err error) {
	for ; tries > 0 && err == nil && got != [2]bool{true, true}; tries-- {
		var counts [2]count
		counts, err = s.send(ctx, train{flows: s.good(), size: size, packets: 8, burst: 4, anyWillDo: true})
		for dir, c := range counts {
			got[dir] = got[dir] || c.arrived() > 0
		}
	}
	return got, err
}

// findHole bisects sizes, which rise from one that passes to the largest that is allowed.
func (s surveyor) findHole(ctx context.Context, sizes []int) error {
	const toConfirm = 3
	both, passes, fails := [2]bool{true, true}, 0, len(sizes)-1
	got, err := s.arrives(ctx, sizes[fails], toConfirm)
	if err != nil || got == both || fails == 0 {
		return err
	}
	swallows := [2]bool{!got[out], !got[back]}
	for fails-passes > 1 {
		middle := (passes + fails) / 2
		if got, err = s.arrives(ctx, sizes[middle], 1); err != nil {
			return err
		}
		if got == both {
			passes = middle
		} else {
			fails = middle
		}
	}
	got, err = s.arrives(ctx, sizes[fails], toConfirm)
	if err != nil || got == both {
		return err
	}
	// A link that has just died swallows every size.
	lower, err := s.arrives(ctx, sizes[passes], toConfirm)
	if err == nil && lower == both {
		s.hole = &hole{passes: sizes[passes], fails: sizes[fails], swallows: swallows}
	}
	return err
}

// measureLoss sends enough to meet a loss of one in a thousand. What it meets it confirms in bursts that are too
// small to fill any queue.
func (s surveyor) measureLoss(ctx context.Context) error {
	for _, tr := range []train{
		{packets: 12288, burst: 128, limit: 1500 * time.Millisecond, enoughLost: 200},
		{packets: 16384, burst: 18, limit: 4 * time.Second, enoughLost: 150},
	} {
		tr.flows, tr.size, tr.large = s.good(), smallSize, s.largest()
		counts, err := s.send(ctx, tr)
		if err != nil {
			return err
		}
		s.loss = append(s.loss, counts)
		if counts[out].lost()+counts[back].lost()+counts[out].Damaged+counts[back].Damaged == 0 {
			break
		}
	}
	return nil
}

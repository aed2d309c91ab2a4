package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/probe"
)

// A lossTest is what batches of packets have shown about one medium. It is filled in part by part, and each part is whole or absent.
type lossTest struct {
	// passing has the flows on which a packet has arrived. It is valid once isMapped is set.
	passing  [2]probe.FlowMask
	isMapped bool
	// allowed is the largest size that both ends allow. hole is nil if packets of that size arrive.
	allowed int
	hole    *hole
	// narrow has the flows that carry small packets, but not the largest size that the other flows carry.
	narrow [2]probe.FlowMask
	// lossTooHigh says that the link loses so much that the two ends can hardly talk.
	lossTooHigh bool
	// rounds has a first measurement of the loss and, if that lost any packet, a gentler one.
	rounds [][2]count
	// fullSizeSent is how many packets of the largest size the loss was counted with, in each direction.
	fullSizeSent int
	// corrupted counts the packets that arrived changed, and corruptedBatches the batches that had such a packet.
	sent, corrupted  [2]int
	corruptedBatches int
}

// A hole lets packets of one size through, and drops those of the next size, in one direction or in both.
type hole struct {
	passes, fails int
	drops         [2]bool
}

func (s *lossTest) good() probe.FlowMask {
	return s.passing[out] & s.passing[back] &^ (s.narrow[out] | s.narrow[back])
}

// largest is the largest size that arrives.
func (s *lossTest) largest() int {
	if s.hole != nil {
		return s.hole.passes
	}
	return s.allowed
}

// A lossTester fills in a lossTest.
type lossTester struct {
	flows *flowSet
	*lossTest
}

func (s lossTester) send(ctx context.Context, b packetBatch) ([2]count, error) {
	counts, err := s.flows.run(ctx, b)
	for dir, c := range counts {
		s.sent[dir] += c.Sent
		s.corrupted[dir] += c.Corrupted
	}
	if counts[out].Corrupted+counts[back].Corrupted > 0 {
		s.corruptedBatches++
	}
	return counts, err
}

// testRDMA counts the loss only if withLoss is set.
func (s lossTester) testRDMA(ctx context.Context, withLoss bool) error {
	if err := s.mapFlows(ctx, false); err != nil || s.good() == 0 {
		return err
	}
	sizes := append([]int{probe.SmallestPacket}, probe.PathMTUs()...)
	if err := s.findHole(ctx, sizes[:slices.Index(sizes, s.allowed)+1]); err != nil {
		return err
	}
	if err := s.findNarrowFlows(ctx); err != nil || !withLoss {
		return err
	}
	return s.measureLoss(ctx)
}

// mapFlows finds the flows that carry small packets. A flow is dead only if it has lost 28 packets in a row.
func (s lossTester) mapFlows(ctx context.Context, outOnly bool) error {
	const (
		rounds = 4
		// firstBurst is all packets of the first round at once. Each later round halves it, in case a queue was full.
		firstBurst = probe.FlowCount * probe.BurstPerFlow
		// If the working flows deliver less than this share, a silent flow may only have been unlucky.
		leastDelivered = 0.6
	)
	suspects, each := probe.AllFlows, probe.BurstPerFlow
	var first [2]count
	for round := 0; round < rounds && suspects != 0; round++ {
		counts, err := s.send(ctx, packetBatch{
			flows: suspects, size: probe.SmallestPacket, packets: each * suspects.Count(), burst: firstBurst >> round, outOnly: outOnly,
		})
		if err != nil {
			return err
		}
		if round == 0 {
			first = counts
		}
		if round == 0 && s.flows.spec.Medium == probe.PlainIP && !outOnly {
			if err := s.checkHeavyLoss(ctx, first); err != nil || s.lossTooHigh {
				return err
			}
		}
		for dir, c := range counts {
			s.passing[dir] |= c.Heard
		}
		suspects, each = probe.AllFlows&^s.good(), probe.FlowDepth
	}
	for dir, c := range first {
		if c.Corrupted > 0 || c.Intact > 0 && c.Intact < int(leastDelivered*float64(c.Heard.Count()*probe.BurstPerFlow)) {
			s.passing[dir] = probe.AllFlows
		}
	}
	s.isMapped = true
	return nil
}

// checkHeavyLoss takes the first packetBatch, and confirms at once a loss that would leave no time for the other steps.
func (s lossTester) checkHeavyLoss(ctx context.Context, first [2]count) error {
	// The second batch is large enough to tell a heavy loss from a light one, and its bursts fill no queue.
	const heavy, packets, burst = 0.2, 144, 36
	isHeavy := func(round [2]count) bool { return max(round[out].lossRate(), round[back].lossRate()) > heavy }
	alive := first[out].Heard & first[back].Heard
	for dir := range first {
		first[dir].Sent = first[dir].Heard.Count() * probe.BurstPerFlow
	}
	if alive == 0 || !isHeavy(first) {
		return nil
	}
	second, err := s.send(ctx, packetBatch{flows: alive, size: probe.SmallestPacket, packets: packets, burst: burst})
	if err == nil && isHeavy(second) {
		s.rounds, s.lossTooHigh = [][2]count{first, second}, true
		s.passing, s.isMapped = [2]probe.FlowMask{probe.AllFlows, probe.AllFlows}, true
	}
	return err
}

// largeBurst is how many packets of the largest size fit any queue.
const largeBurst = 8

// findNarrowFlows tries the largest size on every flow, since one member of a bond may have a smaller MTU.
func (s lossTester) findNarrowFlows(ctx context.Context) error {
	narrow := [2]probe.FlowMask{s.good(), s.good()}
	// A healthy flow is cleared by its first packet. A narrow flow must lose 28, as a dead flow must.
	packetsPerFlow := []int{1, 3, 8, 8, 8}
	for _, each := range packetsPerFlow {
		suspects := narrow[out] | narrow[back]
		if suspects == 0 {
			break
		}
		counts, err := s.send(ctx, packetBatch{flows: suspects, size: s.largest(), packets: each * suspects.Count(), burst: largeBurst})
		if err != nil {
			return err
		}
		for dir, c := range counts {
			narrow[dir] &^= c.Heard
			if c.Corrupted+c.Overflowed > 0 { // These packets cannot be assigned to a flow.
				narrow[dir] = 0
			}
		}
	}
	if narrow[out]|narrow[back] != s.good() { // If every flow is narrow, the link has died.
		s.narrow = narrow
	}
	return nil
}

// arrives reports, for each direction, whether any packet of a size has arrived. It sends that many times largeBurst packets.
func (s lossTester) arrives(ctx context.Context, size, times int) (got [2]bool, _ error) {
	counts, err := s.send(ctx, packetBatch{flows: s.good(), size: size, packets: times * largeBurst, burst: largeBurst / 2, anyWillDo: true})
	for dir, c := range counts {
		got[dir] = c.arrived() > 0
	}
	return got, err
}

// nextToTry returns an index between passes and fails. Each size that fails costs time, so the usual MTU comes before
// a bisection, with the room for a VLAN tag that some ports leave.
func nextToTry(sizes []int, passes, fails int) int {
	const ethernetMTU, vlanTag = 1500, 4
	for _, usual := range []int{ethernetMTU, ethernetMTU + vlanTag, ethernetMTU + 1, ethernetMTU + vlanTag + 1} {
		if i, isThere := slices.BinarySearch(sizes, usual); isThere && passes < i && i < fails {
			return i
		}
	}
	return (passes + fails) / 2
}

// findHole bisects sizes, which rise from one that passes to the largest that is allowed.
func (s lossTester) findHole(ctx context.Context, sizes []int) error {
	const toConfirm = 3 // That is 24 lost packets in a row.
	both, passes, fails := [2]bool{true, true}, 0, len(sizes)-1
	got, err := s.arrives(ctx, sizes[fails], toConfirm)
	if err != nil || got == both || fails == 0 {
		return err
	}
	drops := [2]bool{!got[out], !got[back]}
	for fails-passes > 1 {
		middle := nextToTry(sizes, passes, fails)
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
	// A link that has just died drops every size.
	lower, err := s.arrives(ctx, sizes[passes], toConfirm)
	if err == nil && lower == both {
		s.hole = &hole{passes: sizes[passes], fails: sizes[fails], drops: drops}
	}
	return err
}

// enoughPackets shows a loss of one in a thousand in 19 of 20 runs. A smaller sample does not count as a test of loss.
const enoughPackets = 3000

// measureLoss counts the loss of full-size packets, which bit errors hit most. If the link is too slow for enough of those,
// it also sends packets that are mostly small.
func (s lossTester) measureLoss(ctx context.Context) error {
	// At a loss of one in a thousand, the first batch expects 12 losses, and the gentle one enough to give the rate
	// within a factor of two. Each batch ends early if it has lost enough, or has used up its share of the check's time.
	first, gentle := fullSize(s.good(), s.largest(), 12288, briskBytes), fullSize(s.good(), s.largest(), 36864, gentleBytes)
	first.limit, first.enoughLost = 2*time.Second, first.window
	gentle.limit, gentle.enoughLost = 4*time.Second, 96
	err := s.countAndConfirm(ctx, first, gentle)
	for _, round := range s.rounds {
		s.fullSizeSent = max(s.fullSizeSent, round[out].Sent)
	}
	if err != nil || s.fullSizeSent >= enoughPackets || isConfirmedLoss(s.rounds) || s.corruptedBatches > 0 {
		return err
	}
	first.size, first.large, first.burst, first.window = probe.SmallestPacket, s.largest(), 128, 128
	gentle.size, gentle.large, gentle.burst, gentle.packets = probe.SmallestPacket, s.largest(), 18, 16384
	return s.countAndConfirm(ctx, first, gentle)
}

// countAndConfirm sends the gentle batch only if the first batch has lost a packet, which it may have done by filling a queue.
func (s lossTester) countAndConfirm(ctx context.Context, first, gentle packetBatch) error {
	s.rounds = nil
	for _, b := range []packetBatch{first, gentle} {
		counts, err := s.send(ctx, b)
		if err != nil {
			return err
		}
		s.rounds = append(s.rounds, counts)
		if counts[out].lost()+counts[back].lost()+counts[out].Corrupted+counts[back].Corrupted == 0 {
			break
		}
	}
	return nil
}

// isCutShort reports whether the loss was counted, but with too few packets to show that there is none.
func (s *lossTest) isCutShort() bool {
	return s.rounds != nil && !slices.ContainsFunc(s.rounds, func(round [2]count) bool { return round[out].Sent >= enoughPackets })
}

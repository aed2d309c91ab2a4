package doctor

// This file counts the loss of each flow apart. With the flows' paths, those counts show where the packets are lost.

import (
	"context"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A FlowCount is what became of the full-size packets of one flow, in one direction.
type FlowCount struct {
	Sent, Lost int
	// PassesSmall says that small packets have arrived although no full-size packet has.
	PassesSmall bool
}

// IsDead reports whether the flow has lost all its packets.
func (c FlowCount) IsDead() bool { return c.Sent > 0 && c.Lost == c.Sent }

// FlowCounts has the counts from near to far, and then those from far to near.
type FlowCounts struct {
	Flows [2][]FlowCount
	// Corrupted is how many of the lost packets have arrived changed. They cannot be assigned to a flow.
	Corrupted [2]int
	// Size is that of a full-size packet.
	Size int
}

// CountFlows is [Survey] for at most [probe.FlowCount] flows whose source ports begin with firstPort, at both ends.
func CountFlows(ctx context.Context, near, far Member, port, firstPort uint16, plan SurveyPlan) (counts FlowCounts, _ error) {
	s := &survey{plan: plan}
	err := s.between(ctx, near, far, port, func(ctx context.Context) (err error) {
		counts, err = s.countEachFlow(ctx, firstPort)
		return err
	})
	return counts, err
}

func (s *survey) countEachFlow(ctx context.Context, firstPort uint16) (counts FlowCounts, _ error) {
	const firstPackets = 4
	spec := probe.FlowSpec{Medium: s.medium, Largest: s.size, Count: s.plan.Flows, Class: s.plan.Class, FirstPort: firstPort}
	spec.Depth = min(surveySlots/spec.Count, probe.FlowDepth)
	flows, err := openFlowSet(ctx, s.agents, spec)
	if err != nil {
		return counts, err
	}
	counts.Flows, counts.Size = [2][]FlowCount{make([]FlowCount, spec.Count), make([]FlowCount, spec.Count)}, s.size
	first := s.batch(spec.All(), firstPackets*spec.Count)
	first.expectsSilence = true
	heard, err := counts.add(ctx, flows, first)
	good := heard[out].Heard & heard[back].Heard
	if dead := spec.All() &^ good; err == nil && dead != 0 && s.plan.IsGentle {
		small := packetBatch{flows: dead, size: probe.SmallestPacket, packets: firstPackets * dead.Count(), burst: probe.FlowCount}
		heard, err = flows.run(ctx, small)
		for dir, own := range counts.Flows {
			for _, flow := range heard[dir].Heard.Members() {
				own[flow].PassesSmall = own[flow].IsDead()
			}
		}
	}
	if err != nil || good == 0 {
		return counts, err
	}
	rest := s.batch(good, s.plan.Packets/spec.Count*good.Count())
	rest.limit, rest.enoughLost = s.plan.Limit, 2*surveyEnoughLost
	_, err = counts.add(ctx, flows, rest)
	return counts, err
}

// add sends a batch. It leaves out a direction in which the receiver itself has dropped packets, since it cannot tell whose they were.
func (c *FlowCounts) add(ctx context.Context, flows *flowSet, b packetBatch) ([2]count, error) {
	totals, err := flows.run(ctx, b)
	members := b.flows.Members()
	for _, dir := range directions {
		var arrived []int
		if err == nil {
			arrived, err = call(ctx, flows.agents[dir.reverse()], agent.ReadFlows, rpc.None{})
		}
		if err != nil || totals[dir].Overflowed > 0 || len(arrived) != flows.spec.Count {
			continue
		}
		c.Corrupted[dir] += totals[dir].Corrupted
		for turn, flow := range members {
			sent := (totals[dir].Sent + len(members) - 1 - turn) / len(members)
			c.Flows[dir][flow].Sent += sent
			c.Flows[dir][flow].Lost += sent - min(max(arrived[flow], 0), sent)
		}
	}
	return totals, err
}

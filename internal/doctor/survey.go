package doctor

// A survey is the short loss test that every pair of a cluster gets. It sends full-size packets on many flows, in both
// directions, and counts them at the receivers. It only measures: the caller decides what the counts mean.

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// A SurveyPlan says what a survey sends in each direction.
type SurveyPlan struct {
	Class host.Class
	// Each of the Flows is tried first. Packets are then spread over the flows that work, to count the loss.
	Flows, Packets int
	// IsGentle makes the bursts too small to fill a queue. Such a survey is to confirm a fault, and ends once it has.
	IsGentle bool
	// Limit is how long the packets of one set of 64 flows may take.
	Limit time.Duration
}

// Surveyed is what a survey has seen in one direction.
type Surveyed struct {
	Flows, DeadFlows uint16
	// Sent and Lost are of the flows that work. Corrupted packets have arrived changed.
	Sent, Lost, Corrupted uint32
	// IsPlainIP says that the device has no datagrams, so the packets were UDP.
	IsPlainIP bool
	// IsCutShort says that the link was too slow for all the packets of the plan.
	IsCutShort bool
}

// IsDead reports whether no flow has carried a packet.
func (s Surveyed) IsDead() bool { return s.Flows > 0 && s.DeadFlows == s.Flows }

const (
	// surveySlots is how many packets all flows of a survey can keep together. Eight ports then lock about 4 MiB.
	surveySlots = 128
	// surveyEnoughLost ends a set of flows early, because more losses would tell nothing new.
	surveyEnoughLost = 32
)

// Survey returns the counts from near to far, and then those from far to near. port is as for [Between].
func Survey(ctx context.Context, near, far Member, port uint16, plan SurveyPlan) ([2]Surveyed, error) {
	s := &survey{plan: plan}
	err := s.between(ctx, near, far, port, s.run)
	return s.counts, err
}

type survey struct {
	plan   SurveyPlan
	agents [2]*remote
	medium probe.Medium
	size   int
	counts [2]Surveyed
}

// between opens the link between two members, does the work, and closes the link.
func (s *survey) between(ctx context.Context, near, far Member, port uint16, work func(context.Context) error) error {
	s.agents = [2]*remote{{caller: near.Agent, name: near.Name}, {caller: far.Agent, name: far.Name}}
	err := s.open(ctx, [2]agent.LinkRequest{
		out:  {Known: &near.Endpoint, Peer: far.Addr(), Device: near.Device},
		back: {Known: &far.Endpoint, Peer: near.Addr(), Device: far.Device, IsFar: true, Port: port},
	})
	if err == nil {
		err = work(ctx)
	}
	return cmp.Or(closeLinks(ctx, s.agents), err)
}

func (s *survey) open(ctx context.Context, requests [2]agent.LinkRequest) (err error) {
	var ends [2]agent.End
	for dir, a := range s.agents {
		if ends[dir], err = a.open(ctx, requests[dir]); err != nil {
			return err
		}
	}
	s.medium, s.size = probe.RDMA, min(ends[out].PathMTU, ends[back].PathMTU)
	if ends[out].Transport == verbs.IWARP || !ends[out].HasDatagrams || !ends[back].HasDatagrams {
		s.medium, s.size = probe.PlainIP, min(ends[out].MTU, ends[back].MTU, probe.LargestPacket)
	}
	if s.size < probe.SmallestPacket {
		return errors.New("one of the hosts has no route to the other")
	}
	return nil
}

func (s *survey) run(ctx context.Context) error {
	if err := s.sendAll(ctx); err != nil || !s.counts[out].IsDead() && !s.counts[back].IsDead() {
		return err
	}
	// A router that reports a packet as too large has now lowered the path MTU, and is no black hole.
	tried := s.size
	for _, a := range s.agents {
		route, err := call(ctx, a, agent.ReadRoute, "")
		if err != nil {
			return err
		}
		if allowed := map[probe.Medium]int{probe.RDMA: route.RDMAMTU, probe.PlainIP: route.PathMTU}[s.medium]; allowed >= probe.SmallestPacket {
			s.size = min(s.size, allowed)
		}
	}
	if s.size == tried {
		return nil
	}
	return s.sendAll(ctx)
}

// sendAll opens one set of flows after the other, until the plan is done or the link has shown itself to be dead.
func (s *survey) sendAll(ctx context.Context) error {
	sets := (s.plan.Flows + probe.FlowCount - 1) / probe.FlowCount
	spec := probe.FlowSpec{Medium: s.medium, Largest: s.size, Count: (s.plan.Flows + sets - 1) / sets, Class: s.plan.Class}
	spec.Depth = min(surveySlots/spec.Count, probe.FlowDepth)
	s.counts = [2]Surveyed{{IsPlainIP: s.medium == probe.PlainIP}, {IsPlainIP: s.medium == probe.PlainIP}}
	for range sets {
		flows, err := openFlowSet(ctx, s.agents, spec)
		if err != nil {
			return err
		}
		good, err := s.findDeadFlows(ctx, flows)
		if err != nil || s.counts[out].IsDead() || s.counts[back].IsDead() {
			return err
		}
		if err := s.countLoss(ctx, flows, good, (s.plan.Packets+sets-1)/sets); err != nil || s.hasSeenEnough() {
			return err
		}
	}
	return nil
}

// hasSeenEnough reports whether the time is up or, in a gentle survey, whether a fault has been confirmed.
func (s *survey) hasSeenEnough() bool {
	const enoughToConfirm = 8
	isConfirmed := func(c Surveyed) bool { return c.DeadFlows > 0 || c.Lost+c.Corrupted >= enoughToConfirm }
	return s.counts[out].IsCutShort || s.plan.IsGentle && (isConfirmed(s.counts[out]) || isConfirmed(s.counts[back]))
}

func (s *survey) batch(flows probe.FlowMask, packets int) packetBatch {
	if s.plan.IsGentle {
		return fullSize(flows, s.size, packets, gentleBytes)
	}
	return fullSize(flows, s.size, packets, briskBytes)
}

// findDeadFlows returns the flows that work in both directions. A flow is dead if it has lost 16 packets in a row.
// If a direction has carried nothing after four packets on each flow, the link is dead.
func (s *survey) findDeadFlows(ctx context.Context, flows *flowSet) (good probe.FlowMask, _ error) {
	var heard [2]probe.FlowMask
	all := flows.spec.All()
	for round, each := range []int{1, 3, 12} {
		suspects := all &^ good
		if suspects == 0 || round > 1 && (heard[out] == 0 || heard[back] == 0) {
			break
		}
		b := s.batch(suspects, each*suspects.Count())
		b.expectsSilence = true
		if heard[out] == 0 || heard[back] == 0 { // To wait after every burst would only delay the news of a dead link.
			b.window = 0
		}
		counts, err := flows.run(ctx, b)
		if err != nil {
			return 0, err
		}
		for dir, c := range counts {
			heard[dir] |= c.Heard
			s.counts[dir].Corrupted += uint32(c.Corrupted)
			if c.Corrupted > 0 { // Such packets cannot be assigned to a flow.
				heard[dir] = all
			}
		}
		good = heard[out] & heard[back]
	}
	for dir := range heard {
		s.counts[dir].Flows += uint16(all.Count())
		s.counts[dir].DeadFlows += uint16((all &^ heard[dir]).Count())
	}
	return good, nil
}

func (s *survey) countLoss(ctx context.Context, flows *flowSet, good probe.FlowMask, packets int) error {
	if good == 0 || packets == 0 {
		return nil
	}
	b := s.batch(good, packets)
	b.limit, b.enoughLost = s.plan.Limit, surveyEnoughLost
	counts, err := flows.run(ctx, b)
	for dir, c := range counts {
		own := &s.counts[dir]
		own.Sent += uint32(c.Sent - c.Overflowed)
		own.Lost += uint32(c.lost())
		own.Corrupted += uint32(c.Corrupted)
		own.IsCutShort = c.Sent < packets && missingIn(counts) < surveyEnoughLost
	}
	return err
}

package doctor

// This file has what a check has seen, and the evidence that follows from it. Both the plan and the findings use that evidence.

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// results is all that a check has seen so far.
type results struct {
	target Target
	// lidPort is empty unless the link is that of an InfiniBand port, and is checked without IP.
	lidPort string
	// classes is nil if the classes are to be planned from the two snapshots.
	classes []host.PlannedClass
	here    agent.End
	// there is nil if the far end has no agent. The route back is then zero too.
	there  *agent.End
	routes [2]host.Route
	contact
	// done has the steps that have been taken.
	done []step

	ip, rdma *lossTest
	// portTaken says that another program has the RoCE port of the far end.
	portTaken error
	// firstPingTook is 0 unless a plain server has answered a ping.
	firstPingTook time.Duration
	// flows has one or two rounds of small pings, and sizes has the large pings.
	flows           []pingRound
	sizes           pingRound
	retransmissions []retransmissionRound
	// serverMismatches counts the pings in which the far end got wrong data.
	serverMismatches uint64
	// linkErrors has the counters of the sender of each direction, at the end of the check.
	linkErrors [2]host.LinkErrors
	// paths is nil unless flows were traced.
	paths *pathComparison
	// failure is what has cut the check short.
	failure error
}

func (r *results) ends() []*agent.End {
	if r.there == nil {
		return []*agent.End{&r.here}
	}
	return []*agent.End{&r.here, r.there}
}

func (r *results) describe(dir direction) string {
	ends := [2]string{r.here.Addr.String(), r.target.Addr.String()}
	if r.here.ByLID && r.there != nil {
		for i, end := range r.ends() {
			ends[i] = fmt.Sprintf("%s of %s (LID %d)", end.Device, end.Host.Name, end.LID)
		}
	}
	return fmt.Sprintf("from %s to %s", ends[dir], ends[dir.reverse()])
}

func (r *results) lastFlows() pingRound {
	if len(r.flows) == 0 {
		return nil
	}
	return r.flows[len(r.flows)-1]
}

// largestPing is the largest size of which a ping has passed, or 0.
func (r *results) largestPing() (size int) {
	for _, p := range r.sizes {
		if p.Iterations > 0 {
			size = max(size, p.size)
		}
	}
	return size
}

type namedTest struct {
	*lossTest
	name string
}

// lossTests returns the tests that have mapped their flows in both directions, with that of RDMA first.
func (r *results) lossTests() (all []namedTest) {
	for _, t := range []namedTest{{r.rdma, "RDMA"}, {r.ip, "plain IP"}} {
		if t.lossTest != nil && t.isMapped && !r.isVia {
			all = append(all, t)
		}
	}
	return all
}

// strayChecksumErrors is how many corrupted packets one batch may show without a finding, because the host's counter
// of checksum errors also counts other traffic.
const strayChecksumErrors = 2

// corruption describes each sign that data arrived changed. It returns nil if there is none.
func (r *results) corruption() (signs []string) {
	for _, t := range r.lossTests() {
		for _, dir := range directions {
			if t.corrupted[dir] > 0 && (t.corruptedBatches > 1 || t.corrupted[dir] > strayChecksumErrors) {
				signs = append(signs, fmt.Sprintf("%d of %d %s packets %s", t.corrupted[dir], t.sent[dir], t.name, r.describe(dir)))
			}
		}
	}
	if len(r.retransmissions) > 1 {
		if c := r.retransmissions[1].counts[out]; c.Corrupted > 0 {
			signs = append(signs, fmt.Sprintf("%d of %d RDMA packets", c.Corrupted, c.Sent))
		}
	}
	all := slices.Concat(append(slices.Clone(r.flows), r.search, r.sizes)...)
	atClient := all.count(func(p pingResult) bool { return p.FailedWith(finding.Corruption) })
	if mismatches := max(uint64(atClient), r.serverMismatches); mismatches > 0 {
		signs = append(signs, fmt.Sprintf("the data of %d connections", mismatches))
	}
	if errors.Is(r.failure, rpc.ErrCorrupted) {
		signs = append(signs, "a message between the two doctors, over TCP")
	}
	return signs
}

// A lossEvidence is a round of packets that has confirmed a loss.
type lossEvidence struct {
	round [2]count
	// of names the packets. hasDirection is false if round has both directions in its first count.
	of           string
	hasDirection bool
}

// isConfirmedLoss reports whether a second round has lost packets, as the first round did.
func isConfirmedLoss(rounds [][2]count) bool {
	lost := func(round [2]count) int { return round[out].lost() + round[back].lost() }
	return len(rounds) > 1 && lost(rounds[0]) > 0 && lost(rounds[1]) > 1
}

// loss returns nil unless a loss has been confirmed.
func (r *results) loss() *lossEvidence {
	var rounds [][2]count
	for _, round := range r.retransmissions {
		rounds = append(rounds, round.counts)
	}
	if isConfirmedLoss(rounds) && r.corruption() == nil { // TCP also retransmits a packet that fails its checksum.
		return &lossEvidence{round: rounds[1], of: "the connections' packets", hasDirection: r.retransmissions[1].hasDirection}
	}
	tests := r.lossTests()
	if i := slices.IndexFunc(tests, func(t namedTest) bool { return t.rounds != nil }); i >= 0 && isConfirmedLoss(tests[i].rounds) {
		return &lossEvidence{round: tests[i].rounds[1], of: tests[i].name + " packets", hasDirection: true}
	}
	return nil
}

// badFlows describes the flows that fail while others work, in the first loss test that has any. Otherwise it returns "".
func (r *results) badFlows() string {
	for _, t := range r.lossTests() {
		var signs []string
		for _, dir := range directions {
			if passing := t.passing[dir]; passing != 0 && passing != probe.AllFlows {
				signs = append(signs, fmt.Sprintf("%d of %d %s carry nothing", (^passing).Count(), probe.FlowCount, r.describe(dir)))
			}
		}
		for _, dir := range directions {
			if narrow := t.narrow[dir]; narrow != 0 {
				signs = append(signs, fmt.Sprintf("%d of %d %s pass small packets and none of %d bytes, as with one link of a smaller MTU",
					narrow.Count(), probe.FlowCount, r.describe(dir), t.largest()))
			}
		}
		if signs != nil {
			return fmt.Sprintf("Some %s flows fail while the others work: %s. The flows differ only in their source port.", t.name, strings.Join(signs, ", and "))
		}
	}
	return ""
}

func (r *results) hasMTUHole() bool {
	return r.rdma != nil && r.rdma.hole != nil || r.ip != nil && r.ip.hole != nil
}

// connectionsAreBlocked reports whether no request of two rounds has reached a server that is known to listen.
func (r *results) connectionsAreBlocked() bool {
	all := slices.Concat(r.flows...)
	stopped := all.count(func(p pingResult) bool { return !p.IsConnected && (p.isSilent() || p.isRefused()) })
	return r.there != nil && len(r.flows) > 1 && stopped == len(all)
}

// isCut reports whether neither plain IP nor RDMA makes the round trip. A firewall may stop plain IP alone.
func (r *results) isCut() bool {
	switch {
	case !r.isInCluster || r.ip == nil || !r.ip.isMapped || r.ip.passing[out] != 0 && r.ip.passing[back] != 0:
		return false
	case r.rdma != nil:
		return r.rdma.isMapped && r.rdma.good() == 0
	}
	return r.flows != nil && slices.Concat(r.flows...).count(func(p pingResult) bool { return p.IsConnected }) == 0
}

// carriesNothing reports whether no test has got a packet there and back.
func (r *results) carriesNothing() bool {
	works := func(t *lossTest) bool { return t != nil && t.good() != 0 }
	return !works(r.ip) && !works(r.rdma) && r.lastFlows().count(pingResult.Passed) == 0
}

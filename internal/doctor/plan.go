package doctor

import (
	"slices"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/verbs"
)

// A step is one part of the check of a link.
type step string

const (
	noStep               step = ""
	readRoutes           step = "read the routes"
	mapIP                step = "map the flows and the MTU of plain IP"
	testDatagrams        step = "test RDMA datagrams"
	usePlainServer       step = "look for the server that has the RoCE port"
	startServer          step = "start the far end's server"
	smallPings           step = "make many connections"
	largePings           step = "send large pings"
	countRetransmissions step = "count retransmissions"
	readMismatches       step = "ask the server for its data mismatches"
	measureIPLoss        step = "measure the loss of plain IP"
	comparePaths         step = "trace the flows that fail and those that work"
	readLinkErrors       step = "read the error counters of the links again"
)

// nextStep returns the first step that is due and has not been taken. It does no I/O.
// A step is left out if it could only fail, and slowly, for a cause that the results show already.
func (r *results) nextStep() step {
	hasAgent := r.there != nil
	isUnplugged := r.isInCluster && (r.routes[out].IsUnplugged() || r.routes[back].IsUnplugged())
	lacksRoute := hasAgent && r.routes[back].IsMissing && (r.there.FollowsRoutes() || r.there.Device == "")
	canConnect := hasAgent && (r.here.ByLID || r.ip != nil && !r.isVia && !r.ip.lossTooHigh) && r.endsAreCompatible()
	// With the wrong partition or route, InfiniBand may drop datagrams where the connection manager would have found its way.
	mayStillConnect := r.rdma != nil && r.rdma.good() == 0 && r.here.Transport == verbs.InfiniBand && !r.here.ByLID && r.class().Kind == ""
	isThorough := !r.class().IsOptional
	hasOwnServer := r.serverPort != 0 && !r.isPlain
	ipPasses := r.ip != nil && r.ip.good() != 0
	last := r.lastFlows()
	anyPingPassed := last.count(pingResult.Passed) > 0

	for _, s := range []struct {
		step
		isDue bool
	}{
		{readRoutes, true},
		{mapIP, hasAgent && !isUnplugged && !lacksRoute && !r.here.ByLID},
		{testDatagrams, canConnect && r.here.HasDatagrams && r.there.HasDatagrams},
		{usePlainServer, r.portTaken != nil},
		// The loss of plain IP tells a bad cable from a fault of one traffic class.
		{measureIPLoss, r.rdma != nil && r.loss() != nil && ipPasses},
		{startServer, canConnect && r.portTaken == nil && (r.rdma == nil || r.datagramsAreHealthy() && isThorough || mayStillConnect)},
		{smallPings, r.serverPort != 0},
		{largePings, anyPingPassed && last.allPassed() && !r.hasMTUHole() && r.badFlows() == ""},
		{countRetransmissions, anyPingPassed && r.rdma == nil && isThorough},
		{readMismatches, hasOwnServer},
		// Without datagrams, only plain IP shows the loss of large packets, and any loss behind a NIC that hides its TCP.
		{measureIPLoss, hasOwnServer && r.rdma == nil && ipPasses && isThorough && r.connectionsAreHealthy()},
		{comparePaths, r.routes[out].UsesRouter && r.someFlowsFail()},
		{readLinkErrors, r.here.Port != 0 || hasAgent && r.there.Port != 0},
	} {
		if s.isDue && !slices.Contains(r.done, s.step) {
			return s.step
		}
	}
	return noStep
}

// endsAreCompatible reports whether the snapshots give any hope of a connection.
func (r *results) endsAreCompatible() bool {
	isUnfit := func(end *agent.End) bool { return end.Device == "" || RulesOutTests(CheckHost(end.Host)) }
	return !slices.ContainsFunc(r.ends(), isUnfit) && r.here.Transport == r.there.Transport
}

func (r *results) datagramsAreHealthy() bool {
	return r.rdma.good() != 0 && r.rdma.hole == nil && r.badFlows() == "" && r.loss() == nil && r.corruption() == nil
}

func (r *results) connectionsAreHealthy() bool {
	return r.loss() == nil && !r.connectionsAreBlocked() && r.corruption() == nil
}

package doctor

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// stepsTaken follows the plan with no I/O. Each step finds a healthy link, and then change may spoil that.
func stepsTaken(r *results, change func(step, *results)) (names []string) {
	healthy := func() *lossTest {
		return &lossTest{isMapped: true, allowed: 4096, passing: [2]probe.FlowMask{probe.AllFlows, probe.AllFlows}}
	}
	for next := r.nextStep(); next != noStep; next = r.nextStep() {
		r.done, names = append(r.done, next), append(names, string(next))
		if outcome := map[step]func(){
			mapIP: func() { r.ip = healthy() }, testDatagrams: func() { r.rdma = healthy() },
			startServer: func() { r.serverPort = 9998 }, smallPings: func() { r.flows = []pingRound{{{}}} },
		}[next]; outcome != nil {
			outcome()
		}
		change(next, r)
	}
	return names
}

func TestThePlanTakesOnlyTheStepsThatCanShowSomething(t *testing.T) {
	after := func(s step, change func(*results)) func(step, *results) {
		return func(taken step, r *results) {
			if taken == s {
				change(r)
			}
		}
	}
	lossy := [2]count{{Sent: 1000, Intact: 990}}
	silent := pingRound{{Result: probe.Result{Failure: probe.FailureOf(unix.ETIMEDOUT)}}}
	for name, c := range map[string]struct {
		change func(step, *results)
		want   []step
	}{
		"RoCE": {after(noStep, nil), []step{mapIP, testDatagrams, startServer, smallPings, largePings, readMismatches}},
		"iWARP": {after(readRoutes, func(r *results) { r.here.HasDatagrams = false }),
			[]step{mapIP, startServer, smallPings, largePings, countRetransmissions, readMismatches, measureIPLoss}},
		"a plain server": {after(readRoutes, func(r *results) { r.there, r.serverPort, r.isPlain = nil, 9999, true }),
			[]step{smallPings, largePings, countRetransmissions}},
		"two transports": {after(readRoutes, func(r *results) { r.there.Transport = verbs.IWARP }), []step{mapIP}},
		"no cable":       {after(readRoutes, func(r *results) { r.isInCluster, r.routes[back].LacksCarrier = true, true }), nil},
		"heavy loss":     {after(mapIP, func(r *results) { r.ip.lossTooHigh = true }), []step{mapIP}},
		"a loss of RDMA": {after(testDatagrams, func(r *results) { r.rdma.rounds = [][2]count{lossy, lossy} }),
			[]step{mapIP, testDatagrams, measureIPLoss}},
		"one dead flow": {after(testDatagrams, func(r *results) { r.rdma.passing[out]-- }), []step{mapIP, testDatagrams}},
		"a port in use": {after(testDatagrams, func(r *results) { r.rdma, r.portTaken = nil, unix.EADDRINUSE }),
			[]step{mapIP, testDatagrams, usePlainServer}},
		"pings that fail": {after(smallPings, func(r *results) { r.flows[0] = silent }),
			[]step{mapIP, testDatagrams, startServer, smallPings, readMismatches}},
	} {
		want := []string{string(readRoutes)}
		for _, s := range c.want {
			want = append(want, string(s))
		}
		testenv.Equal(t, name, strings.Join(stepsTaken(healthyEnds(), c.change), "; "), strings.Join(want, "; "))
	}
}

package krping

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestRetryGoesOnToItsCountAndIsNoPass(t *testing.T) {
	for _, test := range []string{"validate", "rlat", "wlat", "bw,txdepth=1"} {
		t.Run(test, func(t *testing.T) {
			server, client := startPair(t, "persist", "retry,count=10,fault=disconnect@4,"+test)
			testenv.Fails(t, client.wait(), unix.ECONNRESET, "1 attempt failed", "the connection was cut")
			testenv.Contains(t, client.log(), "attempt 1 failed: ECONNRESET")
			status := client.Status()
			testenv.Equal(t, "the iterations and failures", [2]int{int(status.Iterations), status.Failures}, [2]int{10, 1})
			if !strings.HasPrefix(test, "validate") {
				testenv.Equal(t, "the operations", status.Counters.WriteMsgs+status.Counters.ReadMsgs >= 10, true)
			}
			server.until("both attempts", func(s Status) bool { return s.Clients == Clients{Passed: 1, Failed: 1} })
		})
	}
}

func TestRetryWithNoFailurePasses(t *testing.T) {
	bothPass(startPair(t, "", "retry,count=3"))
	server, client := startPair(t, "", "retry")
	client.until("a ping", func(s Status) bool { return s.Iterations > 0 })
	client.cancel(nil)
	bothPass(server, client)
}

func TestRetryEnds(t *testing.T) {
	const nobody = "client,addr=127.0.0.1,port=1,wait=0,retry"
	testenv.Fails(t, start(t, nobody+",duration=0.2").wait(), unix.ECONNREFUSED)

	stopped := start(t, nobody)
	stopped.until("two failures", func(s Status) bool { return s.Failures >= 2 })
	stopped.cancel(nil)
	testenv.Fails(t, stopped.wait(), unix.ECONNREFUSED, "attempts failed")

	hopeless := start(t, nobody+",fault=no_register")
	testenv.Fails(t, hopeless.wait(), unix.EOPNOTSUPP)
	testenv.Equal(t, "the failures", hopeless.Status().Failures, 0)
}

func TestProbeThatCarriesNothingIsNotConnected(t *testing.T) {
	server, client := startPair(t, "persist,fault=stall", "retry,timeout=0.05")
	client.until("three failures", func(s Status) bool {
		testenv.Equal(t, "seeming to have recovered", s.Failures > 0 && s.Connected, false)
		return s.Failures >= 3
	})
	server.cancel(nil)
}

package krping

import (
	"context"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// endlessTests are those whose server hears from its client.
func endlessTests() []string {
	return []string{"ping", "poll", "interval=1000", "interval=0.01", "rlat", "rlat,interval=1000", "wlat", "wlat,interval=1000", "bw", "bw,validate", "bw,duplex"}
}

func eachEndlessTest(t *testing.T, test func(t *testing.T, options string)) {
	for _, name := range endlessTests() {
		t.Run(name, func(t *testing.T) {
			if name == "ping" {
				name = ""
			}
			test(t, name)
		})
	}
}

func TestAStoppedServerAsksItsClient(t *testing.T) {
	eachEndlessTest(t, func(t *testing.T, options string) {
		server, client := startPair(t, "", options)
		client.until("an iteration", pinged)
		server.cancel(errStop)
		testenv.Must(t, server.wait())
		testenv.Fails(t, client.wait(), unix.ECONNRESET, "the server was stopped")
		if options != "bw,duplex" { // where each end counts its own
			testenv.Equal(t, "the server's iterations", server.Status().Iterations, client.Status().Iterations)
		}
	})
}

func TestAStoppedServerWhoseClientHadMoreToDoIsNoPass(t *testing.T) {
	for _, options := range []string{"count=2000000000", "duration=1000", "bw,duration=1000", "wlat,count=2000000000"} {
		server, client := startPair(t, "", options)
		client.until("an iteration", pinged)
		server.cancel(errStop)
		testenv.Fails(t, server.wait(), errStop)
		testenv.Fails(t, client.wait(), unix.ECONNRESET, "the server was stopped")
	}
}

func TestEndsThatAreStoppedTogetherBothPass(t *testing.T) {
	eachEndlessTest(t, func(t *testing.T, options string) {
		for range 10 {
			server, client := startPair(t, "", options)
			client.until("an iteration", pinged)
			client.cancel(errStop)
			server.cancel(errStop)
			bothPass(server, client)
		}
	})
}

// hanging returns a device on which the nth post of any kind, and so the test, hangs.
func hanging(t *testing.T, n int) (*spy, <-chan struct{}) {
	hung := make(chan struct{})
	return &spy{meddle: func(*verbs.SendRequest) {
		n--
		if n == 0 {
			close(hung)
			<-t.Context().Done()
		}
	}}, hung
}

func TestAServerWhoseClientHasHungIsStopped(t *testing.T) {
	var servers []*started
	for _, kind := range []string{"", "persist"} {
		for _, options := range []string{"", "rlat", "wlat", "bw", "bw,duplex", "fr"} {
			for _, posts := range []int{1, 7, 8, 9} { // before the first iteration, and at each step of a later one
				server := start(t, "server,addr=127.0.0.1,"+kind)
				device, hung := hanging(t, posts)
				startOn(t, device, server.clientCommand(options))
				<-hung
				server.cancel(errStop)
				servers = append(servers, server)
			}
		}
	}
	for _, server := range servers {
		testenv.Fails(t, server.wait(), errStop)
	}
}

func TestAStoppedClientNeedsAnAnswerEvenInAPause(t *testing.T) {
	device, hung := stalling(t, 2)
	client := start(t, startOn(t, device, "server,addr=127.0.0.1").clientCommand("interval=1000"))
	client.until("a ping", pinged)
	client.cancel(errStop)
	<-hung
	testenv.Fails(t, client.wait(), errStop, "ping 1", "did not answer")
}

func TestAStoppedFastRegClientNeedsAnAnswer(t *testing.T) {
	server, client := startPair(t, "", "fr")
	client.until("a registration", pinged)
	client.cancel(errStop)
	bothPass(server, client)

	device, _ := hanging(t, 1)
	client = start(t, startOn(t, device, "server,addr=127.0.0.1").clientCommand("fr"))
	client.until("a registration", pinged)
	client.cancel(errStop)
	testenv.Fails(t, client.wait(), errStop, "did not answer")
}

func TestAStopDoesNotHideAClientThatHasEnded(t *testing.T) {
	for _, options := range []string{"", "wlat", "rlat", "bw"} {
		for range 25 {
			server, client := startPair(t, "persist", options+",validate,fault=corrupt@5")
			testenv.Fails(t, client.wait(), unix.EBADMSG)
			server.cancel(errStop)
			testenv.Fails(t, server.wait(), unix.ECONNRESET, "1 of 1 clients failed")

			server, client = startPair(t, "persist", options+",count=5")
			testenv.Must(t, client.wait())
			server.cancel(errStop)
			testenv.Must(t, server.wait())
		}
	}
}

func TestAClientThatCannotBeAskedMustFinishAnIteration(t *testing.T) {
	for options, want := range map[string]error{"": nil, "wlat": nil, "interval=1000": errStop} {
		server := start(t, "server,addr=127.0.0.1,"+options)
		client := startOn(t, &spy{privateData: []byte{}}, server.clientCommand(options))
		server.until("an iteration", pinged)
		server.cancel(errStop)
		if want == nil {
			testenv.Must(t, server.wait())
		} else {
			testenv.Fails(t, server.wait(), want, "did not answer")
		}
		testenv.Fails(t, client.wait(), unix.ECONNRESET)
	}
}

// The client is held up with an answer in hand, as by a full pipe, and meanwhile its server hangs.
func TestAnAnswerFromBeforeTheStopIsNoEvidence(t *testing.T) {
	device, hung := stalling(t, 2)
	server := startOn(t, device, "server,addr=127.0.0.1")
	test, err := Parse(server.clientCommand("verbose"))
	testenv.Must(t, err)
	ctx, stop := context.WithCancelCause(testenv.Context(t))
	client := &spy{Device: iwarp.New(iwarp.Config{})}
	err = test.Run(ctx, Env{Device: client.choose, Data: func([]byte) { stop(errStop) }})
	testenv.Fails(t, err, errStop, "ping 1", "did not answer")
	<-hung
}

func TestFastRegThatRunsToItsEndNeedsNoAnswer(t *testing.T) {
	device, _ := hanging(t, 1)
	testenv.Must(t, start(t, startOn(t, device, "server,addr=127.0.0.1").clientCommand("fr,count=3")).wait())
}

func TestASteadyServerTimesOutInAPause(t *testing.T) {
	for _, test := range []string{"", "wlat"} {
		server, _ := startPair(t, "steady,timeout=0.2", test+",interval=1000")
		testenv.Fails(t, server.wait(), unix.ETIMEDOUT)
	}
}

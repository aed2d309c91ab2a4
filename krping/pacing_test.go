package krping

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func pinged(s Status) bool { return s.Iterations > 0 }

func TestDurationEndsAndPasses(t *testing.T) {
	for _, options := range []string{"duration=0.05", "duration=0.05,interval=1000", "duration=0.05,count=2000000000"} {
		server, client := startPair(t, "", options)
		bothPass(server, client)
		testenv.Equal(t, "having run for its duration", client.Status().Elapsed >= 50*time.Millisecond, true)
	}
	server, client := startPair(t, "", "duration=1000")
	client.until("a ping", pinged)
	client.cancel(errStop)
	testenv.Fails(t, client.wait(), errStop)
	testenv.Must(t, server.wait())
}

func TestIntervalPausesAndOwesNothing(t *testing.T) {
	testenv.WithGrowingLimit(t, 300*time.Millisecond, func(limit time.Duration) error {
		timeout, pause := fmt.Sprint("timeout=", limit.Seconds()), limit*3/2
		server, client := startPair(t, timeout, fmt.Sprint(timeout, ",count=2,interval=", pause.Seconds()))
		if err := client.wait(); err != nil {
			return err
		}
		latency, _ := client.Latency()
		testenv.Equal(t, "having paused outside the pings", client.Status().Elapsed >= pause+latency.Max, true)
		return server.wait()
	})
}

func TestPauseEndsWithTheConnectionOrAStop(t *testing.T) {
	server, client := startPair(t, "", "interval=1000")
	server.until("a ping", pinged)
	server.cancel(errStop)
	testenv.Fails(t, client.wait(), unix.ECONNRESET, "ping 1")

	server, client = startPair(t, "", "interval=1000")
	client.until("a ping", pinged)
	_, timed := client.Latency()
	testenv.Equal(t, "having live latency", timed, true)
	client.cancel(errStop)
	bothPass(server, client)
}

func TestSourceAddress(t *testing.T) {
	server, client := startPair(t, "", "count=1,src=127.0.0.9")
	bothPass(server, client)
	testenv.Equal(t, "the server's peer", server.Status().Peer.Addr().String(), "127.0.0.9")
	testenv.Fails(t, start(t, server.clientCommand("src=203.0.113.1")).wait(), unix.EADDRNOTAVAIL, "src=203.0.113.1")
}

func TestStandingServerCountsItsClients(t *testing.T) {
	server := start(t, "server,addr=127.0.0.1,persist,size=100")
	steady, counted := start(t, server.clientCommand("interval=1000")), start(t, server.clientCommand("interval=1000,count=2"))
	steady.until("a ping", pinged)
	counted.until("a ping", pinged)
	testenv.Must(t, start(t, server.clientCommand("count=3,size=10")).wait())
	testenv.Fails(t, start(t, server.clientCommand("size=101")).wait(), unix.ECONNREFUSED)
	server.cancel(errStop)
	testenv.Fails(t, server.wait(), unix.EPROTO, "1 of 4 clients failed", "size is 101")
	testenv.Equal(t, "the clients", server.Status().Clients, Clients{Passed: 2, Failed: 1, Stopped: 1})
	testenv.Equal(t, "the bytes read", server.Status().Counters.ReadBytes, 64+64+30)
}

package krping

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestBoundsHoldAtTheirEdge(t *testing.T) {
	var meter stats.Meter
	meter.Add(stats.Work{Iterations: 1, Payload: 1000, Took: 4 * time.Microsecond, Elapsed: 4 * time.Microsecond})
	meter.Packets.Add(&verbs.PacketCounters{Sent: 50, Retransmitted: 3})
	testenv.Must(t, bounds{minGbps: 2, maxP50: 4, maxP99: 4, maxRetransmits: 3}.check(&meter))
	testenv.Fails(t, bounds{minGbps: 2.01, maxP50: 3.9, maxP99: 3.8, maxRetransmits: 2}.check(&meter), unix.ERANGE,
		"2 Gb/s is below min_gbps=2.01", "p50 of 4 us is above max_p50_us=3.9", "p99 of 4 us is above max_p99_us=3.8",
		"3 packets of 50 were retransmitted, which is above max_retransmits=2")
}

func TestOnlyTheClientFailsItsBound(t *testing.T) {
	for _, options := range []string{"min_gbps=1e6", "bw,qps=2,min_gbps=1e6", "rlat,max_p50_us=0.001", "wlat,max_p99_us=0.001"} {
		server, client := startPair(t, "min_gbps=1e6", "count=10,"+options)
		testenv.Fails(t, client.wait(), unix.ERANGE)
		testenv.Must(t, server.wait())
		testenv.Contains(t, server.log(), "min_gbps= does nothing here")
	}
	bothPass(startPair(t, "", "count=10,min_gbps=1e-9,max_p50_us=1e9,max_p99_us=1e9"))
}

func TestBoundThatCannotBeMeasuredIsRefused(t *testing.T) {
	const client = "client,addr=127.0.0.1,port=1,"
	for _, options := range []string{
		"bw,max_p50_us=1", "bw,max_p99_us=1", "fr,min_gbps=1", "fr,max_p50_us=1", "fr,max_retransmits=1",
		"min_gbps=", "min_gbps=0", "min_gbps=-1", "min_gbps=NaN", "max_p50_us=inf", "max_p99_us=5us", "max_retransmits=", "max_retransmits=-1",
	} {
		_, err := Parse(client + options)
		testenv.Fails(t, err, unix.EINVAL)
	}
	testenv.Fails(t, start(t, client+"max_retransmits=0").wait(), unix.EOPNOTSUPP, "cannot be measured on iwarp0")
}

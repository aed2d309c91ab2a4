package krping

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce"
)

func TestEveryOpOverSeveralConnections(t *testing.T) {
	const count = 1201 // more than a window of Sends, and no multiple of the connections
	for _, op := range []string{"write", "read", "send"} {
		for _, options := range []string{"qps=1", "qps=1,validate,txdepth=5", "qps=3,poll", "qps=2,validate,mem_mode=mr"} {
			for _, size := range []uint64{1, messageSize, 5000} {
				t.Run(fmt.Sprint(op, ",", options, ",", size), func(t *testing.T) {
					server, client := startPair(t, "", fmt.Sprintf("bw,op=%s,%s,count=%d,size=%d", op, options, count, size))
					bothPass(server, client)
					qps := uint64(client.Status().QPs)
					adverts := Counters{SendBytes: 16 * qps, SendMsgs: qps, RecvBytes: 16 * qps, RecvMsgs: qps}
					want := map[*started]*Counters{client: new(adverts), server: new(adverts)}
					switch c := want[client]; op {
					case "write":
						c.WriteBytes, c.WriteMsgs = count*size, count
					case "read":
						c.ReadBytes, c.ReadMsgs = count*size, count
					default:
						c.SendBytes, c.SendMsgs = c.SendBytes+count*size, qps+count
						want[server].RecvBytes, want[server].RecvMsgs = c.SendBytes, c.SendMsgs
					}
					for end, counters := range want {
						s := end.Status()
						testenv.Equal(t, "the counters", s.Counters, *counters)
						testenv.Equal(t, "the test", fmt.Sprint(s.Op, s.QPs, s.Iterations, s.PayloadBytes), fmt.Sprint(op, qps, count, count*size))
					}
					testenv.Equal(t, "the result lines", strings.Count(client.log(), fmt.Sprintf("iter %d size", count)), 1)
				})
			}
		}
	}
}

func TestAWarmupIsInNoFigure(t *testing.T) {
	for _, test := range []string{"", "rlat", "wlat", "wlat,size=1", "bw", "bw,duplex", "bw,op=read,duplex", "bw,op=send", "bw,qps=3", "fr"} {
		for _, options := range []string{",count=7", ",count=7,validate"} {
			t.Run(test+options, func(t *testing.T) {
				coldServer, cold := startPair(t, "", test+options)
				begun := time.Now()
				server, client := startPair(t, "", test+options+",warmup=30ms")
				bothPass(server, client)
				bothPass(coldServer, cold)
				if left := time.Since(begun) - client.Status().Elapsed; left < 30*time.Millisecond {
					t.Errorf("only %v were left for the warm-up", left)
				}
				figures := func(s Status) string { return fmt.Sprint(s.Iterations, s.PayloadBytes, s.Counters) }
				testenv.Equal(t, "the client's figures", figures(client.Status()), figures(cold.Status()))
				testenv.Equal(t, "the server's figures", figures(server.Status()), figures(coldServer.Status()))
			})
		}
	}
}

func TestAWarmupNeedsNoKrpingdServer(t *testing.T) {
	for _, test := range []string{"", "rlat", "wlat", "bw"} {
		server, client := startOldPair(t, test, test+",count=3,warmup=10ms")
		bothPass(server, client)
		testenv.Equal(t, "the iterations", client.Status().Iterations, 3)
	}
}

func TestAStopInTheWarmupIsNoPass(t *testing.T) {
	stop := errors.New("stop")
	for _, test := range []string{"", "wlat", "bw,qps=2"} {
		server, client := startPair(t, "", test+",warmup=1000")
		client.until("a connection", func(s Status) bool { return s.Connected })
		client.cancel(stop)
		testenv.Fails(t, client.wait(), stop)
		testenv.Fails(t, server.wait(), unix.ECONNRESET, "the client left")
		testenv.Equal(t, "the iterations", client.Status().Iterations, 0)
	}
}

func TestAStopOfManyConnectionsPasses(t *testing.T) {
	testenv.WithGrowingLimit(t, time.Second, func(time.Duration) error { // a busy machine may outlast the grace
		server, client := startPair(t, "", "bw,qps=128")
		client.until("an iteration", func(s Status) bool { return s.Iterations > 0 })
		client.cancel(nil)
		if err := client.wait(); err != nil {
			return err
		}
		testenv.Must(t, server.wait())
		return nil
	})
}

func TestAServerOfSendsTimesOut(t *testing.T) {
	server, _ := startPair(t, "timeout=0.2", "bw,op=send,fault=stall@5,timeout=0")
	testenv.Fails(t, server.wait(), unix.ETIMEDOUT)
}

func TestAFaultOnOneConnectionEndsAll(t *testing.T) {
	for _, c := range []struct{ server, client string }{
		{"", "op=write,fault=corrupt@1000"}, {"", "op=read,fault=corrupt@1000"}, {"fault=corrupt@1000", "op=send"},
	} {
		finder, other := startPair(t, c.server, "bw,qps=3,validate,"+c.client)
		if c.server == "" {
			finder, other = other, finder
		}
		testenv.Fails(t, finder.wait(), unix.EBADMSG, "connection 2 of 3", "ping 1000, offset 32")
		testenv.Fails(t, other.wait(), unix.ECONNRESET)
	}
}

func TestTheLastSendMustBeRightForTheClientToPass(t *testing.T) {
	server, client := startPair(t, "fault=corrupt@9", "bw,op=send,validate,count=10")
	testenv.Fails(t, server.wait(), unix.EBADMSG)
	testenv.Fails(t, client.wait(), unix.ECONNRESET)
}

func TestAStandingServerTellsItsClientsConnectionsApart(t *testing.T) {
	server := start(t, "server,addr=127.0.0.1,persist")
	var clients []*started
	for qps := 1; qps <= 5; qps++ {
		clients = append(clients, start(t, server.clientCommand(fmt.Sprintf("bw,qps=%d,size=%[1]d,validate,count=100", qps))))
	}
	for _, client := range clients {
		testenv.Must(t, client.wait())
	}
	server.until("five clients", func(s Status) bool { return s.Clients == Clients{Passed: 5} })
	testenv.Equal(t, "the payload", server.Status().PayloadBytes, 1500)
}

func TestNewOptionsThatCannotBeHad(t *testing.T) {
	for options, says := range map[string]string{
		"rlat,op=read": "op= is for bw", "qps=2": "qps= is for bw", "bw,op=atomic": "use write, read or send", "bw,qps=1025": "1 to 1024",
		"bw,qps=4,count=3": "at least qps=4", "bw,op=send,duplex": "takes no duplex", "mtu=1500": "1024 (for Ethernet's 1500)",
	} {
		_, err := Parse(someClient + options)
		testenv.Fails(t, err, unix.EINVAL, says)
	}
	testenv.Fails(t, start(t, "server,addr=127.0.0.1,cpu=1023").wait(), unix.EINVAL, "cannot do cpu=1023", "the last CPU that it has is")
	testenv.Fails(t, start(t, "server,addr=127.0.0.1,mtu=1024").wait(), unix.EOPNOTSUPP, "cannot do mtu=1024: device iwarp0 is iWARP")

	for server, says := range map[string]string{"qps=2": "leave qps= off the server", "op=read": "leave op= off the server"} {
		_, client := startPair(t, server, "bw,qps=3")
		testenv.Fails(t, client.wait(), unix.ECONNREFUSED, says)
	}
	for _, option := range []string{"qps=2", "op=send"} {
		_, client := startOldPair(t, "bw", "bw,"+option)
		testenv.Fails(t, client.wait(), unix.EOPNOTSUPP, "cannot do "+option+": the peer is not krpingd")
	}
	server, client := startPair(t, "", "wlat,inline=64,count=1")
	bothPass(server, client)
	testenv.Contains(t, client.log(), "inline= does nothing here")
}

func TestPathMTU(t *testing.T) {
	addr := testenv.NeedRoCEAddr(t)
	device := roce.New(roce.Config{})
	pair := func(serverOptions, clientOptions string) (server, client *started) {
		server = startOn(t, &spy{Device: device}, fmt.Sprintf("server,addr=%v,%s", addr, serverOptions))
		return server, startOn(t, &spy{Device: device}, server.clientCommand(fmt.Sprintf("src=%v,bw,size=4k,count=10,%s", addr, clientOptions)))
	}
	server, client := pair("", "mtu=256")
	bothPass(server, client)
	if sent := client.Status().Transport.Sent; sent < 160 {
		t.Errorf("40 KiB went in %d packets", sent)
	}
	_, client = pair("mtu=512", "")
	testenv.Fails(t, client.wait(), unix.ECONNREFUSED, "cannot do mtu=512: the peer uses 4096")
}

func TestSmallWritesStepThroughAPage(t *testing.T) {
	server, targets := start(t, "server,addr=127.0.0.1"), make(map[uint64]bool)
	client := startOn(t, &spy{meddle: func(request *verbs.SendRequest) {
		if request.Op == verbs.OpWrite {
			targets[request.Remote.Addr%4096] = request.Remote.Addr%cacheLine == 0
		}
	}}, server.clientCommand("bw,size=8,count=200"))
	bothPass(server, client)
	for offset := uint64(0); offset < 4096; offset += cacheLine {
		testenv.Equal(t, fmt.Sprint("a Write at ", offset), targets[offset], true)
	}
}

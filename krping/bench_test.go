package krping

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

var benchmarks = []string{"rlat", "wlat", "bw", "bw,duplex"}

func TestBenchmarksInEveryMode(t *testing.T) {
	const count = 300 // past the wrap of wlat's byte
	for _, test := range benchmarks {
		for _, options := range []string{
			"mem_mode=fastreg", "mem_mode=mr,validate", "mem_mode=mw,validate,poll", "mem_mode=dma,validate,txdepth=1", "stag0,crc,txdepth=7,validate",
		} {
			for _, size := range []uint64{1, 70_001} {
				t.Run(fmt.Sprint(test, ",", options, ",", size), func(t *testing.T) {
					server, client := startPair(t, options, fmt.Sprintf("%s,%s,count=%d,size=%d", test, options, count, size))
					bothPass(server, client)
					adverts := Counters{SendBytes: 16, SendMsgs: 1, RecvBytes: 16, RecvMsgs: 1}
					reads, writes := adverts, adverts
					reads.ReadBytes, reads.ReadMsgs, writes.WriteBytes, writes.WriteMsgs = count*size, count, count*size, count
					want := map[string]struct {
						client, server Counters
						ways           uint64
					}{"rlat": {reads, adverts, 1}, "wlat": {writes, writes, 2}, "bw": {writes, adverts, 1}, "bw,duplex": {writes, writes, 2}}[test]
					for end, counters := range map[*started]Counters{client: want.client, server: want.server} {
						s := end.Status()
						testenv.Equal(t, "the counters", s.Counters, counters)
						testenv.Equal(t, "the iterations and the payload", [2]uint64{s.Iterations, s.PayloadBytes}, [2]uint64{count, want.ways * count * size})
						line := regexp.MustCompile(fmt.Sprintf(`(?m)^krping: delta sec \d+ delta usec \d{1,6} iter %d size %d( cycle_iters 300( \w+ [1-9]\d*){3})?$`, count, size))
						testenv.Equal(t, "having a result line", line.MatchString(end.log()), counters != adverts)
					}
				})
			}
		}
	}
}

func TestBenchmarksWithoutAHello(t *testing.T) {
	for test, work := range map[string]string{"rlat": "Read Read", "wlat": "Write Write", "bw": "Write Write Read", "bw,validate": "Write Read Write Read", "rlat,validate": "Read Read"} {
		server, client := startOldPair(t, test+",count=2", test+",count=2")
		bothPass(server, client)
		testenv.Equal(t, "the client's work", strings.Join(client.spy.work, " "), "REG Send "+work)
	}
}

func TestEndsThatDisagreeSaySo(t *testing.T) {
	for _, c := range []struct{ server, client, says string }{
		{"rlat", "bw", "the client's test is bw and the server's is rlat"},
		{"wlat", "count=1", "the client's test is ping and the server's is wlat"},
		{"size=65", "rlat", "the client's size is 64 and the server's is 65"},
		{"wlat,count=5", "wlat,count=4", "the client's count is 4 and the server's is 5"},
	} {
		server, client := startPair(t, c.server, c.client)
		testenv.Fails(t, client.wait(), unix.ECONNREFUSED, c.says)
		testenv.Fails(t, server.wait(), unix.EPROTO, c.says)
	}

	server, client := startOldPair(t, "bw,size=65", "bw")
	testenv.Fails(t, server.wait(), unix.EPROTO, "the peer's size is 64 and this end's is 65")
	testenv.Fails(t, client.wait(), unix.ECONNRESET)
	server, client = startOldPair(t, "", "rlat")
	testenv.Fails(t, client.wait(), unix.EPROTO, "is it running the same test of krping or rping?")
	testenv.Fails(t, server.wait(), unix.ECONNRESET)
	server, client = startOldPair(t, "rlat", "count=1")
	testenv.Fails(t, server.wait(), unix.EPROTO, "out of turn")
	testenv.Fails(t, client.wait(), unix.ECONNRESET)
}

func TestBenchmarksFindWrongData(t *testing.T) {
	for test, op := range map[string]verbs.Opcode{"rlat": verbs.OpRead, "wlat": verbs.OpWrite, "bw": verbs.OpWrite} {
		server, seen := start(t, "server,addr=127.0.0.1,validate"), 0
		// The fifth operation moves other bytes than it should.
		client := startOn(t, &spy{meddle: func(request *verbs.SendRequest) {
			if request.Op != op {
				return
			}
			seen++
			if seen == 5 {
				sge := request.Local[0]
				if op == verbs.OpRead {
					sge.Bytes = sge.Bytes[:60]
					request.Local = []verbs.SGE{sge}
				} else {
					request.Local = []verbs.SGE{{Bytes: sge.Bytes[:30], Key: sge.Key}, {Bytes: sge.Bytes[:1], Key: sge.Key}, {Bytes: sge.Bytes[31:], Key: sge.Key}}
				}
			}
		}, sges: 3}, server.clientCommand(test+",count=100"))
		finder, other := client, server
		if test == "wlat" {
			finder, other = server, client
		}
		testenv.Fails(t, finder.wait(), unix.EBADMSG, "data mismatch! ping 4, offset")
		testenv.Fails(t, other.wait(), unix.ECONNRESET)
	}
}

func TestBenchmarksEnd(t *testing.T) {
	stop := errors.New("stop")
	for _, test := range append(benchmarks, "fr", "bw,op=read", "bw,op=send") {
		t.Run(test, func(t *testing.T) {
			running := func(options string) (server, client *started) {
				server, client = startPair(t, "", test+options)
				client.until("some iterations", func(s Status) bool { return s.Iterations > 10 })
				return server, client
			}
			bothPass(startPair(t, "", test+",duration=0.02"))

			server, client := running("")
			client.cancel(stop)
			bothPass(server, client)
			testenv.Contains(t, client.log(), fmt.Sprintf(": %d ", client.Status().Iterations))

			server, client = running(",count=2000000000")
			client.cancel(stop)
			testenv.Fails(t, client.wait(), stop)
			testenv.Must(t, server.wait())

			server, client = running(",count=2000000000")
			server.cancel(stop)
			testenv.Fails(t, server.wait(), stop)
			testenv.Fails(t, client.wait(), unix.ECONNRESET)
		})
	}
}

func TestDuplexServerOwesItsGoodbye(t *testing.T) {
	const options = "bw,duplex,txdepth=32768,size=1,count=100000"
	server, client := startPair(t, "txdepth=1", options)
	bothPass(server, client)

	hung := make(chan struct{})
	defer close(hung)
	server = startOn(t, &spy{meddle: func(request *verbs.SendRequest) {
		if noticeIn(request) == goodbye {
			<-hung
		}
	}}, "server,addr=127.0.0.1")
	testenv.Fails(t, start(t, server.clientCommand("bw,duplex,count=1,timeout=0.2")).wait(), unix.ETIMEDOUT)
}

func TestBandwidthFindsALostWriteOfOneByte(t *testing.T) {
	server := start(t, "server,addr=127.0.0.1")
	lose := onNth(verbs.OpWrite, 70, func(request *verbs.SendRequest) { request.Local = nil })
	testenv.Fails(t, startOn(t, lose, server.clientCommand("bw,validate,size=1,count=100")).wait(), unix.EBADMSG)
}

func TestWriteLatencySaysWhenItCannotValidate(t *testing.T) {
	server, client := startOldPair(t, "wlat", "wlat,validate,count=1")
	bothPass(server, client)
	testenv.Contains(t, client.log(), "validate is off")
	testenv.Equal(t, "validate", client.Status().Validate, false)
}

// A Write that TCP has taken is complete, and has not arrived.
func TestBandwidthWaitsForTheData(t *testing.T) {
	server := start(t, "server,addr=127.0.0.1")
	client := startOn(t, &spy{meddle: func(request *verbs.SendRequest) {
		if request.Op == verbs.OpWrite {
			request.Remote.Key++
		}
	}}, server.clientCommand("bw,count=1"))
	testenv.Fails(t, client.wait(), unix.EPROTO)
	testenv.Equal(t, "the payload", client.Status().PayloadBytes, 0)
	testenv.Equal(t, "having a result line", strings.Contains(client.log(), "delta"), false)
}

func TestRegistrationLoop(t *testing.T) {
	for lacks, work := range map[verbs.Features]string{0: "REG INV REG INV", verbs.FastRegistration: "BIND INV BIND INV"} {
		server := start(t, "server,addr=127.0.0.1")
		client := startOn(t, &spy{lacks: lacks}, server.clientCommand("fr,count=2,size=100k"))
		bothPass(server, client)
		testenv.Equal(t, "the work", strings.Join(client.spy.work, " "), work)
		testenv.Equal(t, "the counters", client.Status().Counters, Counters{})
	}
	server := start(t, "server,addr=127.0.0.1")
	testenv.Fails(t, startOn(t, &spy{lacks: verbs.FastRegistration | verbs.MemoryWindows}, server.clientCommand("fr")).wait(),
		unix.EOPNOTSUPP, "cannot do fr: device iwarp0 lacks fast-registration")
}

func TestBenchmarksAllocateNothing(t *testing.T) {
	testenv.NeedExactAllocations(t)
	for _, test := range append(benchmarks, "bw,op=read", "bw,op=send") {
		t.Run(test, func(t *testing.T) {
			server, client := startPair(t, "", test+",validate")
			checkNoAllocations(server, client, 0)
		})
	}
}

package tool

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
)

// perftestPair starts both ends. The server's flags come last, and so win.
func (b *bench) perftestPair(both, serverOnly, clientOnly string) (server, client *session.Session) {
	b.Helper()
	server = b.serve("perftest " + both + " --source_ip HOST " + serverOnly)
	return server, b.start("perftest " + both + " HOST " + clientOnly)
}

func (b *bench) bothPass(server, client *session.Session) {
	b.Helper()
	testenv.Must(b, b.wait(client))
	testenv.Must(b, b.wait(server))
}

func TestPerftestInEveryWay(t *testing.T) {
	const all, bandwidth = "write_bw read_bw send_bw atomic_bw write_lat read_lat send_lat atomic_lat", "write_bw read_bw send_bw"
	for _, c := range []struct {
		device, tests, flags string
		iterations           uint64
	}{
		{"roce0", all, "", 30}, {"roce0", all, "-R -e", 30}, {"roce0", all, "-z --reversed", 30},
		{"roce0", bandwidth + " atomic_bw", "-b -q 3 -e -t 4", 90}, {"roce0", "write_bw read_bw atomic_bw", "-l 4 -Q 2 --perform_warm_up", 30},
		{"roce0", "atomic_bw atomic_lat", "-A CMP_AND_SWAP", 30}, {"roce0", "write_bw write_lat", "--write_with_imm -r 3", 30},
		{"roce0", "send_bw send_lat", "-c UD -R", 30}, {"roce0", "send_bw send_lat", "-c UD -a -m 512", 9 * 30}, {"roce0", "send_bw", "-c UD -b -q 2 -R", 60},
		{"roce0", "send_bw send_lat", "--send_with_imm --use-srq", 30}, {"roce0", "send_bw send_lat", "-c UD -R --use-srq", 30},
		{"roce0", bandwidth, "--mr_per_qp -q 3 --retry_count 9 --disable_numa", 90}, {"roce0", "write_bw send_lat", "--numa_node 0 -e", 30},
		{"iwarp0", "send_bw", "-R --use-srq -r 3", 30},
		{"iwarp0", bandwidth + " write_lat read_lat send_lat", "-R -s 5000", 30}, {"iwarp0", "send_bw", "-R -b -q 2 -r 3 -e", 60},
	} {
		for test := range strings.FieldsSeq(c.tests) {
			for _, checked := range []string{"", "--validate"} {
				command := fmt.Sprint(test, " -n 30 ", c.flags, " ", checked)
				t.Run(c.device+" "+command, func(t *testing.T) {
					b := newBenchOn(t, c.device)
					server, client := b.perftestPair(command, "", "")
					b.bothPass(server, client)
					for _, s := range []*session.Session{server, client} {
						r := s.Result()
						if r.Role == "server" && (test == "read_lat" || test == "atomic_lat") { // which learns nothing
							continue
						}
						testenv.Equal(t, "the iterations of the "+r.Role, r.Iterations, c.iterations)
						testenv.Equal(t, "having a rate, and a latency", [2]bool{r.Gbps > 0, r.Latency != nil}, [2]bool{true, strings.HasSuffix(test, "_lat")})
					}
				})
			}
		}
	}
}

func TestPerftestAtEverySize(t *testing.T) {
	for _, command := range []string{"write_bw -b", "send_bw -r 3", "write_lat"} {
		b := newBenchOn(t, "iwarp0")
		server, client := b.perftestPair(command+" -R -a -n 5", "", "")
		b.bothPass(server, client)
		sizes := client.Result().Sizes
		testenv.Equal(t, "the sizes", [3]int{len(sizes), sizes[0].Size, sizes[22].Size}, [3]int{23, 2, 8 << 20})
	}
}

func TestPerftestForATime(t *testing.T) {
	for _, command := range []string{"write_bw -q 2", "send_bw -b", "send_bw -c UD", "write_lat", "send_lat", "read_lat"} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			b := newBenchOn(t, "roce0")
			server, client := b.perftestPair(command+" -D 1 -e -s 64", "", "")
			b.bothPass(server, client)
			r := client.Result()
			testenv.Equal(t, "having run", r.Iterations > 0 && r.Seconds > 0, true)
			testenv.Equal(t, "having percentiles", r.Latency != nil, strings.Contains(command, "_lat"))
		})
	}
}

func TestAnEndlessPerftestPassesAtAStop(t *testing.T) {
	for _, command := range []string{"write_bw", "send_bw", "read_bw -b"} {
		for stopped := range 2 {
			testenv.WithGrowingLimit(t, time.Second, func(time.Duration) error { // a busy machine may outlast the grace
				b := newBenchOn(t, "roce0")
				server, client := b.perftestPair(command+" --run_infinitely -e -s 64", "", "")
				testenv.Eventually(t, "a message", func() bool { return client.Progress().Iterations > 0 })
				[]*session.Session{server, client}[stopped].Stop(session.ErrStopRequested)
				if err := b.wait(client); err != nil {
					return err
				}
				return b.wait(server)
			})
		}
	}
}

func TestAStoppedPerftestFailsItsPeer(t *testing.T) {
	b := newBenchOn(t, "roce0")
	server, client := b.perftestPair("write_bw -n 100000000 -e", "", "")
	testenv.Eventually(t, "a message", func() bool { return client.Progress().Iterations > 0 })
	client.Stop(session.ErrStopRequested)
	testenv.Fails(t, b.wait(client), session.ErrStopRequested)
	testenv.Fails(t, b.wait(server), unix.ECONNRESET, "the peer gave up", "stopped")
}

func TestPerftestNamesTheFlagsThatDiffer(t *testing.T) {
	for flags, says := range map[string]string{
		"-s 4K -n 9":     "-s is 4096 here, and 65536 at the peer; -n is 9 here, and 1000 at the peer",
		"-q 2 -b":        "-q is 2 here, and 1 at the peer; only this end has -b",
		"-D 3":           "only this end has -D",
		"--report_gbits": "only this end has --report_gbits",
		"--validate":     "only this end has --validate",
		"--reversed":     "only one end has --reversed",
		"-c UD -s 64":    "-c is UD here, and RC at the peer",
	} {
		b := newBenchOn(t, "roce0")
		server, client := b.perftestPair("send_bw", "", flags)
		testenv.Fails(t, b.wait(client), unix.EPROTO, says)
		testenv.Fails(t, b.wait(server), unix.EPROTO, "the same flags")
	}
}

func TestPerftestRefusesByName(t *testing.T) {
	b := newBench(t)
	for command, says := range map[string]string{
		"": "first name the test", "write_bw a b": "one host", "write_bw -c XRC": "-c XRC: krpingd has only RC and UD", "send_bw -g": "multicast",
		"write_bw --odp": "--odp: it cannot be honoured", "write_bw --re": "--re may be --recv_post_list or", "write_bw --nosuch": "unknown option",
		"write_bw -c UD": "only for the send tests", "read_lat -b": "-b is only for the bandwidth tests", "write_bw -o 4": "-o is only for",
		"atomic_bw -s 16": "8 bytes", "write_bw -n 4": "from 5 to", "write_bw -s 2G": "from 1 byte", "write_bw -D 2 -f 1": "leaves nothing",
		"write_bw --output=latency": "not a figure of write_bw", "write_bw --rate_limit=1 --rate_limit_type=PP": "krpingd has SW",
		"write_bw HOST --persist": "no host", "write_bw --out_json": "absolute path",
		"write_bw --use-srq": "only for the send tests", "write_bw --pin_cores=3-1": "a list of CPUs",
		"write_bw --pin_cores=0 --numa_node=0": "only one of",
	} {
		testenv.Fails(t, b.run("perftest "+command), unix.EINVAL, says)
	}
	for command, says := range map[string]string{
		"write_bw -d iwarp0": "without -R", "atomic_lat -R": "device iwarp0 has no atomics", "send_bw -R -c UD": "-c UD",
		"send_bw -R --send_with_imm": "--send_with_imm: device iwarp0 has no immediate data",
		"write_bw --force-link=IB":   "has the link layer Ethernet",
	} {
		testenv.Fails(t, b.run("perftest "+command), unix.EOPNOTSUPP, says)
	}
}

func TestPerftestIgnoresWhatTheOriginalIgnores(t *testing.T) {
	for _, command := range []string{
		"write_bw --cpu_util -f 1 -r 64 --report-both -S 3 --rate_units=M", "write_bw -R -S 3 --pkey_index=1 --ipv6 -x 3 -m 1024",
		"write_lat --perform_warm_up -Q 5 -w 1e9 --rate_limit=1", "send_bw --perform_warm_up --recv_post_list=4 --force-link=Ethernet",
		"read_bw -o 200 -r 1 --cqe_poll=16 --disable_dynamic_polling --no_lock --no_enhanced_reorder", "read_lat --client --vlan_en",
		"write_bw -d iwarp0 -R -m 1024 -u 20 -x 3 --retry_count=3",
	} {
		b := newBenchOn(t, "roce0")
		server, client := b.perftestPair(command+" -n 5", "", "")
		b.bothPass(server, client)
		testenv.Equal(t, "the iterations of "+command, client.Result().Iterations, 5)
		testenv.Equal(t, "a column that was not measured", strings.Contains(b.logged(), "CPU_Util"), false)
	}
}

func TestQPsShareTheirReceives(t *testing.T) {
	for device, flags := range map[string]string{"roce0": "-r 8 -b", "iwarp0": "-R -r 8"} {
		b := newBenchOn(t, device)
		server, client := b.perftestPair("send_bw --use-srq -q 4 -n 100 -s 64 "+flags, "", "")
		b.bothPass(server, client)
		testenv.Equal(t, "the receives", server.Result().Counters.RecvMsgs, 400)
		testenv.Contains(t, b.logged(), "Using SRQ      : ON")
	}
}

func TestPerftestRefusesAPlaceThatTheHostLacks(t *testing.T) {
	for flags, says := range map[string]string{"--pin_cores=1023": "cannot do --pin_cores 1023", "--numa_node=1023": "no such node"} {
		b := newBenchOn(t, "roce0")
		server, client := b.perftestPair("write_bw", "", flags)
		testenv.Fails(t, b.wait(client), unix.EINVAL, says)
		testenv.Fails(t, b.wait(server), unix.ECONNRESET)
	}
}

// With few slots, a Write used to overtake the reading back of the message before it.
func TestValidationPassesGoodDataAndFindsBadDataAtEverySize(t *testing.T) {
	for _, size := range []string{"1", "4K", "300K", "512K", "1M", "4M"} {
		b, command := newBenchOn(t, "iwarp0"), "write_bw -R --validate -n 10 -s "+size
		b.bothPass(b.perftestPair(command, "", ""))
		server, client := b.perftestPair(command, "", "--fault corrupt@7")
		testenv.Fails(t, b.wait(client), unix.EBADMSG, "message 7 of QP 1")
		testenv.Fails(t, b.wait(server), unix.ECONNRESET)
	}
}

func TestPerftestBoundsAndReports(t *testing.T) {
	b, file := newBenchOn(t, "roce0"), filepath.Join(t.TempDir(), "report")
	server, client := b.perftestPair("read_bw -n 5 --report_gbit --limit_m=1000 --out_json_f "+file, "", "")
	testenv.Fails(t, b.wait(client), unix.ERANGE, "is below -y 1000")
	testenv.Fails(t, b.wait(server), unix.ERANGE, "is below -y 1000")
	testenv.Contains(t, b.logged(), "BW average[Gb/sec]", "Error: Msg rate  is below msg_rate limit")

	text := must(os.ReadFile(file))
	var report map[string]map[string]json.RawMessage
	testenv.Must(t, json.Unmarshal(text, &report))
	testenv.Equal(t, "the test", string(report["test_info"]["test"])+string(report["results"]["n_iterations"]), `"RDMA_Read_BW_Test"5`)
	testenv.Equal(t, "the lines", strings.Count(string(text), "\n"), len(report["test_info"])+len(report["results"])+6)
}

func TestPerftestKeepsToItsRate(t *testing.T) {
	b := newBenchOn(t, "roce0")
	server, client := b.perftestPair("send_bw -n 51 -s 8 --rate_limit=1000 --rate_units=p", "", "")
	b.bothPass(server, client)
	testenv.Equal(t, "having taken 50 ms at least", client.Result().Seconds >= 0.05, true)
}

func TestPerftestFaults(t *testing.T) {
	for _, c := range []struct {
		test, fault string
		onServer    bool
		errno       unix.Errno
	}{
		{"write_bw", "corrupt@3", false, unix.EBADMSG}, {"read_bw", "corrupt@3", false, unix.EBADMSG}, {"atomic_bw", "corrupt@3", false, unix.EBADMSG},
		{"send_bw", "corrupt@19", true, unix.EBADMSG}, {"write_lat -s 64", "corrupt@19", false, unix.EBADMSG}, {"send_lat", "corrupt@3", true, unix.EBADMSG},
		{"send_bw -c UD", "corrupt@3", true, unix.EBADMSG}, {"write_bw", "bad_rkey@3", false, unix.EPROTO}, {"read_lat", "disconnect@3", false, unix.ECONNRESET},
		{"write_bw -R", "reject", true, unix.ECONNREFUSED}, {"write_bw", "no_register", true, unix.EOPNOTSUPP},
	} {
		b, flags := newBenchOn(t, "roce0"), [2]string{"", "--fault " + c.fault}
		if c.onServer {
			slices.Reverse(flags[:])
		}
		other, faulty := b.perftestPair(c.test+" -n 20 --validate", flags[0], flags[1])
		if c.onServer {
			other, faulty = faulty, other
		}
		testenv.Fails(t, b.wait(faulty), c.errno, "after the injected fault")
		testenv.Equal(t, "the other end's having failed at "+c.test+" "+c.fault, b.wait(other) != nil, true)
	}
}

func TestAStalledPerftestTimesOut(t *testing.T) {
	testenv.WithGrowingLimit(t, 300*time.Millisecond, func(limit time.Duration) error {
		b := newBenchOn(t, "roce0")
		server, client := b.perftestPair("write_bw -e", fmt.Sprint("--timeout ", limit.Seconds()), "--fault stall@5 --timeout 0")
		err := b.wait(server)
		testenv.Fails(t, err, unix.ETIMEDOUT)
		testenv.Fails(t, b.wait(client), unix.ECONNRESET, "the peer gave up")
		if !strings.Contains(err.Error(), "waiting for the peer to finish") {
			return err
		}
		return nil
	})
}

func TestASideChannelThatIsNotPerftest(t *testing.T) {
	start := slices.Concat(wire.Version(606).Encode(), wire.EncodeSize(4096), wire.EncodeSize(64), wire.EncodeMTU(1024))
	for says, c := range map[string]struct {
		sent  string
		errno unix.Errno
	}{
		"it is not perftest":     {"GET /\n", unix.EPROTO},
		"after 4 of 16 bytes":    {"6.06", unix.ECONNRESET},
		"the oldest that works":  {string(wire.Version(560).Encode()), unix.EPROTO},
		"the size of a page":     {string(start[:16]) + "\x7f\x00\x00\x00", unix.EPROTO},
		"the keys of a QP":       {string(start) + strings.Repeat("f", 108), unix.EPROTO},
		"only one end has a GID": {string(start) + string(wire.Keys{QPN: 9}.Text()), unix.EPROTO},
		"no answer":              {"", unix.ETIMEDOUT},
	} {
		b, timeout := newBenchOn(t, "roce0"), "60"
		if c.sent == "" {
			timeout = "0.05"
		}
		server := b.serve("perftest write_bw --source_ip HOST --timeout " + timeout)
		conn := must(net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(server.Progress().Local)))
		testenv.CloseLater(t, conn)
		if c.sent != "" {
			must(conn.Write([]byte(c.sent)))
			testenv.Must(t, conn.CloseWrite())
		}
		err := b.wait(server)
		testenv.Fails(t, err, c.errno, says)
		testenv.Equal(t, "the errno", errno.Of(err), c.errno)
	}
}

func TestAStandingPerftestServerTakesClientsAtOnce(t *testing.T) {
	for _, flags := range []string{"", "-R"} {
		b := newBenchOn(t, "roce0")
		server := b.serve("perftest send_bw -n 20 -q 3 -e --validate --persist --source_ip HOST " + flags)
		var clients []*session.Session
		for range 4 {
			clients = append(clients, b.start("perftest send_bw -n 20 -q 3 -e --validate HOST "+flags))
		}
		testenv.Fails(t, b.run("perftest send_bw HOST "+flags), unix.EPROTO, "the same flags")
		for _, client := range clients {
			testenv.Must(t, b.wait(client))
		}
		testenv.Eventually(t, "the server's count", func() bool { return *server.Progress().Clients == stats.Clients{Passed: 4, Failed: 1} })
		testenv.Equal(t, "its iterations", server.Progress().Iterations, 4*3*20)
	}
}

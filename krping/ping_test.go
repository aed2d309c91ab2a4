package krping

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestSizesValidateAndCount(t *testing.T) {
	for _, size := range []uint64{1, 2, 8, 13, 14, 64, 97, 4099, 65535, 131072, 1<<20 + 3, 64 << 20} {
		for _, crc := range []string{"", ",crc"} {
			t.Run(fmt.Sprint(size, crc), func(t *testing.T) {
				n := uint64(12)
				if size > 1<<20 {
					n = 2
				}
				options := fmt.Sprintf("size=%d,count=%d,validate%s", size, n, crc)
				server, client := startPair(t, options, options)
				bothPass(server, client)
				want := Counters{SendBytes: 32 * n, SendMsgs: 2 * n, RecvBytes: 32 * n, RecvMsgs: 2 * n}
				testenv.Equal(t, "the client's counters", client.Status().Counters, want)
				want.WriteBytes, want.WriteMsgs, want.ReadBytes, want.ReadMsgs = size*n, n, size*n, n
				testenv.Equal(t, "the server's counters", server.Status().Counters, want)
			})
		}
	}
}

func TestWorkOfEachMode(t *testing.T) {
	const (
		fastClient = "INV REG Send INV REG Send INV REG Send INV REG Send"
		fastServer = "INV REG Read fenced-INV Send REG Write Send INV REG Read fenced-INV Send REG Write Send"
		plain      = "Read Send Write Send Read Send Write Send"
	)
	for _, c := range []struct {
		options, client, server string
		keys                    int
	}{
		{"", fastClient, fastServer, 4},
		{"txdepth=1,poll", fastClient, fastServer, 4},
		{"server_inv", "REG Send REG Send REG Send REG Send", strings.ReplaceAll(fastServer, "Send", "SendInv"), 4},
		{"read_inv", fastClient, "REG ReadInv Send REG Write Send INV REG ReadInv Send REG Write Send", 4},
		{"local_dma_lkey", fastClient, strings.ReplaceAll(fastServer, "REG Write", "Write"), 4},
		{"read_inv,local_dma_lkey", fastClient, "REG ReadInv Send Write Send REG ReadInv Send Write Send", 4},
		{"mem_mode=mr", "Send Send Send Send", plain, 2},
		{"mem_mode=dma,local_dma_lkey", "Send Send Send Send", plain, 1},
		{"mem_mode=mw", "BIND Send INV BIND Send INV BIND Send INV BIND Send", plain, 4},
		{"mem_mode=mw,server_inv", "BIND Send BIND Send BIND Send BIND Send", strings.ReplaceAll(plain, "Send", "SendInv"), 4},
	} {
		t.Run(c.options, func(t *testing.T) {
			server, client := startPair(t, "validate,"+c.options, "count=2,validate,"+c.options)
			bothPass(server, client)
			testenv.Equal(t, "the client's work", strings.Join(client.spy.work, " "), c.client)
			testenv.Equal(t, "the server's work", strings.Join(server.spy.work, " "), c.server)
			keys := make(map[verbs.Key]bool)
			for i, a := range client.spy.adverts {
				keys[a.Key] = true
				if c.keys == 4 {
					testenv.Equal(t, "the tag", int(a.Key&0xff), i+1)
				}
			}
			testenv.Equal(t, "the number of keys", len(keys), c.keys)

			// Enough pings for the tag to wrap.
			bothPass(startPair(t, "validate,"+c.options, "count=300,validate,"+c.options))
		})
	}
}

func TestEndsThatDifferAndStillAgree(t *testing.T) {
	for _, c := range [][2]string{{"size=1000", "size=10"}, {"server_inv", ""}, {"mem_mode=mr", "mem_mode=mw"}, {"crc", ""}, {"count=2", ""}} {
		bothPass(startPair(t, "validate,"+c[0], "count=3,validate,"+c[1]))
	}
}

func TestAddressForms(t *testing.T) {
	testenv.NeedIPv6(t)
	for _, c := range [][2]string{
		{"addr=0.0.0.0", "addr=127.0.0.2"}, {"addr6=::", "addr=::1"}, {"addr=::1", "addr6=::1"},
		{"addr=localhost", "addr=localhost"}, {"addr=127.0.0.1", "addr=::ffff:127.0.0.1"},
	} {
		server := start(t, "server,"+c[0])
		bothPass(server, start(t, server.clientCommand("count=1,"+c[1])))
	}
}

func TestVerboseLogsEachPing(t *testing.T) {
	server, client := startPair(t, "size=100,verbose,port=0", "count=2,size=100,verbose")
	const (
		first  = "ping data: rdma-ping-0: ABCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqrs\n"
		second = "ping data: rdma-ping-1: BCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqrst\n"
	)
	testenv.Equal(t, "the client's log", client.log(), "krping: "+first+"krping: "+second)
	testenv.Equal(t, "the server's log", server.log(),
		fmt.Sprintf("krping: listening on %v\nkrping: server %skrping: server %s", server.addr(), first, second))
}

func TestTraceIsInTheModulesOrder(t *testing.T) {
	server, client := startPair(t, "debug,server_inv,txdepth=8", "debug,count=1,size=64,validate,verbose")
	resources := []string{
		"created pd ", "created cq ", "created qp ", "krping: krping_setup_buffers called on cb ",
		"krping: reg rkey 0x", " page_list_len 1\n", "krping: allocated & registered buffers...\n",
	}
	end := []string{"cma_event type 10 ", "cq flushed\n", "krping_free_buffers called on cb ", "destroy cm_id "}
	testenv.Contains(t, client.log(), slices.Concat([]string{
		"krping: proc write |client,addr=127.0.0.1,", "|\nclient\nipaddr (127.0.0.1)\nport ",
		"count 1\nsize 64\nvalidate data\nverbose\ncreated cm_id ", "cma_event type 0 ", "cma_event type 2 ",
		"Fastreg supported - device_cap_flags 0x", "rdma_resolve_addr - rdma_resolve_route successful\n",
	}, resources, []string{
		"cma_event type 9 ", " (parent)\nESTABLISHED\nrdma_connect successful\n",
		"krping: post_inv = 1, reg_mr new rkey 0x", "01 pgsz ", "RDMA addr ", "01 len 64\nsend completion\nrecv completion\n",
		"krping: post_inv = 1, ", "02 len 64\nsend completion\nrecv completion\nkrping: ping data: ",
	}, end)...)
	testenv.Contains(t, server.log(), slices.Concat([]string{
		"|\nserver\nipaddr (127.0.0.1)\ntxdepth 8\ncreated cm_id ", "rdma_bind_addr successful\nrdma_listen\n",
		"cma_event type 4 ", " (child)\nchild cma ", "Fastreg supported",
	}, resources, []string{
		"accepting client connection request\ncma_event type 9 ", " (child)\nESTABLISHED\n",
		"recv completion\nReceived rkey ", " len 64 from peer\nserver received sink adv\nkrping: post_inv = 1, ",
		"server posted rdma read req \nrdma read completion\nserver received read complete\nsend-w-inv rkey 0x",
		"01\nserver posted go ahead\nsend completion\nrecv completion\nReceived rkey ", "krping: post_inv = 0, ",
		"rdma write from lkey ", " len 64\nrdma write completion\nserver rdma write complete \nsend-w-inv rkey 0x",
		"02\nserver posted go ahead\nsend completion\n",
	}, end)...)
}

func TestPingLoopAllocatesNothing(t *testing.T) {
	testenv.NeedExactAllocations(t)
	for _, options := range []string{"", "server_inv,read_inv,crc", "mem_mode=mw,size=100k", "mem_mode=mr,local_dma_lkey"} {
		server, client := startPair(t, "validate,"+options, "validate,"+options)
		checkNoAllocations(server, client, 0)
	}
}

// checkNoAllocations watches an endless pair, and then stops it. background is how many
// allocations the rest of the process may make meanwhile.
func checkNoAllocations(server, client *started, background uint64) {
	const pings = 2000
	pingsFrom := func(from, count uint64) {
		client.until("more pings", func(s Status) bool { return s.Iterations >= from+count })
	}
	pingsFrom(0, 200)
	// The count is the whole process's, in which a thread starts or a pool fills now and then. An
	// allocation in the loop would show in every stretch, so the best one counts.
	allocations := uint64(math.MaxUint64)
	for try := 0; try < 20 && allocations > background; try++ {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		pingsFrom(client.Status().Iterations, pings)
		runtime.ReadMemStats(&after)
		allocations = min(allocations, after.Mallocs-before.Mallocs)
	}
	client.t.Logf("%d allocations in %d pings", allocations, pings)
	if allocations > background {
		client.t.Errorf("%s allocates", client.config.trace[0])
	}
	client.cancel(nil)
	bothPass(server, client)
}

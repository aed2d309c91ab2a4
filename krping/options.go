package krping

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// An option is declared once, here. The parser, the help and the reference all read this table.
type option struct {
	// names are its spellings, the usual one first.
	names []string
	// value stands for its argument in the help. A flag has none.
	value string
	// optional lets the argument be left out.
	optional bool
	help     string
	set      func(c *config, value string) error
	// trace is the module's debug line for it, with %s for the argument.
	trace string
}

func options() []option {
	return []option{
		{
			names: []string{"client"}, trace: "client", set: do(func(c *config) { c.role = Client }),
			help: "Connect to a server and ping it.",
		},
		{
			names: []string{"server"}, trace: "server", set: do(func(c *config) { c.role = Server }),
			help: "Take one client and answer its pings.",
		},
		{
			names: []string{"addr"}, value: "ADDR", trace: "ipaddr (%s)", set: address(false),
			help: "The address to listen on or to reach: IPv4, IPv6 or a host name. 0.0.0.0 and :: each cover their own family. A client tries both families of a name, IPv4 first.",
		},
		{
			names: []string{"addr6"}, value: "ADDR", trace: "ipv6addr (%s)", set: address(true),
			help: "The same, for IPv6 only. A link-local address takes %INTERFACE.",
		},
		{
			names: []string{"port"}, value: "N", trace: "port %s",
			set:  integer("port", 0, math.MaxUint16, func(c *config) *int { return &c.port }),
			help: "The port. A client needs one. A server with none, or 0, picks one and logs it.",
		},
		{
			names: []string{"src"}, value: "ADDR", set: setSource,
			help: "The client's source address.",
		},
		{
			names: []string{"dev"}, value: "NAME", set: setDevice,
			help: "The device to test, as the devices file names it.",
		},
		{
			names: []string{"name"}, value: "NAME", set: (*config).SetName,
			help: "Names the session: a letter, then letters, digits, dots, underscores and dashes.",
		},
		{
			names: []string{"background"}, set: do(func(c *config) { c.Background = true }),
			help: "The write returns once a server listens, or a client has connected. The session's ctl file waits for the rest.",
		},
		{
			names: []string{"persist"}, set: do(func(c *config) { c.persist = true }),
			help: "A server takes any number of clients, at the same time too, until it is stopped.",
		},
		{
			names: []string{"retry"}, set: do(func(c *config) { c.retry = true }),
			help: "A client connects again after a failure, counts it, and goes on to its count or duration. It then ends as failed. With background, the write returns after the first attempt to connect.",
		},
		{
			names: []string{"count"}, value: "N", trace: "count %s",
			set:  integer("count", 0, math.MaxInt32, func(c *config) *int { return &c.count }),
			help: "How many pings, or operations of a benchmark; 0, the default, is endless. A server fails if its client leaves after fewer.",
		},
		{
			names: []string{"duration"}, value: "SECONDS",
			set:  seconds(func(c *config, d time.Duration) { c.duration = d }),
			help: "A client ends, and passes, after this long, unless count ends it first.",
		},
		{
			names: []string{"warmup"}, value: "SECONDS",
			set:  seconds(func(c *config, d time.Duration) { c.warmup = d }),
			help: "A client runs this long before the figures of both ends start, and with them count, duration and a fault's iterations.",
		},
		{
			names: []string{"interval"}, value: "SECONDS",
			set:  seconds(func(c *config, d time.Duration) { c.interval = d }),
			help: "A client's pause between pings, or between the operations of rlat and wlat. With retry, bw streams for 0.1 seconds after each pause, on a new connection, so its server needs persist.",
		},
		{
			names: []string{"size"}, value: "BYTES", trace: "size %s", set: setSize,
			help: "Bytes in a ping, from 1 to 64M; k and M, or KiB and MiB, are powers of 1024. The default is 64, or on a server that of its client. A server's must be at least its client's, and in a benchmark the same.",
		},
		{
			names: []string{"validate"}, trace: "validate data", set: do(func(c *config) { c.validate = true }),
			help: "The server of a ping checks the pattern that it reads, and rlat, wlat and bw check all their data. " +
				"The client of a ping always compares the echo with what it sent.",
		},
		{
			names: []string{"verbose"}, trace: "verbose", set: do(func(c *config) { c.verbose = true }),
			help: "Log the first 64 bytes of every ping. The benchmarks log none.",
		},
		{
			names: []string{"debug"}, set: do(func(c *config) { c.debug = true }),
			help: "Log the module's debug trace for this session.",
		},
		{
			names: []string{"mem_mode"}, value: "MODE", set: setMemMode,
			help: "How buffers are opened to the peer. fastreg (or reg): registered under a new key each time that one is offered; the default on a device that can do so. mr: each registered once; the default on other devices. " +
				"mw (or window): a memory window is bound each time that one is offered. dma: one key covers all of the session's buffers.",
		},
		{
			names: []string{"dmamr"}, set: do(func(c *config) { c.memMode = DMA }),
			help: "The same as mem_mode=dma.",
		},
		{
			names: []string{"server_inv", "server_invalidate"}, set: do(func(c *config) { c.serverInv = true }),
			help: "The server invalidates the client's keys, by Send with Invalidate. A client with it checks that the server does. It implies fastreg or, on a device without that, mw.",
		},
		{
			names: []string{"read_inv", "read-inv"}, set: do(func(c *config) { c.readInv = true }),
			help: "The server's Read invalidates its own sink key.",
		},
		{
			names: []string{"local_dma_lkey", "stag0"}, set: do(func(c *config) { c.localDMAKey = true }),
			help: "The server's Write uses the device's local key, and needs no registration.",
		},
		{
			names: []string{"txdepth", "tx-depth"}, value: "N", trace: "txdepth %s",
			set: integer("txdepth", 1, maxTxDepth, func(c *config) *int { return &c.txDepth }),
			help: "The depth of the send queue, 64 by default. bw keeps that many operations in flight on each connection, " +
				"within 64 MiB, and fr half as many registrations. On a software device, the other tests have a shorter queue by default.",
		},
		{
			names: []string{"tos"}, value: "N",
			set:  setTOS,
			help: "The IP type of service of this end's packets. Without it, a server on a RoCE NIC takes its client's.",
		},
		{
			names: []string{"mtu"}, value: "BYTES", set: setMTU,
			help: "The path MTU on RoCE and InfiniBand: 256, 512, 1024, 2048 or 4096. The test fails if either end cannot use it.",
		},
		{
			names: []string{"inline"}, value: "BYTES",
			set:  integer("inline", 0, math.MaxInt16, func(c *config) *int { return &c.inline }),
			help: "The largest payload that a NIC gets within the request, which saves it a trip to memory. By default that is the data of wlat up to 220 bytes and of bw up to 60, and messages of 16.",
		},
		{
			names: []string{"cpu"}, value: "N",
			set:  integer("cpu", 0, 1023, func(c *config) *int { return &c.cpu }),
			help: "Keep this end's test on one CPU. By default a benchmark keeps to the NUMA node of its NIC.",
		},
		{
			names: []string{"gpu"}, value: "N", set: setGPU,
			help: "This end's data is in the memory of that GPU. N is its number, its PCI address, or near for the GPU nearest to the NIC. " +
				"It needs a NIC, and is for the ping, rlat and bw.",
		},
		{
			names: []string{"poll"}, set: do(func(c *config) { c.poll = true }),
			help: "Spin for completions, and never sleep.",
		},
		{
			names: []string{"crc"}, set: do(func(c *config) { c.crc = true }),
			help: "Ask for MPA CRCs on iWARP. If either end asks, both use them.",
		},
		{
			names: []string{"wait"}, value: "SECONDS",
			set:  seconds(func(c *config, d time.Duration) { c.Wait = &d }),
			help: "How long a server waits for its first client (default, and 0: forever), or a client retries a refused connect (default 2; 0: one try).",
		},
		{
			names: []string{"timeout"}, value: "SECONDS",
			set:  seconds(func(c *config, d time.Duration) { c.Timeout = d }),
			help: "How long to wait for an answer from the peer (default 30; 0: forever). It does not limit a server's wait for the next ping, or for the end of a benchmark in which it only lends its memory.",
		},
		{
			names: []string{"steady"}, set: do(func(c *config) { c.steady = true }),
			help: "The timeout of a ping or wlat server also limits its wait for the next iteration. Use it for clients that have no interval.",
		},
		{
			names: []string{"min_gbps"}, value: "X", set: bound("min_gbps", func(c *config) *float64 { return &c.minGbps }),
			help: "A client fails with ERANGE if its result's gbps is below this.",
		},
		{
			names: []string{"max_p50_us"}, value: "X", set: bound("max_p50_us", func(c *config) *float64 { return &c.maxP50 }),
			help: "The same if its median round trip takes more microseconds than this. It is for the ping, rlat and wlat.",
		},
		{
			names: []string{"max_p99_us"}, value: "X", set: bound("max_p99_us", func(c *config) *float64 { return &c.maxP99 }),
			help: "The same for the 99th percentile.",
		},
		{
			names: []string{"max_retransmits"}, value: "N", set: setMaxRetransmits,
			help: "The same if it has sent more than N packets again. Only roce0 counts those for a connection, so other devices refuse it.",
		},
		{
			names: []string{"fault"}, value: "KIND[@N]",
			set:  (*config).SetFault,
			help: "Inject a fault at this end: corrupt, disconnect, stall or bad_rkey in iteration N (default 0), or reject, lose_disconnect, no_register or no_device.",
		},
		{
			names: []string{"rlat"}, set: selectKind(ReadLatency),
			help: "Time RDMA Reads, one at a time.",
		},
		{
			names: []string{"wlat"}, set: selectKind(WriteLatency),
			help: "Time RDMA Writes that the server answers with its own. Both ends spin on their memory.",
		},
		{
			names: []string{"bw"}, set: selectKind(Bandwidth),
			help: "Measure the bandwidth of RDMA Writes, with txdepth of them in flight.",
		},
		{
			names: []string{"op"}, value: "OP", set: setOp,
			help: "What bw streams: write (the default), read or send. send needs a krpingd server.",
		},
		{
			names: []string{"qps"}, value: "N",
			set:  integer("qps", 1, maxQPs, func(c *config) *int { return &c.qps }),
			help: "Run bw over N connections at once, up to 1024, on as many cores as are free. They share count, and have one result. It needs a krpingd server.",
		},
		{
			names: []string{"duplex"}, set: do(func(c *config) { c.duplex = true }),
			help: "In bw, the server writes or reads too. As in the module, the other tests ignore it.",
		},
		{
			names: []string{"fr"}, value: "N", optional: true, set: setFR,
			help: "A client registers and invalidates memory over and over, and sends nothing. Without fast registration it binds a window. N has no effect. A server needs fr only for the module's client, which it passes when that leaves.",
		},
	}
}

// An OptionHelp describes one option of the command string.
type OptionHelp struct {
	// Usage lists its spellings, as in "txdepth=N, tx-depth=N".
	Usage string
	Help  string
}

// Options describes every option that [Parse] takes.
func Options() []OptionHelp {
	var all []OptionHelp
	for _, o := range options() {
		suffix := ""
		switch {
		case o.optional:
			suffix = fmt.Sprintf("[=%s]", o.value)
		case o.value != "":
			suffix = "=" + o.value
		}
		all = append(all, OptionHelp{Usage: strings.Join(o.names, suffix+", ") + suffix, Help: o.help})
	}
	return all
}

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
			help: "The address to listen on or to reach: IPv4, IPv6 or a host name. " +
				"0.0.0.0 is every IPv4 address, and :: is every IPv6 address. If a name has both kinds, a client tries IPv4 first.",
		},
		{
			names: []string{"addr6"}, value: "ADDR", trace: "ipv6addr (%s)", set: address(true),
			help: "An address, as for addr=, that must be IPv6. A link-local address takes %INTERFACE.",
		},
		{
			names: []string{"port"}, value: "N", trace: "port %s",
			set:  integer("port", 0, math.MaxUint16, func(c *config) *int { return &c.port }),
			help: "The server's port. A client must give it. If a server gives no port, or 0, it picks a free port and logs it.",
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
			help: "The write returns once a server listens, or a client has connected. " +
				"To wait for the verdict, write wait to the session's ctl file.",
		},
		{
			names: []string{"persist"}, set: do(func(c *config) { c.persist = true }),
			help: "A server takes any number of clients, at the same time too, until it is stopped.",
		},
		{
			names: []string{"retry"}, set: do(func(c *config) { c.retry = true }),
			help: "After a failure, a client connects again and continues until its count or duration. " +
				"A client that has had a failure ends as failed. " +
				"With background, the write returns after the first attempt to connect.",
		},
		{
			names: []string{"count"}, value: "N", trace: "count %s",
			set: integer("count", 0, math.MaxInt32, func(c *config) *int { return &c.count }),
			help: "The number of pings, or of a benchmark's operations. The default is 0, which means no limit. " +
				"A server that has a count fails if its client leaves before that count.",
		},
		{
			names: []string{"duration"}, value: "SECONDS",
			set:  seconds(func(c *config, d time.Duration) { c.duration = d }),
			help: "A client ends, and passes, after this long, unless count ends it first.",
		},
		{
			names: []string{"warmup"}, value: "SECONDS",
			set: seconds(func(c *config, d time.Duration) { c.warmup = d }),
			help: "A client first runs for this long without measuring. " +
				"The figures, count, duration and a fault's iterations all start after the warm-up.",
		},
		{
			names: []string{"interval"}, value: "SECONDS",
			set: seconds(func(c *config, d time.Duration) { c.interval = d }),
			help: "A client's pause between pings, or between the operations of rlat and wlat. " +
				"With retry, bw streams for 0.1 seconds after each pause, on a new connection, so its server needs persist.",
		},
		{
			names: []string{"size"}, value: "BYTES", trace: "size %s", set: setSize,
			help: "The size of a message, from 1 to 64M. The suffixes k, M, KiB and MiB are powers of 1024. " +
				"The default is 64, and a server's default is its client's size. " +
				"A server's size must be at least its client's size, and in a benchmark the two must be equal.",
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
			help: "How the peer gets access to the buffers. " +
				"With fastreg (or reg), a buffer is registered under a new key each time it is offered. " +
				"With mr, each buffer is registered once. With mw (or window), a memory window is bound each time. " +
				"With dma, one key covers all the session's buffers. " +
				"The default is fastreg on a device that has it, and otherwise mr.",
		},
		{
			names: []string{"dmamr"}, set: do(func(c *config) { c.memMode = DMA }),
			help: "The same as mem_mode=dma.",
		},
		{
			names: []string{"server_inv", "server_invalidate"}, set: do(func(c *config) { c.serverInv = true }),
			help: "The server invalidates the client's keys, by Send with Invalidate. " +
				"The client checks that its keys were invalidated. " +
				"The option implies mem_mode=fastreg, or mem_mode=mw on a device that has no fast registration.",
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
				"up to 64 MiB. fr keeps half as many registrations in flight. On a software device, the other tests have a shorter queue by default.",
		},
		{
			names: []string{"tos"}, value: "N",
			set:  setTOS,
			help: "The IP type of service of this end's packets. By default, a server on a RoCE NIC uses its client's value.",
		},
		{
			names: []string{"mtu"}, value: "BYTES", set: setMTU,
			help: "The path MTU on RoCE and InfiniBand: 256, 512, 1024, 2048 or 4096. The test fails if either end cannot use it.",
		},
		{
			names: []string{"inline"}, value: "BYTES",
			set: integer("inline", 0, math.MaxInt16, func(c *config) *int { return &c.inline }),
			help: "The largest payload that a NIC gets within the request, which saves it a trip to memory. " +
				"The default is 220 bytes for wlat, 60 for bw, and 16 for the other tests.",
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
			set: seconds(func(c *config, d time.Duration) { c.Wait = &d }),
			help: "For a client, how long it retries a refused connection. The default is 2, and 0 means one try. " +
				"For a server, how long it waits for its first client. A server has no limit by default, or with 0.",
		},
		{
			names: []string{"timeout"}, value: "SECONDS",
			set: seconds(func(c *config, d time.Duration) { c.Timeout = d }),
			help: "How long to wait for an answer from the peer. The default is 30, and 0 means for ever. " +
				"The timeout does not limit a server's wait for the next ping, or a passive server's wait for the end of a benchmark.",
		},
		{
			names: []string{"steady"}, set: do(func(c *config) { c.steady = true }),
			help: "In a ping or in wlat, the server's timeout also limits its wait for the next iteration. " +
				"Use it for clients that have no interval.",
		},
		{
			names: []string{"min_gbps"}, value: "X", set: bound("min_gbps", func(c *config) *float64 { return &c.minGbps }),
			help: "A client fails with ERANGE if its result's gbps is below this.",
		},
		{
			names: []string{"max_p50_us"}, value: "X", set: bound("max_p50_us", func(c *config) *float64 { return &c.maxP50 }),
			help: "A client fails with ERANGE if its median round trip takes more microseconds than this. " +
				"It is for the ping, rlat and wlat.",
		},
		{
			names: []string{"max_p99_us"}, value: "X", set: bound("max_p99_us", func(c *config) *float64 { return &c.maxP99 }),
			help: "A client fails with ERANGE if the 99th percentile of its round trips takes more microseconds than this.",
		},
		{
			names: []string{"max_retransmits"}, value: "N", set: setMaxRetransmits,
			help: "A client fails with ERANGE if it has retransmitted more than N packets. " +
				"Only roce0 counts retransmissions for each connection, so other devices refuse the option.",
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
			set: integer("qps", 1, maxQPs, func(c *config) *int { return &c.qps }),
			help: "Run bw over N connections at once, up to 1024, on as many cores as are free. " +
				"count is their total, and they have one result. The server must be krpingd.",
		},
		{
			names: []string{"duplex"}, set: do(func(c *config) { c.duplex = true }),
			help: "In bw, the server writes or reads too. As in the module, the other tests ignore it.",
		},
		{
			names: []string{"fr"}, value: "N", optional: true, set: setFR,
			help: "A client registers and invalidates memory over and over, and sends nothing. " +
				"Without fast registration it binds a window. N is accepted as in the module, and has no effect. " +
				"A server needs fr only if its client is the kernel module. That server passes when the client disconnects.",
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

package perftest

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs/gpu"
)

// A flag with a scope is refused in the other tests, as perftest refuses it. [args.dropUnusedFlags] has those that perftest ignores.
type flag struct {
	cmdline.Flag
	scope *scope
}

type scope struct {
	name string
	has  func(a *args) bool
}

func (a *args) flags() []flag {
	var (
		bandwidth = &scope{"the bandwidth tests", func(a *args) bool { return !a.isLatency }}
		latency   = &scope{"the latency tests", func(a *args) bool { return a.isLatency }}
		responses = &scope{"the read and atomic tests", (*args).hasResponses}
		atomics   = &scope{"the atomic tests", func(a *args) bool { return a.verb == atomicVerb }}
		writes    = &scope{"the write tests", func(a *args) bool { return a.verb == writeVerb }}
		sends     = &scope{"the send tests", func(a *args) bool { return a.verb == sendVerb }}
		paced     = &scope{"a test with --rate_limit", func(a *args) bool { return a.rate > 0 }}
		on        = cmdline.Switch
		number    = cmdline.Number
	)
	row := func(names, value, help string, set func(string) error, in *scope) flag {
		name, long, _ := strings.Cut(names, " ")
		return flag{cmdline.Flag{Name: name, Long: long, Value: value, Help: help, Set: set}, in}
	}
	return []flag{
		row("-d --ib-dev", "NAME", "the device (the first NIC)", cmdline.Text(&a.device), nil),
		row("-i --ib-port", "N", "its port (1)", number(&a.devicePort, 1, 255), nil),
		row("-x --gid-index", "N", "the GID (on RoCE, one of IPv4 and version 2)", number(&a.gidIndex, 0, 255), nil),
		row("--ipv6", "", "prefer a GID of IPv6", on(&a.ipv6GID), nil),
		row("-p --port", "PORT", "the port of the side channel (18515)", number(&a.port, 0, math.MaxUint16), nil),
		row("--ipv6-addr", "", "use IPv6 for the side channel", on(&a.ipv6), nil),
		row("--source_ip", "ADDR", "this end's address on the side channel", a.setSource, nil),
		row("--bind_source_ip", "ADDR", "the same", a.setSource, nil),
		row("-R --rdma_cm", "", "make all connections through the connection manager, as iWARP needs", on(&a.byCM), nil),
		row("-z --comm_rdma_cm", "", "make only the side channel so", on(&a.sideByCM), nil),
		row("-c --connection", "RC|UD", "reliable connections, or for the send tests datagrams (RC)", a.setConnection, nil),
		row("-s --size", "BYTES", "of a message; K and M are powers of 1024 (65536; latency 2)", a.setSize, nil),
		row("-a --all", "", "run each size from 2 bytes to 8 MiB", on(&a.allSizes), nil),
		row("-n --iters", "N", "messages on each QP (1000; write_bw 5000)", number(&a.iterations, minIterations, maxIterations), nil),
		row("-D --duration", "SECONDS", "run this long, and not for -n", number(&a.seconds, 1, math.MaxInt32), nil),
		row("-f --margin", "SECONDS", "leave this much at each end out of the figures (a quarter of -D)",
			number(&a.margin, 0, math.MaxInt32), nil),
		row("--run_infinitely", "", "print a row every -D seconds (5), until it is stopped", on(&a.endless), bandwidth),
		row("-b --bidirectional", "", "both ends send, and show the sum", on(&a.duplex), bandwidth),
		row("--reversed", "", "the end that has no host sends", on(&a.reversed), nil),
		row("-q --qp", "N", "how many QPs (1)", number(&a.qps, 1, maxQPs), nil),
		row("-t --tx-depth", "N", "the depth of a send queue (128; latency 1)", number(&a.txDepth, 1, maxDepth), nil),
		row("-r --rx-depth", "N", "the depth of a receive queue (512)", number(&a.rxDepth, 1, maxDepth), nil),
		row("-l --post_list", "N", "requests in one post (1)", number(&a.postList, 1, maxDepth), nil),
		row("-Q --cq-mod", "N", "requests for each completion (100; 1 above 8192 bytes)", number(&a.cqMod, 1, maxDepth), nil),
		row("-o --outs", "N", "Reads or atomics in flight (the device's most)", number(&a.reads, 1, 255), responses),
		row("-I --inline_size", "BYTES", "the largest message that goes within its request (0; latency about 220)", number(&a.inline, 0, 1024), nil),
		row("-m --mtu", "BYTES", "the path MTU, up to the port's", a.setMTU, nil),
		row("-u --qp-timeout", "N", "wait 4 µs × 2^N for an acknowledgement (14)", number(&a.ackTimeout, 1, 31), nil),
		row("--retry_count", "N", "how often a packet is sent again, up to 7 (7)", number(&a.retries, 0, math.MaxInt32), nil),
		row("-S --sl", "N", "the service level (0)", number(&a.serviceLevel, 0, 15), nil),
		row("--pkey_index", "N", "the partition (0)", number(&a.pkeyIndex, 0, math.MaxUint16), nil),
		row("-T --tos", "N", "the IP type of service", number(&a.tos, 0, math.MaxUint8), nil),
		row("--tclass", "N", "the same", number(&a.tos, 0, math.MaxUint8), nil),
		row("-A --atomic_type", "TYPE", "FETCH_AND_ADD, the default, or CMP_AND_SWAP", oneOf(&a.atomicType, fetchAndAdd, "CMP_AND_SWAP"), atomics),
		row("--write_with_imm", "", "each Write has immediate data, and takes a receive", on(&a.immediate), writes),
		row("--send_with_imm", "", "each Send has immediate data", on(&a.immediate), sends),
		row("--use-srq", "", "the QPs share one receive queue, whose depth is -r", on(&a.sharesReceives), sends),
		row("--mr_per_qp", "", "register one memory region for each QP", on(&a.regionPerQP), nil),
		row("--use_hugepages", "", "take the buffers from the reserved huge pages", on(&a.hugePages), nil),
		row("--use_cuda", "N", "keep the buffers in this NVIDIA GPU", a.setNumber(gpu.CUDA), nil),
		row("--use_cuda_bus_id", "ADDR", "or in the one that has this PCI address", a.setBusID, nil),
		row("--use_cuda_dmabuf", "", "register those buffers as a dma-buf, and not as peer memory", a.setDMABuf(gpu.CUDA), nil),
		row("--cuda_mem_type", "0", "use the GPU's own memory, as krpingd always does", oneOf(new(string), "0"), nil),
		row("--use_rocm", "N", "keep the buffers in this AMD GPU", a.setNumber(gpu.ROCm), nil),
		row("--use_rocm_dmabuf", "", "register those buffers as a dma-buf", a.setDMABuf(gpu.ROCm), nil),
		row("--pin_cores", "LIST", "run on these CPUs, such as 5 or 0-3,8", a.setCores, nil),
		row("--numa_node", "N", "run on this NUMA node, and keep the buffers there (the NIC's)", number(&a.numaNode, 0, maxNUMANode), nil),
		row("--disable_numa", "", "do not keep to the NIC's NUMA node", on(&a.ignoresNUMA), nil),
		row("--force-link", "IB|Ethernet", "fail unless the port has this link layer", a.setLinkType, nil),
		row("--wait_destroy", "SECONDS", "keep the QPs for so long after the test", number(&a.waitDestroy, 0, math.MaxInt32), nil),
		row("-e --events", "", "sleep until a completion comes", on(&a.events), nil),
		row("--perform_warm_up", "", "first send one queue of requests that do not count", on(&a.warmsUp), nil),
		row("--disable_pcie_relaxed", "", "register memory without relaxed ordering", on(&a.strictOrder), nil),
		row("--use_old_post_send", "", "post with ibv_post_send, as krpingd always does", on(new(bool)), nil),
		row("--rate_limit", "RATE", "send no faster", positive(&a.rate), nil),
		row("--rate_units", "g|M|p", "Gb, the default, MiB or messages, each a second", oneOf(&a.rateUnit, "g", "M", "p"), nil),
		row("--rate_limit_type", "SW|HW", "krpingd keeps to the limit in software with either", oneOf(new(string), "SW", "HW"), nil),
		row("--burst_size", "N", "messages that go together under that limit (1)", number(&a.burst, 1, maxDepth), paced),
		row("-w --limit_bw", "RATE", "fail below this average, in the unit that is shown", limit(&a.leastBandwidth), nil),
		row("-y --limit_msgrate", "MPPS", "fail below so many million messages a second", limit(&a.leastRate), nil),
		row("--report_gbits", "", "show Gb/s, and not MiB/s", on(&a.gigabits), nil),
		row("--report-both", "", "also show each direction", on(&a.showsBoth), nil),
		row("--cpu_util", "", "also show this process's use of a core", on(&a.showsCPU), nil),
		row("-N --noPeak", "", "do not look for the peak", on(&a.noPeak), nil),
		row("-H --report-histogram", "", "list the samples, sorted", on(&a.listsSorted), latency),
		row("-U --report-unsorted", "", "list them as they came", on(&a.listsUnsorted), latency),
		row("--output", "FIGURE", "print only bandwidth, message_rate or latency", oneOf(&a.onlyFigure, "bandwidth", "message_rate", "latency"), nil),
		row("--out_json", "", "also write the report to perftest_out.json", on(&a.writesJSON), nil),
		row("--out_json_file", "FILE", "or to this file", cmdline.Text(&a.jsonFile), nil),
		row("-F --CPU-freq", "", "give no warning about the CPU's clock, which krpingd does not use", on(new(bool)), nil),
		row("-V --version", "", "show the version of perftest that it announces", func(string) error { return shows("Version: " + wire.Own.String() + "\n") }, nil),
		row("-h --help", "", "show this help", showUsage, nil),
	}
}

// ownFlags cannot be cut short, since that would take abbreviations from perftest's.
func (a *args) ownFlags() []cmdline.Flag {
	return []cmdline.Flag{
		{Name: "--persist", Help: "a server stays up, and takes any number of clients", Set: cmdline.Switch(&a.persist)},
		{Name: "--validate", Help: "check all data, which lowers the figures; both ends must be krpingd", Set: cmdline.Switch(&a.validates)},
	}
}

// Usage describes the arguments.
func Usage() string {
	a := new(args)
	var flags []cmdline.Flag
	for _, f := range a.flags() {
		flags = append(flags, f.Flag)
	}
	return "Usage: ib_TEST [FLAG...] [HOST], or perftest TEST [FLAG...] [HOST]\nTEST is " + strings.Join(testNames(), ", ") +
		".\nAn end with no HOST waits for the other. Give both the same flags:\n" + cmdline.Help(append(flags, a.ownFlags()...))
}

func showUsage(string) error { return shows(Usage()) }

// shows ends the command with status 1, as perftest does.
func shows(text string) error {
	return &cmdline.UsageError{Cause: errors.New("that only prints a text, on a command line"), Stdout: text}
}

func oneOf(choice *string, choices ...string) func(string) error {
	return func(text string) error {
		if !slices.Contains(choices, text) {
			return errors.New("krpingd has " + strings.Join(choices, ", "))
		}
		*choice = text
		return nil
	}
}

func positive(value *float64) func(string) error {
	return func(text string) (err error) {
		*value, err = strconv.ParseFloat(text, 64)
		if err != nil || !(*value > 0) || math.IsInf(*value, 1) {
			return errors.New("give a number above 0")
		}
		return nil
	}
}

// limit takes 0 for none.
func limit(value *float64) func(string) error {
	return func(text string) error {
		if x, err := strconv.ParseFloat(text, 64); err == nil && x == 0 {
			*value = 0
			return nil
		}
		return positive(value)(text)
	}
}

func (a *args) setSource(text string) (err error) {
	var addr netip.Addr
	addr, err = inet.ParseAddr(text)
	a.source = addr.Unmap()
	return err
}

func (a *args) setConnection(text string) error {
	a.datagrams = text == "UD"
	if text != "RC" && text != "UD" {
		return errors.New("krpingd has only RC and UD")
	}
	return nil
}

func (a *args) setLinkType(text string) error {
	a.linkType = text
	if !strings.EqualFold(text, "IB") && !strings.EqualFold(text, "Ethernet") {
		return errors.New("give IB or Ethernet")
	}
	return nil
}

func (a *args) setSize(text string) error {
	digits, unit := cmdline.CutUnit(text)
	if err := cmdline.Number(&a.size, 1, maxSize/unit)(digits); err != nil {
		return fmt.Errorf("give a size from 1 byte to %dM", maxSize>>20)
	}
	a.size *= unit
	return nil
}

func (a *args) setMTU(text string) error {
	err := oneOf(new(string), "256", "512", "1024", "2048", "4096")(text)
	a.mtu, _ = strconv.Atoi(text)
	return err
}

package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
)

// Prefix comes before a test's name in that of its program.
const Prefix = "ib_"

const (
	minIterations, maxIterations = 5, 100_000_000
	maxQPs, maxDepth, maxSize    = 16384, 32768, 1 << 30
	// allSizesUpTo is the last size of -a.
	allSizesUpTo = 8 << 20
	// Up to this size, requests share completions unless -Q says otherwise.
	smallMessage = 8192
	atomicLen    = 8
	fetchAndAdd  = "FETCH_AND_ADD"
	unset        = -1
)

type verb string

const (
	writeVerb  verb = "write"
	readVerb   verb = "read"
	sendVerb   verb = "send"
	atomicVerb verb = "atomic"
)

func testNames() (names []string) {
	for _, v := range []verb{writeVerb, readVerb, sendVerb, atomicVerb} {
		names = append(names, string(v)+"_bw", string(v)+"_lat")
	}
	return names
}

// Programs returns the names of perftest's.
func Programs() (names []string) {
	for _, name := range testNames() {
		names = append(names, Prefix+name)
	}
	return names
}

// args is a whole command line. A number that is left to the device or the peer is 0 or unset.
type args struct {
	name      string
	verb      verb
	isLatency bool

	host, device                  string
	source                        netip.Addr
	port, devicePort, gidIndex    int
	ipv6, ipv6GID, byCM, sideByCM bool

	size, iterations, seconds, margin, qps         int
	allSizes, endless, duplex, reversed, datagrams bool
	// immediate says that each Write or Send has immediate data.
	immediate  bool
	atomicType string

	txDepth, rxDepth, postList, cqMod, reads, inline int
	mtu, ackTimeout, serviceLevel, pkeyIndex, tos    int
	events, warmsUp, strictOrder                     bool
	retries, waitDestroy                             int
	sharesReceives, regionPerQP                      bool
	linkType                                         string
	placement
	gpuFlags

	rate, leastBandwidth, leastRate float64
	rateUnit                        string
	burst                           int

	gigabits, showsBoth, showsCPU, noPeak, listsSorted, listsUnsorted, writesJSON bool
	onlyFigure, jsonFile                                                          string

	persist, validates bool
	// announcedIterations is for the peer. perftest announces its count with --run_infinitely too.
	announcedIterations int
	// given has the first name of each flag that the command has.
	given map[string]bool
}

func parse(words []string) (*args, error) {
	a := &args{
		port: 18515, devicePort: 1, gidIndex: unset, qps: 1, margin: unset, inline: unset, tos: unset, retries: unset, postList: 1, burst: 1,
		atomicType: fetchAndAdd, rateUnit: "g", placement: placement{numaNode: unset}, given: make(map[string]bool),
	}
	// These are never cut short. The command takes --device for itself, so the --device here serves the file.
	words, err := cmdline.TakeLongFlags(append(a.ownFlags(),
		cmdline.Flag{Name: "--device", Value: "NAME", Set: cmdline.Text(&a.device)},
		cmdline.Flag{Name: "--com_rdma_cm", Set: cmdline.Switch(&a.sideByCM)},        // The help of 6.06 spells it so.
		cmdline.Flag{Name: "--report-histogrm", Set: cmdline.Switch(&a.listsSorted)}, // perftest's parser spells it so.
	), words)
	if err != nil {
		return nil, err
	}
	flags, all := a.flags(), slices.Concat(refusedFlags(), ignoredFlags())
	for _, f := range flags {
		noted := f.Flag
		noted.Set = func(text string) error {
			a.given[f.Name] = true
			return f.Set(text)
		}
		all = append(all, noted)
	}
	rest, err := cmdline.ParseGNU(all, words)
	if err == nil {
		err = a.takeWords(rest)
	}
	if err != nil {
		return nil, err
	}
	for _, f := range flags {
		if a.given[f.Name] && f.scope != nil && !f.scope.has(a) {
			return nil, fmt.Errorf("%s is only for %s", f.Name, f.scope.name)
		}
	}
	a.dropUnusedFlags()
	a.fillDefaults()
	return a, a.check()
}

func (a *args) takeWords(words []string) error {
	if len(words) == 0 || !slices.Contains(testNames(), strings.TrimPrefix(words[0], Prefix)) {
		return errors.New("first name the test: " + strings.Join(testNames(), ", "))
	}
	a.name = strings.TrimPrefix(words[0], Prefix)
	name, kind, _ := strings.Cut(a.name, "_")
	a.verb, a.isLatency = verb(name), kind == "lat"
	switch len(words) {
	case 1:
		return nil
	case 2:
		a.host = words[1]
		return inet.CheckHost(a.host)
	}
	return fmt.Errorf("there is room for one host, and the command has %.80q and %.80q", words[1], words[2])
}

// dropUnusedFlags forgets each flag that perftest accepts in this test and then ignores.
func (a *args) dropUnusedFlags() {
	isTimed := a.seconds > 0 && !a.endless
	if !isTimed {
		a.margin, a.showsCPU = unset, false
	}
	if isTimed || !a.isLatency {
		a.listsSorted, a.listsUnsorted = false, false
	}
	if a.isLatency {
		a.cqMod, a.rate, a.leastBandwidth, a.leastRate = 0, 0, 0, 0
	}
	if !a.usesReceives() {
		a.rxDepth = 0
	}
	if a.byCM {
		a.serviceLevel, a.pkeyIndex, a.ipv6GID = 0, 0, a.ipv6GID && a.ipv6
	}
	a.allSizes = a.allSizes && !a.endless
	a.warmsUp = a.warmsUp && !a.isLatency && !a.usesReceives()
	a.showsBoth = a.showsBoth && a.duplex && !a.endless && (!isTimed || !a.usesReceives())
}

func (a *args) fillDefaults() {
	size, iterations, txDepth := 65536, 1000, 128
	switch {
	case a.isLatency:
		size, txDepth = 2, 1
	case a.verb == writeVerb:
		iterations = 5000
	}
	if a.verb == atomicVerb {
		size = atomicLen
	}
	a.size, a.iterations, a.txDepth, a.rxDepth = cmp.Or(a.size, size), cmp.Or(a.iterations, iterations), cmp.Or(a.txDepth, txDepth), cmp.Or(a.rxDepth, 512)
	if a.allSizes {
		a.size = allSizesUpTo
	}
	if a.endless {
		a.seconds = cmp.Or(a.seconds, 5)
	}
	if a.margin == unset {
		a.margin = a.seconds / 4
	}
	if !a.given["-D"] {
		a.announcedIterations = a.iterations
	}
	if a.seconds > 0 {
		a.iterations = 0
	} else {
		a.txDepth = min(a.txDepth, a.iterations)
	}
	a.sideByCM = a.sideByCM || a.byCM
	if a.writesJSON {
		a.jsonFile = cmp.Or(a.jsonFile, "perftest_out.json")
	}
}

func (a *args) check() error {
	for _, rule := range []struct {
		broken bool
		why    string
	}{
		{a.persist && a.dials(), "--persist is for the end that has no host"},
		{a.port == 0 && a.dials(), "-p 0 is for the end that has no host"},
		{a.datagrams && a.verb != sendVerb, "-c UD is only for the send tests"},
		{a.verb == atomicVerb && a.size != atomicLen, "an atomic has 8 bytes, so it takes neither -a nor another -s"},
		{a.allSizes && a.seconds > 0, "-a does not go with -D"},
		{a.seconds > 0 && !a.endless && 2*a.margin >= a.seconds, "-f leaves nothing of -D: it counts twice"},
		{a.isLatency && (a.qps > 1 || a.postList > 1), "a latency test has one message in flight, so -q and -l can only be 1"},
		{a.inline > 0 && a.hasResponses(), "-I is only for the write and send tests"},
		{a.postList > a.txDepth, "-l cannot be more than -t or -n"},
		{a.postList > 1 && a.cqMod > 0 && a.postList%a.cqMod != 0, "-l must be a multiple of -Q"},
		{a.onlyFigure != "" && (a.onlyFigure == "latency") != a.isLatency, "--output=" + a.onlyFigure + " is not a figure of " + a.name},
		{a.sharesReceives && a.validates && a.qps > 1,
			"--validate cannot tell which QP has filled a shared receive, so with --use-srq it takes only -q 1"},
		{one(a.cores != "")+one(a.numaNode != unset)+one(a.ignoresNUMA) > 1, "give only one of --pin_cores, --numa_node and --disable_numa"},
		{a.given["--out_json_file"] && a.jsonFile == "", "--out_json_file needs a name"},
	} {
		if rule.broken {
			return errors.New(rule.why)
		}
	}
	return a.checkGPU()
}

// dials reports whether this end opens the side channel, and speaks first on it.
func (a *args) dials() bool { return a.host != "" }

// isClient reports whether it has the client's part in the test.
func (a *args) isClient() bool { return a.dials() != a.reversed }

func (a *args) role() string {
	if a.isClient() {
		return "client"
	}
	return "server"
}

func (a *args) usesReceives() bool { return a.verb == sendVerb || a.immediate }

// immediateFlag is the flag that asks this test for immediate data.
func (a *args) immediateFlag() string { return "--" + string(a.verb) + "_with_imm" }

// typeOfService is nil if the command gives none.
func (a *args) typeOfService() *uint8 {
	if a.tos == unset {
		return nil
	}
	return new(uint8(a.tos))
}

func (a *args) hasResponses() bool { return a.verb == readVerb || a.verb == atomicVerb }

// echoes reports whether each end answers the other's message with its own.
func (a *args) echoes() bool { return a.isLatency && !a.hasResponses() }

func (a *args) sends() bool    { return a.isClient() || a.duplex || a.echoes() }
func (a *args) receives() bool { return a.usesReceives() && (!a.isClient() || a.duplex || a.echoes()) }

// hasPassiveEnd reports whether the server only lends its memory.
func (a *args) hasPassiveEnd() bool { return !a.usesReceives() && !a.duplex && !a.echoes() }

func (a *args) duration() time.Duration { return time.Duration(a.seconds) * time.Second }

func (a *args) opcode() verbs.Opcode {
	switch {
	case a.immediate && a.verb == sendVerb:
		return verbs.OpSendImmediate
	case a.immediate:
		return verbs.OpWriteImmediate
	case a.verb == atomicVerb && a.atomicType != fetchAndAdd:
		return verbs.OpCompareSwap
	}
	return map[verb]verbs.Opcode{writeVerb: verbs.OpWrite, readVerb: verbs.OpRead, sendVerb: verbs.OpSend, atomicVerb: verbs.OpFetchAdd}[a.verb]
}

// signalEvery is -Q at a size.
func (a *args) signalEvery(size int) int {
	switch {
	case a.cqMod > 0:
		return min(a.cqMod, a.txDepth)
	case a.postList > 1:
		return a.postList
	case size > smallMessage:
		return 1
	}
	return min(100, a.txDepth)
}

func (a *args) sizes() (sizes []int) {
	if !a.allSizes {
		return []int{a.size}
	}
	for size := 2; size <= a.size; size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes
}

// unit is the bytes a second in one of the bandwidths that are shown.
func (a *args) unit() float64 {
	if a.gigabits {
		return 1e9 / 8
	}
	return 1 << 20
}

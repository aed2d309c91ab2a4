package dapltest

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/kdapl"
)

// defaultPort is Debian's. The 2005 kdapltest had 45278.
const defaultPort = 62000

// args is a whole command line.
type args struct {
	test *testType
	command
	// Those of a limit test.
	width, most int
	limits      []limit
	// Those of an FFT.
	feature *feature
	cases   []int
}

// A testType is a letter that -T takes.
type testType struct {
	letter, name, usage string
	kind                testKind
	flags               func(*args) []cmdline.Flag
	// operands reads what follows the flags.
	operands func(a *args, words []string) error
}

func testTypes() []testType {
	return []testType{
		{"S", "server", "", 0, func(*args) []cmdline.Flag { return nil }, noOperands},
		{"T", "transaction", "-s HOST OP OP...", transactionTest, (*args).transactionFlags, (*args).readOps},
		{"P", "performance", "-s HOST RR|RW [SIZE [SEGMENTS]]", performanceTest, (*args).performanceFlags, (*args).readPerformanceOp},
		{"Q", "quit", "-s HOST", quitTest, func(a *args) []cmdline.Flag { return []cmdline.Flag{a.hostFlag()} }, noOperands},
		{"L", "limit", "[limit_NAME...]", 0, (*args).limitFlags, (*args).readLimits},
		{"F", "fft", "-f FEATURE [caseN...]", 0, (*args).fftFlags, (*args).readCases},
	}
}

func (a *args) commonFlags() []cmdline.Flag {
	return []cmdline.Flag{
		{Name: "-D", Value: "ADAPTER", Help: "the adapter; 0 or none is the default one", Set: cmdline.Text(&a.adapter)},
		{Name: "-n", Value: "PORT", Help: "the server's control port (62000)", Set: cmdline.Number(&a.port, 1, math.MaxUint16)},
		{Name: "-R", Value: "QOS", Help: "BE, HT, LL, EC or PM; adapters have only BE", Set: a.setQoS},
		{Name: "-d", Help: "log the kDAPL call trace", Set: cmdline.Switch(&a.debug)},
	}
}

func (a *args) setQoS(word string) error {
	qos, known := map[string]kdapl.QoS{"BE": 0, "HT": 1, "LL": 2, "EC": 4, "PM": 8}[word]
	a.qos = qos
	if !known {
		return errors.New("use BE, HT, LL, EC or PM")
	}
	return nil
}

func (a *args) hostFlag() cmdline.Flag {
	return cmdline.Flag{Name: "-s", Value: "HOST", Help: "the server", Set: func(host string) error {
		a.host = host
		return inet.CheckHost(host)
	}}
}

func (a *args) iterationsFlag() cmdline.Flag {
	return cmdline.Flag{Name: "-i", Value: "COUNT", Help: "iterations (1000)", Set: cmdline.Number(&a.iterations, 1, maxIterations)}
}

func (a *args) transactionFlags() []cmdline.Flag {
	return []cmdline.Flag{
		a.hostFlag(), a.iterationsFlag(),
		{Name: "-t", Value: "COUNT", Help: "threads (1)", Set: cmdline.Number(&a.threads, 1, math.MaxInt32)},
		{Name: "-w", Value: "COUNT", Help: "endpoints for each thread (1)", Set: cmdline.Number(&a.endpoints, 1, math.MaxInt32)},
		{Name: "-V", Help: "validate the data", Set: cmdline.Switch(&a.validate)},
		{Name: "-P", Help: "poll for completions", Set: cmdline.Switch(&a.poll)},
		{Name: "-r", Help: "the server listens with RSPs", Set: cmdline.Switch(&a.rsps)},
	}
}

func (a *args) performanceFlags() []cmdline.Flag {
	return []cmdline.Flag{
		a.hostFlag(), a.iterationsFlag(),
		{Name: "-p", Value: "DEPTH", Help: "operations in flight (as many as the adapter takes)", Set: cmdline.Number(&a.depth, 1, math.MaxInt32)},
		{Name: "-m", Value: "b|p", Help: "block or poll for completions (b)", Set: func(word string) error {
			a.poll = word == "p"
			if !a.poll && word != "b" {
				return errors.New("use b or p")
			}
			return nil
		}},
	}
}

func parse(words []string) (*args, error) {
	a := &args{command: command{port: defaultPort, iterations: 1000, threads: 1, endpoints: 1}, width: 1, most: 1000}
	letter, words, err := takeTestType(words)
	if err != nil {
		return nil, err
	}
	types := testTypes()
	i := slices.IndexFunc(types, func(t testType) bool { return t.letter == letter })
	if i < 0 {
		return nil, fmt.Errorf("-T %.80s: use S, T, P, Q, L or F", letter)
	}
	a.test, a.kind = &types[i], types[i].kind
	if words, err = cmdline.ParseFlags(slices.Concat(a.test.flags(a), a.commonFlags(), new(harness.Options).Flags()), words); err != nil {
		return nil, err
	}
	if err := a.test.operands(a, words); err != nil || a.kind == 0 {
		return a, err
	}
	if a.host == "" {
		return nil, errors.New("a client needs -s HOST")
	}
	return a, a.check()
}

func takeTestType(words []string) (letter string, rest []string, err error) {
	switch {
	case len(words) == 0:
		return "S", nil, nil
	case words[0] == "-T" && len(words) > 1:
		return words[1], words[2:], nil
	case strings.HasPrefix(words[0], "-T") && len(words[0]) > 2:
		return words[0][2:], words[1:], nil
	}
	return "", nil, errors.New("the arguments must start with -T and the test: S, T, P, Q, L or F")
}

func noOperands(_ *args, words []string) error {
	if len(words) > 0 {
		return fmt.Errorf("unexpected argument %.80s", words[0])
	}
	return nil
}

const opForm = "an OP is client|server SR|RW|RR [SIZE [SEGMENTS]] [-f], and options come before the OPs"

func (a *args) readOps(words []string) error {
	for len(words) > 0 {
		if words[0] != "client" && words[0] != "server" {
			return fmt.Errorf("unexpected argument %.80s: %s", words[0], opForm)
		}
		o, rest, err := readOp(words[1:])
		if err != nil {
			return fmt.Errorf("OP %d: %w; %s", len(a.ops), err, opForm)
		}
		o.byServer = words[0] == "server"
		o.paired = len(rest) > 0 && rest[0] == "-f"
		if o.paired {
			rest = rest[1:]
		}
		a.ops, words = append(a.ops, o), rest
	}
	if len(a.ops) == 0 {
		return errors.New("a transaction test needs OPs, such as: client SR 256 server SR 256")
	}
	isPaired := func(i int, server bool) bool {
		return i >= 0 && i < len(a.ops) && a.ops[i].paired && a.ops[i].transfer == sendRecv && a.ops[i].byServer == server
	}
	for i, o := range a.ops {
		if o.paired && (!isPaired(i, false) || !isPaired(i+1, true)) && (!isPaired(i, true) || !isPaired(i-1, false)) {
			return fmt.Errorf("OP %d: -f goes on a client SR and on the server SR right after it", i)
		}
	}
	if a.validate {
		a.ops = append(a.ops, validationOps()...)
	}
	return nil
}

func readOp(words []string) (o op, rest []string, err error) {
	kind := -1
	if len(words) > 0 {
		kind = slices.Index(transferNames, words[0])
	}
	if kind < 0 {
		return o, nil, fmt.Errorf("%.80q is not a type of transfer", strings.Join(words[:min(len(words), 1)], ""))
	}
	o, rest = op{transfer: transfer(kind), size: 4096, segments: 1}, words[1:]
	for _, field := range []*int{&o.size, &o.segments} {
		if len(rest) == 0 || rest[0] == "" || rest[0][0] < '0' || rest[0][0] > '9' {
			break
		}
		if err := cmdline.Number(field, 0, math.MaxInt32)(rest[0]); err != nil {
			return o, nil, fmt.Errorf("%.80s: %w", rest[0], err)
		}
		rest = rest[1:]
	}
	return o, rest, nil
}

func (a *args) readPerformanceOp(words []string) error {
	o, rest, err := readOp(words)
	if err != nil {
		return fmt.Errorf("%w; the options are followed by RR|RW [SIZE [SEGMENTS]]", err)
	}
	a.ops = []op{o}
	return noOperands(a, rest)
}

// readArguments returns the words of a file, less its comments.
func readArguments(name string, read func(string) ([]byte, error)) (words []string, err error) {
	text, err := read(name)
	for line := range strings.Lines(strings.TrimPrefix(string(text), "\ufeff")) {
		line, _, _ = strings.Cut(line, "#")
		words = append(words, strings.Fields(line)...)
	}
	if len(words) == 0 {
		err = cmp.Or(err, fmt.Errorf("%s has no arguments in it", name))
	}
	return words, err
}

// Usage describes the arguments.
func Usage() string {
	var a args
	var text strings.Builder
	for _, t := range testTypes() {
		fmt.Fprintf(&text, "%s: %s\n%s\n", t.name, strings.TrimSpace("-T "+t.letter+" [options] "+t.usage), cmdline.Help(t.flags(&a)))
	}
	fmt.Fprintf(&text, "In a transaction test %s.\nWith no arguments it is a server, and -f FILE takes them all from FILE.\n\nEvery test takes:\n%s",
		opForm, cmdline.Help(a.commonFlags()))
	return text.String()
}

package dtest

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/tool/dapl"
)

const (
	defaultSize  = 4 << 20
	maxSize      = 256 << 20
	defaultBurst = 1000
)

type args struct {
	// host is empty on a server.
	host, provider string
	// namedByL says that the provider came by the 2006 flag, which announced it.
	namedByL bool

	size, burst, signalEvery int
	oneWay, writeOnly        bool

	pingPong, checkData, powersOfTwo bool
	sizeStep                         int

	mode            dapl.Mode
	acceptDelay     int
	timing, verbose bool
}

func (a *args) flags() []cmdline.Flag {
	do := func(change func()) func(string) error {
		return func(string) error {
			change()
			return nil
		}
	}
	pingPong := func() { a.pingPong, a.burst, a.signalEvery = true, defaultBurst, 1 }
	return []cmdline.Flag{
		{Name: "-s", Help: "be the server (the default)", Set: do(func() { a.host = "" })},
		{Name: "-h", Value: "HOST", Help: "be the client of HOST", Set: func(host string) error {
			a.host = host
			return inet.CheckHost(host)
		}},
		{Name: "-P", Value: "ADAPTER", Help: "the adapter; a client takes the server's name for it, if it has that", Set: cmdline.Text(&a.provider)},
		{Name: "-l", Value: "ADAPTER", Help: "the 2006 spelling of -P", Set: func(name string) error {
			a.provider, a.namedByL = name, true
			return nil
		}},
		{Name: "-b", Value: "BYTES", Help: "the buffer length (4194304, or 1 with -W alone)", Set: cmdline.Number(&a.size, 1, maxSize)},
		{Name: "-B", Value: "COUNT", Help: "RDMA Writes, or ping-pong rounds (1000)", Set: cmdline.Number(&a.burst, 1, math.MaxInt32)},
		{Name: "-S", Value: "COUNT", Help: "ask for a completion on every COUNT-th Write (10)", Set: cmdline.Number(&a.signalEvery, 1, math.MaxInt32)},
		{Name: "-u", Help: "only the client writes", Set: cmdline.Switch(&a.oneWay)},
		{Name: "-w", Help: "the write phase only", Set: cmdline.Switch(&a.writeOnly)},
		{Name: "-W", Help: "RDMA Write ping-pong only; it resets -B to 1000 and -S to 1", Set: do(pingPong)},
		{Name: "-D", Help: "-W, and validate data", Set: do(func() { pingPong(); a.checkData = true })},
		{Name: "-a", Help: "with -W, sweep the sizes up to -b by powers of two", Set: cmdline.Switch(&a.powersOfTwo)},
		{Name: "-i", Value: "BYTES", Help: "with -W, sweep them in steps of BYTES", Set: cmdline.Number(&a.sizeStep, 1, maxSize)},
		{Name: "-p", Help: "poll for events", Set: do(func() { a.mode = dapl.Poll })},
		{Name: "-c", Help: "get events by upcall, which kDAPL has in the place of a CNO", Set: do(func() { a.mode = dapl.Upcall })},
		{Name: "-d", Value: "SECONDS", Help: "the server waits this long before it accepts", Set: cmdline.Number(&a.acceptDelay, 0, 86400)},
		{Name: "-t", Help: "add the timing report", Set: cmdline.Switch(&a.timing)},
		{Name: "-v", Help: "print the trace and the report of the 2006 dtest", Set: cmdline.Switch(&a.verbose)},
		{Name: "-U", Help: "print the usage page of Debian's dtest", Set: func(string) error {
			return &cmdline.UsageError{Cause: errors.New("that prints the usage, and runs no test"), Stdout: UsagePage}
		}},
	}
}

func parse(words []string) (*args, error) {
	a := &args{burst: defaultBurst, signalEvery: 10}
	rest, err := cmdline.ParseFlags(append(a.flags(), new(harness.Options).Flags()...), words)
	switch {
	case err != nil:
		return nil, err
	case len(rest) > 0:
		return nil, fmt.Errorf("unexpected argument %.80s", rest[0])
	case a.sweeps() && !a.pingPong:
		return nil, errors.New("-a and -i need -W or -D")
	case a.pingPong && !a.checkData && !a.sweeps():
		a.size = cmp.Or(a.size, 1)
	}
	a.size, a.signalEvery = cmp.Or(a.size, defaultSize), min(a.signalEvery, a.burst)
	if a.sizeStep > a.size {
		return nil, fmt.Errorf("-i %d is more than the buffer length of %d", a.sizeStep, a.size)
	}
	return a, nil
}

func (a *args) isServer() bool { return a.host == "" }
func (a *args) sweeps() bool   { return a.powersOfTwo || a.sizeStep > 0 }

func (a *args) role() string {
	if a.isServer() {
		return "server"
	}
	return "client"
}

// sizes yields the lengths of a ping-pong. A sweep tries one byte less and one more too.
func (a *args) sizes(yield func(int) bool) {
	if !a.sweeps() {
		yield(a.size)
		return
	}
	for s := max(a.sizeStep, 1); s <= a.size; s += cmp.Or(a.sizeStep, s) {
		if s > 4 && !yield(s-1) || !yield(s) || s > 1 && s < a.size && !yield(s+1) {
			return
		}
	}
}

package rping

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/krping"
)

const (
	defaultPort = 7174
	defaultSize = 64
	// The smallest ping holds the longest prefix. The real message names one more than the largest.
	minSize, maxSize = 23, 65535
)

// realUsage is what rping prints, to the byte.
const realUsage = "rping -s [-vVd] [-S size] [-C count] [-a addr] [-p port]\n" +
	"rping -c [-vVd] [-S size] [-C count] [-I addr] -a addr [-p port]\n" +
	"\t-c\t\tclient side\n" +
	"\t-I\t\tSource address to bind to for client.\n" +
	"\t-s\t\tserver side.  To bind to any address with IPv6 use -a ::0\n" +
	"\t-v\t\tdisplay ping data to stdout\n" +
	"\t-V\t\tvalidate ping data\n" +
	"\t-d\t\tdebug printfs\n" +
	"\t-S size \tping data size\n" +
	"\t-C count\tping count times\n" +
	"\t-a addr\t\taddress\n" +
	"\t-p port\t\tport\n" +
	"\t-P\t\tpersistent server mode allowing multiple connections\n" +
	"\t-q\t\tuse self-created, self-modified QP\n"

// noSuchHost is rping's line for a host that has no address.
const noSuchHost = "getaddrinfo failed (Name or service not known) - invalid hostname or IP address"

// args is a whole command line.
type args struct {
	role                              krping.Role
	host, source, device              string
	port, size, count                 int
	verbose, validate, debug, persist bool
	// trace has the debug lines for the flags that follow -d.
	trace []string
}

func (a *args) flags() []cmdline.Flag {
	return []cmdline.Flag{
		{Name: "-s", Help: "be the server", Set: a.setRole(krping.Server)},
		{Name: "-c", Help: "be the client", Set: a.setRole(krping.Client)},
		{Name: "-a", Value: "ADDR", Help: "the server's address or host name (a server: every IPv4 address; a client: this host)", Set: setHost(&a.host)},
		{Name: "-I", Value: "ADDR", Help: "the client's source address", Set: setHost(&a.source)},
		{Name: "-p", Value: "PORT", Help: "the server's port (7174)", Set: a.setPort},
		{Name: "-S", Value: "BYTES", Help: "the size of a ping, from 23 to 65535 (64); a server's must be at least its client's", Set: a.setSize},
		{Name: "-C", Value: "COUNT", Help: "how many pings a client sends (0, which is endless)", Set: a.setCount},
		{Name: "-v", Help: "print the data of each ping", Set: a.setSwitch(&a.verbose, "verbose")},
		{Name: "-V", Help: "check the echo, as a client always does", Set: a.setSwitch(&a.validate, "validate data")},
		{Name: "-d", Help: "print the debug trace", Set: cmdline.Switch(&a.debug)},
		{Name: "-P", Help: "a server stays up, and takes any number of clients", Set: cmdline.Switch(&a.persist)},
		{Name: "-q", Help: "make the QP outside the connection manager, as krpingd always does", Set: cmdline.Switch(new(bool))},
	}
}

// Usage describes the arguments.
func Usage() string { return "Give one of -s and -c:\n" + cmdline.Help(new(args).flags()) }

func parse(words []string) (*args, error) {
	a := &args{port: defaultPort, size: defaultSize}
	// The command takes --device for itself, so this one serves the file.
	device := []cmdline.Flag{{Name: "--device", Value: "NAME", Set: a.setDevice}}
	words, err := cmdline.TakeLongFlags(device, words)
	if err != nil {
		return nil, err
	}
	rest, err := cmdline.ParseFlags(slices.Concat(a.flags(), device, new(harness.Options).Flags()), words)
	if own, ok := errors.AsType[*cmdline.UsageError](err); ok {
		return nil, own
	}
	switch {
	case err != nil:
		return nil, &cmdline.UsageError{Cause: err, Stdout: realUsage}
	case len(rest) > 0 && (len(rest) > 1 || rest[0] != "--"): // rping would ignore it, and test the wrong host
		err = fmt.Errorf("unexpected argument %.80s: a host needs -a before it", escape.Line(rest[0]))
		return nil, &cmdline.UsageError{Cause: err, Stdout: realUsage, Stderr: err.Error() + "\n"}
	case a.role == "":
		return nil, &cmdline.UsageError{Cause: errors.New("give -s for a server or -c for a client"), Stdout: realUsage}
	}
	return a, nil
}

func (a *args) note(line string) {
	if a.debug {
		a.trace = append(a.trace, line)
	}
}

func (a *args) setRole(role krping.Role) func(string) error {
	return func(string) error {
		a.role = role
		a.note(string(role))
		return nil
	}
}

func (a *args) setSwitch(on *bool, trace string) func(string) error {
	return func(string) error {
		*on = true
		a.note(trace)
		return nil
	}
}

func setHost(host *string) func(string) error {
	return func(text string) error {
		err := inet.CheckHost(text)
		if err == nil && strings.ContainsAny(text, ", \t") { // which the zone of an address may have
			err = fmt.Errorf("%q does not end in the name of an interface", text)
		}
		if err != nil {
			return &cmdline.UsageError{Cause: err, Stdout: noSuchHost + "\n"}
		}
		*host = text
		return nil
	}
}

func (a *args) setDevice(name string) error {
	if name == "" || strings.Contains(name, ",") {
		return errors.New("that is not the name of a device")
	}
	a.device = name
	return nil
}

func (a *args) setPort(text string) error {
	return a.setNumber(&a.port, "port", text, 0, math.MaxUint16, " (valid range is 0 to 65535)")
}

func (a *args) setSize(text string) error {
	return a.setNumber(&a.size, "size", text, minSize, maxSize, fmt.Sprintf(" (valid range is %d to %d)", minSize, maxSize+1))
}

func (a *args) setCount(text string) error {
	return a.setNumber(&a.count, "count", text, 0, math.MaxInt32, "")
}

// setNumber refuses what rping refuses, and also the text that rping would take for another number.
func (a *args) setNumber(n *int, name, text string, least, most int, hint string) error {
	value, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || value < least || value > most {
		err = fmt.Errorf("Invalid %s %.80s%s", name, escape.Line(text), hint) //nolint:staticcheck // rping's words
		return &cmdline.UsageError{Cause: err, Stderr: err.Error() + "\n"}
	}
	*n = value
	a.note(fmt.Sprint(name, " ", value))
	return nil
}

// meansThisHost reports whether the server's address is left out of a client's command, or is a loopback address.
// It returns the loopback address of that family.
func (a *args) meansThisHost() (loopback netip.Addr, does bool) {
	if a.host == "localhost" || a.host == "" && a.role == krping.Client {
		return netip.MustParseAddr("127.0.0.1"), true
	}
	addr, err := inet.ParseAddr(a.host)
	return addr, err == nil && addr.IsLoopback()
}

// config returns the krping test that does the same. As in rping, each buffer is registered once, and a server
// ignores the flags of a client.
func (a *args) config(o *harness.Options, host string, source netip.Addr) krping.Config {
	c := krping.Config{
		Role: a.role, Device: a.device, Port: uint16(a.port), Size: a.size, MemMode: krping.MR,
		Timeout: o.Timeout, Wait: o.Wait, Fault: o.Fault, Verbose: a.verbose, Debug: a.debug,
	}
	if a.role == krping.Client {
		c.Addr, c.Source, c.Count, c.Validate = cmp.Or(host, "127.0.0.1"), source, a.count, a.validate
	} else {
		c.Addr, c.Steady, c.Persist = cmp.Or(host, "0.0.0.0"), true, a.persist
	}
	return c
}

package dapltest

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/krpingd/krpingd/kdapl"
)

// The limits that a server enforces before it allocates, and a client before it asks.
const (
	maxOps         = 100
	maxConnections = 512
	maxSegments    = 32
	maxMessage     = 256 << 20
	maxTestMemory  = 1 << 30
	maxIterations  = math.MaxInt32
)

// testKind has the numbers of the wire.
type testKind uint32

const (
	transactionTest testKind = 1
	performanceTest testKind = 2
	quitTest        testKind = 4
)

func (k testKind) String() string {
	return map[testKind]string{transactionTest: "transaction", performanceTest: "performance", quitTest: "quit"}[k]
}

// transfer has the numbers of the wire.
type transfer uint32

const (
	rdmaRead transfer = iota
	rdmaWrite
	sendRecv
)

var transferNames = []string{rdmaRead: "RR", rdmaWrite: "RW", sendRecv: "SR"}

func (t transfer) String() string { return transferNames[t] }

// An op is one step of an iteration.
type op struct {
	byServer       bool
	transfer       transfer
	size, segments int
	// paired is -f: the completion of the client's Send is collected with the answer to it.
	paired bool
}

func (o op) length() int { return o.size * o.segments }

func (o op) String() string {
	return fmt.Sprintf("%s %v %d %d", side(o.byServer), o.transfer, o.size, o.segments)
}

func side(server bool) string {
	if server {
		return "server"
	}
	return "client"
}

// validationOps follow the user's under -V. The client checks its data after the first, and the
// server after the second.
func validationOps() []op {
	sync := op{transfer: sendRecv, size: 4096, segments: 1}
	fromServer := sync
	fromServer.byServer = true
	return []op{fromServer, sync, fromServer}
}

// A command is what a client asks of a server.
type command struct {
	kind          testKind
	host, adapter string
	port          int
	qos           kdapl.QoS
	debug, poll   bool
	iterations    int
	// ops has one entry in a performance test.
	ops []op

	// Those of a transaction test.
	threads, endpoints int
	rsps, validate     bool

	// depth is that of a performance test, or 0 for as deep as can be.
	depth int
}

func (c *command) connections() int {
	return map[testKind]int{transactionTest: c.threads * c.endpoints, performanceTest: 1}[c.kind]
}

// memory is the size of the data buffers on each side.
func (c *command) memory() (bytes int64) {
	for _, o := range c.ops {
		bytes += int64(o.length()) * int64(c.connections())
	}
	return bytes
}

// errOverLimit marks a command that makes sense, but asks too much.
var errOverLimit = errors.New("over the limit")

func (c *command) check() error {
	if c.kind == quitTest {
		return nil
	}
	if c.iterations < 1 {
		return errors.New("a test needs at least one iteration")
	}
	for _, o := range c.ops {
		switch {
		case o.transfer > sendRecv || o.segments < 1:
			return errors.New("an OP needs a known type and at least one segment")
		case o.segments > maxSegments:
			return fmt.Errorf("%v has segments %w of %d", o, errOverLimit, maxSegments)
		case o.size > maxMessage/o.segments:
			return fmt.Errorf("%v has a length %w of %d MiB", o, errOverLimit, maxMessage>>20)
		}
	}
	if c.kind == transactionTest {
		return c.checkTransaction()
	}
	if c.ops[0].transfer == sendRecv {
		return errors.New("a performance test takes RR or RW, and not SR")
	}
	return nil
}

func (c *command) checkTransaction() error {
	sends := func(server bool) bool {
		return slices.ContainsFunc(c.ops, func(o op) bool { return o.byServer == server && o.transfer == sendRecv })
	}
	isLike := func(a, b op) bool { return a.byServer == b.byServer && a.transfer == b.transfer }
	switch {
	case c.threads < 1 || c.endpoints < 1:
		return errors.New("a test needs at least one thread and one endpoint")
	case c.threads > maxConnections/c.endpoints:
		return fmt.Errorf("%d threads of %d endpoints is %w of %d connections", c.threads, c.endpoints, errOverLimit, maxConnections)
	case len(c.ops) > maxOps:
		return fmt.Errorf("%d OPs, with any that -V adds, is %w of %d", len(c.ops), errOverLimit, maxOps)
	case c.memory() > maxTestMemory:
		return fmt.Errorf("%d MiB of buffers is %w of %d MiB", c.memory()>>20, errOverLimit, maxTestMemory>>20)
	case !sends(false) || !sends(true):
		return errors.New("a transaction test needs at least one client SR and one server SR")
	case c.validate && !slices.EqualFunc(c.ops[max(len(c.ops)-3, 0):], validationOps(), isLike):
		return errors.New("a test with validation must end with server SR, client SR and server SR")
	}
	return nil
}

package krping

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

const (
	maxSize    = 64 << 20
	maxQPs     = 1024
	maxTxDepth = 32768
	// unset is the value of an option for which 0 means something.
	unset = -1
)

type config struct {
	harness.Options
	bounds
	role  Role
	kinds []Kind // as named; the ping is not

	device, gpu                          string
	persist, retry, retriesEarly, steady bool

	// addr is invalid while host is a name that has not been looked up.
	addr, source netip.Addr
	host         string
	ipv6Only     bool
	port         int

	count, size, txDepth int
	memMode              MemMode // empty for the device's default
	duration, interval   time.Duration
	sizeGiven            bool
	// Each of these is nil or 0 if the device may choose.
	tos, serviceLevel *uint8
	ackTimeout        time.Duration
	sourcePort        uint16

	// op and qps are 0 unless they are given or learnt.
	op          verbs.Opcode
	qps, mtu    int
	inline, cpu int
	warmup      time.Duration

	validate, verbose, debug, poll, crc bool
	serverInv, readInv, localDMAKey     bool
	duplex                              bool

	// These are what a server has from a hello. It takes the client's inline as far as its device does.
	clientCount, clientInline    int
	clientWarmsUp                bool
	clientDuration, clientWarmup time.Duration
	// trace is what the module logs as it parses.
	trace []string
	// warnings name the options that do nothing.
	warnings []string
}

func defaults() config {
	return config{Options: harness.NewOptions(harness.Assignment), size: 64, txDepth: 64, inline: unset, clientInline: unset, cpu: unset, bounds: bounds{maxRetransmits: unset}}
}

// check compares the options with each other, and fills in what they imply.
func (c *config) check() error {
	switch {
	case c.role == "":
		return errors.New("must be either client or server")
	case len(c.kinds) > 1:
		return errors.New("Pick only one test: fr, bw, rlat, wlat") //nolint:staticcheck // the module's words
	case c.host == "" && c.role == Server:
		return errors.New("addr= is missing: give the address to listen on, or 0.0.0.0 for all")
	case c.host == "":
		return errors.New("addr= is missing: give the server's address")
	case c.role == Client && c.port == 0:
		return errors.New("port= is missing or 0: give the server's port")
	case c.role == Client && c.source.IsValid() && c.addr.IsValid() && c.source.Is4() != c.addr.Is4():
		return fmt.Errorf("src=%v and addr=%v are not of one address family", c.source, c.addr)
	case c.count > 0 && c.role == Client && c.Fault.Iteration >= uint64(c.count):
		return fmt.Errorf("fault=%v would come after the last of count=%d, since iterations count from 0", c.Fault, c.count)
	case c.count > 0 && c.role == Client && c.count < c.qps:
		return fmt.Errorf("count=%d is the total of all connections, so it must be at least qps=%d", c.count, c.qps)
	case c.role == Client && c.Fault.Kind == fault.LoseDisconnect:
		return errors.New("fault=lose_disconnect is for a server, since a client waits for none")
	}
	c.IsServer, c.warnings = c.role == Server, c.ignored()
	c.persist, c.retry = c.persist && c.role == Server, c.retry && c.role == Client
	if c.role == Server {
		c.bounds = defaults().bounds
	}
	return cmp.Or(c.fitToKind(), c.fit(c.kind()))
}

// fitToKind checks the options of the test, and drops those that concern another, as the module does.
func (c *config) fitToKind() error {
	if err := c.checkGPU(); err != nil {
		return err
	}
	switch kind, known := c.kind(), c.role == Client || len(c.kinds) > 0; {
	case known && kind != Bandwidth && c.op != 0:
		return fmt.Errorf("op= is for bw, and this test is %s", kind)
	case known && kind != Bandwidth && c.qps > 1:
		return fmt.Errorf("qps= is for bw, and this test is %s", kind)
	case c.op == verbs.OpSend && c.duplex:
		return errors.New("op=send works in one direction, so it takes no duplex")
	case kind == Ping:
		return c.checkKeys()
	case c.role == Client && c.interval > 0 && kind == Bandwidth && !c.retry:
		return errors.New("bw has no pauses, so interval= needs retry too. bw then runs in bursts")
	case c.role == Client && c.interval > 0 && kind == FastRegLoop:
		return fmt.Errorf("%s has no pauses, so it takes no interval=", kind)
	case c.role == Client && kind == FastRegLoop && (c.memMode == MR || c.memMode == DMA):
		return fmt.Errorf("fr needs mem_mode=fastreg or mw, not %s, whose keys cannot be invalidated", c.memMode)
	}
	c.serverInv, c.readInv = false, false
	c.validate = c.validate && c.kind() != FastRegLoop
	c.duplex = c.duplex && c.kind() == Bandwidth
	return nil
}

// payload is the bytes that one iteration carries for one end that starts it, both ways added.
func (c *config) payload() uint64 {
	switch c.kind() {
	case Ping, WriteLatency:
		return 2 * uint64(c.size)
	case ReadLatency, Bandwidth:
		return uint64(c.size)
	case FastRegLoop:
	}
	return 0
}

// unit is what the messages call an iteration.
func (c *config) unit() string {
	if c.kind() == Ping {
		return "ping"
	}
	return "iteration"
}

func (c *config) checkKeys() error {
	switch {
	case c.readInv && c.memMode != "" && c.memMode != FastReg:
		return fmt.Errorf("read_inv needs mem_mode=fastreg, not %s", c.memMode)
	case c.serverInv && (c.memMode == MR || c.memMode == DMA):
		return fmt.Errorf("server_inv needs mem_mode=fastreg or mw, not %s, whose keys cannot be invalidated", c.memMode)
	}
	return nil
}

// satisfiedBy reports whether a test that is stopped after so many pings has done all that it set out to.
func (c *config) satisfiedBy(pings uint64) bool {
	return pings >= uint64(max(c.count, c.clientCount, 1)) && (c.role == Server || c.duration == 0)
}

// isEndless reports whether a client goes on until it is stopped.
func (c *config) isEndless() bool { return c.count == 0 && c.duration == 0 }

func (c *config) kind() Kind {
	if len(c.kinds) == 0 {
		return Ping
	}
	return c.kinds[0]
}

// streamOp is what bw streams.
func (c *config) streamOp() verbs.Opcode { return cmp.Or(c.op, verbs.OpWrite) }

func (c *config) connections() int { return max(c.qps, 1) }

func (c *config) warmsUp() bool { return c.role == Client && c.warmup > 0 || c.clientWarmsUp }

// shareOf returns c as it is for one of its connections, which take the iterations in turn.
func (c config) shareOf(index int) config {
	share := func(count int) int { return (count + c.connections() - 1 - index) / c.connections() }
	c.count, c.clientCount = share(c.count), share(c.clientCount)
	return c
}

// inlineWanted is the largest payload to send inline.
func (c *config) inlineWanted() int {
	// A NIC then need not fetch the payload. In a stream that pays only while the request is no longer for it.
	const forLatency, forRate = 220, 60
	switch {
	case c.inline != unset:
		return c.inline
	case c.clientInline != unset:
		return c.clientInline
	case c.kind() == WriteLatency && c.size <= forLatency, c.kind() == Bandwidth && c.size <= forRate:
		return max(c.size, messageSize)
	}
	return messageSize
}

package krping

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// Role is which end of a test this is.
type Role string

// The roles.
const (
	Client Role = "client"
	Server Role = "server"
)

// MemMode is how a test registers its buffers.
type MemMode string

// The values of mem_mode.
const (
	FastReg MemMode = "fastreg" // a new key for each advert
	MR      MemMode = "mr"      // each buffer registered once
	Window  MemMode = "mw"      // a window bound for each advert
	DMA     MemMode = "dma"     // one key over all of the test's buffers
)

// Kind is which test to run.
type Kind string

// The tests. Ping runs unless an option names another.
const (
	Ping         Kind = "ping"
	ReadLatency  Kind = "rlat"
	WriteLatency Kind = "wlat"
	Bandwidth    Kind = "bw"
	FastRegLoop  Kind = "fr"
)

const maxSize = 64 << 20

type config struct {
	role  Role
	kinds []Kind // as named; the ping is not

	name, device               string
	background, persist, retry bool

	// addr is invalid while host is a name that has not been looked up.
	addr, source netip.Addr
	host         string
	ipv6Only     bool
	port         int

	count, size, txDepth, tos         int
	memMode                           MemMode // empty for the device's default
	wait, timeout, duration, interval time.Duration
	sizeGiven, waitGiven              bool

	validate, verbose, debug, poll, crc bool
	serverInv, readInv, localDMAKey     bool
	duplex                              bool

	fault fault.Fault

	// clientCount is the count in the hello that a server got.
	clientCount int
	// trace is what the module logs as it parses.
	trace []string
}

func defaults() config {
	return config{size: 64, txDepth: 64, timeout: timeout.Default}
}

// check checks the options against each other, and fills in what they imply.
func (c *config) check() error {
	switch {
	case c.role == "":
		return errors.New("must be either client or server")
	case c.role == Server && slices.Contains(c.kinds, FastRegLoop):
		return errors.New("must be client to run frtest")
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
	case c.count > 0 && c.role == Client && c.fault.Iteration >= uint64(c.count):
		return fmt.Errorf("fault=%v would come after the last of count=%d, since iterations count from 0", c.fault, c.count)
	case c.role == Client && c.fault.Kind == fault.LoseDisconnect:
		return errors.New("fault=lose_disconnect is for a server, since a client waits for none")
	}
	if c.role == Client && !c.waitGiven {
		c.wait = timeout.DefaultClientWait
	}
	c.persist, c.retry = c.persist && c.role == Server, c.retry && c.role == Client
	return cmp.Or(c.fitToKind(), c.checkKeys())
}

// fitToKind drops the options that concern another test, as the module does.
func (c *config) fitToKind() error {
	switch kind := c.kind(); {
	case kind == Ping:
		return nil
	case c.role == Client && c.interval > 0 && (kind == Bandwidth || kind == FastRegLoop):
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
	case FastRegLoop:
		return 0
	default:
		return uint64(c.size)
	}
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

func (c *config) kind() Kind {
	if len(c.kinds) == 0 {
		return Ping
	}
	return c.kinds[0]
}

// modeOn returns the memory mode to use on a device, if the device can do all that c asks.
func (c *config) modeOn(device verbs.DeviceInfo) (MemMode, error) {
	const (
		fast    = verbs.FastRegistration | verbs.Invalidation
		windows = verbs.MemoryWindows | verbs.Invalidation
	)
	mode, registers := c.memMode, c.role == Client && c.kind() == FastRegLoop
	switch {
	case mode != "":
	case device.Features.Has(fast):
		mode = FastReg
	case (c.serverInv || registers) && device.Features.Has(windows):
		mode = Window
	default:
		mode = MR
	}
	for _, need := range []struct {
		applies  bool
		option   string
		features verbs.Features
	}{
		{mode == FastReg, "mem_mode=fastreg", fast},
		{mode == Window, "mem_mode=mw", windows},
		{c.serverInv && mode == MR, "server_inv", windows},
		{registers && mode == MR, "fr", fast},
		{c.readInv, "read_inv", fast | verbs.ReadInvalidation},
		{c.localDMAKey, "local_dma_lkey", verbs.LocalDMAKey},
		{c.crc, "crc", verbs.MPACRC},
	} {
		if err := device.Require(need.features); need.applies && err != nil {
			return "", fmt.Errorf("cannot do %s: %w", need.option, err)
		}
	}
	if c.size > device.Limits.MessageSize {
		return "", errno.Errorf(unix.EOPNOTSUPP, "cannot do size=%d: the limit of device %s is %d", c.size, device.Name, device.Limits.MessageSize)
	}
	if c.txDepth > device.Limits.QueueDepth {
		return "", errno.Errorf(unix.EOPNOTSUPP, "cannot do txdepth=%d: the limit of device %s is %d",
			c.txDepth, device.Name, device.Limits.QueueDepth)
	}
	return mode, nil
}

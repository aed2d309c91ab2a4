package krping

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// A Config describes a test for a program that has no option string. Each field means what the option of the same
// name does, as [Options] describes it. A field that is left at zero has the option's default, except for Timeout.
type Config struct {
	Role Role
	Kind Kind
	// Op is verbs.OpWrite, verbs.OpRead or verbs.OpSend, for a Bandwidth test.
	Op     verbs.Opcode
	Device string
	// GPU is a number, a PCI address or "near".
	GPU string
	// Addr is an IP address or a host name.
	Addr   string
	Port   uint16
	Source netip.Addr
	// SourcePort selects a client's flow, as in [verbs.ConnParams]. Further QPs take the ports that follow it.
	SourcePort uint16
	TOS        *uint8
	// ServiceLevel and AckTimeout are as in [verbs.ConnParams].
	ServiceLevel *uint8
	AckTimeout   time.Duration

	Size, Count, TxDepth, QPs  int
	MemMode                    MemMode
	Duration, Warmup, Interval time.Duration
	// Timeout is how long the peer may owe an answer. If it is 0, there is no limit.
	Timeout time.Duration
	Wait    *time.Duration
	Fault   fault.Fault

	Validate, CRC, Persist, Retry, Steady, Verbose, Debug bool
	// RetriesEarly lets the first pauses of Retry be shorter than Interval, so that a peer's restart is soon over.
	RetriesEarly bool
}

// New returns the test that a Config describes. Its error matches EINVAL.
func New(from Config) (*Test, error) {
	c := defaults()
	c.role, c.op, c.device, c.port = from.Role, from.Op, from.Device, int(from.Port)
	c.source, c.sourcePort, c.tos = from.Source.Unmap(), from.SourcePort, from.TOS
	c.serviceLevel, c.ackTimeout, c.gpu = from.ServiceLevel, from.AckTimeout, from.GPU
	c.size, c.sizeGiven = cmp.Or(from.Size, c.size), from.Size != 0
	c.count, c.txDepth, c.qps, c.memMode = from.Count, cmp.Or(from.TxDepth, c.txDepth), from.QPs, from.MemMode
	c.duration, c.warmup, c.interval = from.Duration, from.Warmup, from.Interval
	c.Timeout, c.Wait, c.Fault = from.Timeout, from.Wait, from.Fault
	c.validate, c.crc, c.persist, c.retry = from.Validate, from.CRC, from.Persist, from.Retry
	c.steady, c.verbose, c.debug, c.retriesEarly = from.Steady, from.Verbose, from.Debug, from.RetriesEarly
	if from.Kind != "" && from.Kind != Ping {
		c.kinds = []Kind{from.Kind}
	}
	err := from.checkValues()
	if err == nil && from.Addr != "" {
		err = address(false)(&c, from.Addr)
	}
	if err == nil {
		err = c.check()
	}
	if err != nil {
		return nil, errno.Wrap(unix.EINVAL, err)
	}
	return newTest(c), nil
}

// checkValues refuses each value that no option string could give.
func (c *Config) checkValues() error {
	within := func(value, most int) bool { return value >= 0 && value <= most }
	for _, field := range []struct {
		name    string
		isValid bool
	}{
		{"Role", slices.Contains([]Role{"", Client, Server}, c.Role)},
		{"Kind", slices.Contains(helloKinds, c.Kind)},
		{"Op", c.Op == 0 || opNames[c.Op] != ""},
		{"MemMode", slices.Contains([]MemMode{"", FastReg, MR, Window, DMA}, c.MemMode)},
		{"GPU", c.GPU == "" || gpuName.MatchString(c.GPU)},
		{"Size", within(c.Size, maxSize)},
		{"Count", within(c.Count, math.MaxInt32)},
		{"TxDepth", within(c.TxDepth, maxTxDepth)},
		{"QPs", within(c.QPs, maxQPs)},
		{"ServiceLevel", c.ServiceLevel == nil || *c.ServiceLevel <= verbs.MaxServiceLevel},
		{"SourcePort", c.SourcePort == 0 || c.SourcePort >= verbs.FirstFlowPort && within(int(c.SourcePort)+c.QPs-1, math.MaxUint16)},
		{"Duration, Warmup, Interval, Timeout or AckTimeout", min(c.Duration, c.Warmup, c.Interval, c.Timeout, c.AckTimeout) >= 0},
	} {
		if !field.isValid {
			return fmt.Errorf("the test's %s is out of range", field.name)
		}
	}
	return nil
}

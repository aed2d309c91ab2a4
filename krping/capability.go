package krping

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// modeOn returns the memory mode to use on a device, if the device can do all that c asks.
func (c *config) modeOn(device verbs.DeviceInfo) (MemMode, error) {
	const (
		fast    = verbs.FastRegistration | verbs.Invalidation
		windows = verbs.MemoryWindows | verbs.Invalidation
	)
	mode, registers := c.memMode, c.role == Client && c.kind() == FastRegLoop
	lendsKeys := c.serverInv && c.role == Client
	switch {
	case mode != "":
	case device.Features.Has(fast):
		mode = FastReg
	case (lendsKeys || registers) && device.Features.Has(windows):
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
		{lendsKeys && mode == MR, "server_inv", windows},
		{c.serverInv && c.role == Server, "server_inv", verbs.SendInvalidation},
		{registers && mode == MR, "fr", fast},
		{c.readInv, "read_inv", fast | verbs.ReadInvalidation},
		{c.localDMAKey, "local_dma_lkey", verbs.LocalDMAKey},
		{c.crc, "crc", verbs.MPACRC},
	} {
		if err := device.Require(need.features); need.applies && err != nil {
			return "", fmt.Errorf("cannot do %s: %w", need.option, err)
		}
	}
	if c.mtu != 0 && device.Transport == verbs.IWARP {
		return "", errno.Errorf(unix.EOPNOTSUPP, "cannot do mtu=%d: device %s is iWARP, where TCP chooses the segments", c.mtu, device.Name)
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

// errNeedsKrpingd is for a peer that has sent no hello or welcome, and is nil if the test can do without.
func (c *config) errNeedsKrpingd() error {
	switch {
	case c.qps > 1:
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do qps=%d: the peer is not krpingd", c.qps)
	case c.op == verbs.OpSend:
		return errno.New(unix.EOPNOTSUPP, "cannot do op=send: the peer is not krpingd")
	}
	return nil
}

// checkMTU is for a peer that has not been told mtu=, and so uses the MTU of the connection request.
func (c *config) checkMTU(conn verbs.ConnInfo) error {
	if c.mtu != 0 && c.mtu != conn.RequestMTU {
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do mtu=%d: the peer uses %d, and only a krpingd client with mtu= can change that", c.mtu, conn.RequestMTU)
	}
	return nil
}

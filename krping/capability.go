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

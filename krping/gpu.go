package krping

// With gpu=, the data of a test is in a GPU, and its messages stay in host memory. Only a test that checks its data copies any.

import (
	"errors"
	"fmt"
	"regexp"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

var gpuName = regexp.MustCompile(`^(near|\d{1,3}|([[:xdigit:]]{1,8}:)?[[:xdigit:]]{2}:[[:xdigit:]]{2}\.[0-7])$`)

func setGPU(c *config, value string) error {
	if !gpuName.MatchString(value) {
		return fmt.Errorf("gpu is a number, a PCI address or near, and not %.40q", value)
	}
	c.gpu = value
	return nil
}

// checkGPU refuses what needs the CPU to reach the data.
func (c *config) checkGPU() error {
	switch {
	case c.gpu == "":
	case c.kind() == WriteLatency:
		return errors.New("in wlat the CPU watches the buffer, so it cannot be in a GPU: use rlat")
	case c.kind() == FastRegLoop || c.memMode == FastReg || c.memMode == Window || c.serverInv && c.role == Client || c.localDMAKey:
		return errors.New("gpu= needs mem_mode=mr or dma, and does not go with fr, server_inv or local_dma_lkey")
	case c.inline > 0:
		return errors.New("the CPU copies inline data, so gpu= takes no inline=")
	case c.Fault.Kind == fault.Corrupt && c.kind() != Bandwidth:
		return errors.New("with gpu=, fault=corrupt is only for bw")
	}
	return nil
}

// openGPU returns nil if the test uses host memory. The caller must close any other result.
func (r *run) openGPU(device verbs.DeviceInfo) (verbs.GPU, error) {
	switch name := r.config.gpu; {
	case name == "":
		return nil, nil
	case device.Provider != kernelProvider:
		return nil, errno.Errorf(unix.EOPNOTSUPP, "cannot do gpu=%s: device %s is software, and cannot reach the memory of a GPU", name, device.Name)
	case r.env.GPU == nil:
		return nil, errno.Errorf(unix.EOPNOTSUPP, "cannot do gpu=%s: this program gives its tests no GPU", name)
	default:
		gpu, err := r.env.GPU(name, device.Name)
		return gpu, harness.During("cannot do gpu="+name, err)
	}
}

// poison is the function of that name for data that may be in a GPU.
func (m *memory) poison(sink []byte) error {
	poison(sink)
	return m.gpu.CopyIn(sink)
}

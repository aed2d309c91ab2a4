//go:build ibverbs

package ibverbs

import (
	"context"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// everyDevice stands for all devices at a wildcard address. It can do whatever one of them can,
// and each request names the one that it came to.
type everyDevice struct {
	seal.Provider
	provider *Provider
	info     verbs.DeviceInfo
	devices  []*device
}

var errOnlyListens = errno.New(unix.EINVAL, "a wildcard address can only be listened on")

func newEveryDevice(devices []*device) everyDevice {
	info := devices[0].info
	var names []string
	for _, d := range devices {
		names = append(names, d.info.Name)
		info.Features |= d.info.Features
		info.Limits.QueueDepth = max(info.Limits.QueueDepth, d.info.Limits.QueueDepth)
		info.Limits.MessageSize = max(info.Limits.MessageSize, d.info.Limits.MessageSize)
	}
	info.Name = strings.Join(names, "+")
	return everyDevice{provider: devices[0].provider, info: info, devices: devices}
}

func (e everyDevice) Info() verbs.DeviceInfo { return e.info }

func (e everyDevice) Listen(local netip.AddrPort) (verbs.Listener, error) {
	var err error
	for _, d := range e.devices {
		if err = d.checkAnyPort(); err == nil {
			return e.provider.listen(nil, local)
		}
	}
	return nil, err
}

func (everyDevice) Ports() ([]verbs.Port, error)              { return nil, errOnlyListens }
func (everyDevice) Alloc(int) (verbs.Buffer, error)           { return nil, errOnlyListens }
func (everyDevice) CreatePD() (verbs.PD, error)               { return nil, errOnlyListens }
func (everyDevice) CreateCQ(int) (verbs.CQ, error)            { return nil, errOnlyListens }
func (everyDevice) CreateQP(verbs.QPConfig) (verbs.QP, error) { return nil, errOnlyListens }

func (everyDevice) Resolve(context.Context, netip.Addr, netip.AddrPort) (verbs.Route, error) {
	return verbs.Route{}, errOnlyListens
}

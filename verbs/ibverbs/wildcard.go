//go:build ibverbs

package ibverbs

import (
	"context"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/listen"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A wildcardDevice stands for all devices at a wildcard address. It can do whatever one of them can,
// and each request names the one that it came to.
type wildcardDevice struct {
	seal.Provider
	provider *Provider
	info     verbs.DeviceInfo
	devices  []*device
}

var errOnlyListens = errno.New(unix.EINVAL, "a wildcard address can only be listened on")

func newWildcardDevice(devices []*device) wildcardDevice {
	info := devices[0].info
	var names []string
	for _, d := range devices {
		names = append(names, d.info.Name)
		info.Features |= d.info.Features
		info.Limits.QueueDepth = max(info.Limits.QueueDepth, d.info.Limits.QueueDepth)
		info.Limits.MessageSize = max(info.Limits.MessageSize, d.info.Limits.MessageSize)
	}
	info.Name = strings.Join(names, "+")
	return wildcardDevice{provider: devices[0].provider, info: info, devices: devices}
}

func (w wildcardDevice) Info() verbs.DeviceInfo { return w.info }

func (w wildcardDevice) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	var err error
	for _, d := range w.devices {
		if err = d.checkAnyPort(); err == nil {
			return w.provider.listen(nil, local, listen.NewParams(options))
		}
	}
	return nil, err
}

func (wildcardDevice) Ports() ([]verbs.Port, error)              { return nil, errOnlyListens }
func (wildcardDevice) Alloc(int) (verbs.Buffer, error)           { return nil, errOnlyListens }
func (wildcardDevice) CreatePD() (verbs.PD, error)               { return nil, errOnlyListens }
func (wildcardDevice) CreateCQ(int) (verbs.CQ, error)            { return nil, errOnlyListens }
func (wildcardDevice) CreateQP(verbs.QPConfig) (verbs.QP, error) { return nil, errOnlyListens }

func (wildcardDevice) Resolve(context.Context, netip.Addr, netip.AddrPort) (verbs.Route, error) {
	return verbs.Route{}, errOnlyListens
}

package perftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// dial is the whole life of the end that has a host.
func (j *job) dial(ctx context.Context) error {
	a, network := &j.args, "ip"
	if a.ipv6 {
		network = "ip6"
	}
	addrs, err := inet.LookUpEach(ctx, network, a.host, j.Timeout)
	if err != nil {
		return err
	}
	device, err := j.chooseDevice(addrs[0])
	if err != nil {
		return err
	}
	source, err := j.prepareToMeet(device)
	if err != nil {
		return err
	}
	if a.sideByCM && addrs[0].IsLoopback() && !j.Devices.IsSoftware(device.Info().Name) {
		if addrs, err = j.ownAddress(device); err != nil {
			return err
		}
	}
	var side *channel
	err = j.RetryRefusedAt(ctx, addrs, func(addr netip.Addr, limit time.Duration) (refused bool, err error) {
		ctx, cancel := timeout.Limited(ctx, cmp.Or(limit, j.Timeout), j.ErrTimeout())
		defer cancel()
		if remote := netip.AddrPortFrom(addr, uint16(a.port)); a.sideByCM {
			side, err = dialControl(ctx, device, source, remote)
		} else {
			side, err = dialTCP(ctx, a.source, remote)
		}
		return errors.Is(err, unix.ECONNREFUSED), err
	})
	if err != nil {
		if ctx.Err() == nil {
			j.session.Warn(fmt.Sprintf("Couldn't connect to %s:%d", a.host, a.port))
		}
		if errors.Is(err, unix.ECONNREFUSED) {
			err = fmt.Errorf("%w; if one end has -R or -z, so must the other", err)
		}
		return err
	}
	j.session.Ready()
	j.printBanner()
	return j.runTest(ctx, device, side, nil)
}

// prepareToMeet finds a bad port or GID before the peer is involved. It returns the address to use, if the command has chosen one.
func (j *job) prepareToMeet(device verbs.Device) (source netip.Addr, err error) {
	a := &j.args
	port, err := portOf(device, a.devicePort)
	if err != nil || a.gidIndex == unset || len(port.GIDs) == 0 {
		return a.source, err
	}
	gid, err := gidAt(port, a.gidIndex)
	switch {
	case !a.byCM:
		return a.source, err
	case err == nil && device.Info().Transport == verbs.RoCE && !gid.Addr.IsLinkLocalUnicast():
		return cmp.Or(a.source, gid.Addr.Unmap()), nil
	}
	return a.source, nil // With -R, perftest ignores a GID that the connection manager cannot use.
}

// ownAddress stands for localhost, which the connection manager does not give to a NIC.
func (j *job) ownAddress(device verbs.Device) ([]netip.Addr, error) {
	port, err := portOf(device, j.args.devicePort)
	i := slices.IndexFunc(port.Addrs, func(addr netip.Addr) bool { return addr.Is6() == j.args.ipv6 })
	if i < 0 {
		return nil, cmp.Or(err, errno.Errorf(unix.ENODEV, "-R and -z need an IP address, and %s has none", device.Info().Name))
	}
	return port.Addrs[i : i+1], nil
}

func dialControl(ctx context.Context, device verbs.Device, source netip.Addr, remote netip.AddrPort) (*channel, error) {
	route, err := device.Resolve(ctx, source, remote)
	if err != nil {
		return nil, errno.NormalizeUnreachable(err)
	}
	side, err := openControl(device, func(qp verbs.QP) (verbs.ConnInfo, error) { return qp.Connect(ctx, route, verbs.ConnParams{}) })
	return side, harness.WithReason(err)
}

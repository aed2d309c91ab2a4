package perftest

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/verbs"
)

// chooseDevice returns the one on which to reach addr, or to listen there. As in perftest, the
// address counts only for the connection manager.
func (j *job) chooseDevice(addr netip.Addr) (device verbs.Device, err error) {
	a, set := &j.args, j.Devices
	name, software := cmp.Or(a.device, set.Default), either(a.byCM, "iwarp0", devices.SoftwareRoCE)
	if name == "" {
		switch kernel := set.Kernel.Devices(); {
		case set.MayFallBack(netip.IPv4Unspecified()): // The address of the side channel says nothing about the device.
			name = software
		case len(kernel) == 0:
			j.session.Warn(" Unable to find the Infiniband/RoCE device")
			err = set.CheckKernel()
		case !a.sideByCM || addr.IsLoopback():
			name = kernel[0].Name
		}
	}
	if err == nil {
		device, err = set.Choose(name, addr)
	}
	if err != nil {
		return nil, devices.SuggestSoftware(err, set.Naming("-d "+devices.SoftwareRoCE, devices.SoftwareRoCE)) // It can run every test.
	}
	j.update(func(p *session.Progress) { p.Device = device.Info().Name })
	if err := j.checkDevice(device.Info()); err != nil {
		return nil, err
	}
	return j.Guard.Wrap(device, j.session), nil
}

// checkDevice refuses by name each flag that the device cannot honour.
func (c *command) checkDevice(info verbs.DeviceInfo) error {
	a := &c.args
	lacks := func(f verbs.Features) bool { return !info.Features.Has(f) }
	for _, rule := range []struct {
		broken    bool
		what, why string
	}{
		{a.verb == atomicVerb && lacks(verbs.Atomics), a.name, "has no atomics, which roce0 has"},
		{a.library != "" && c.Devices.IsSoftware(info.Name), flagOf(a.library), "is software, and cannot reach the memory of a GPU"},
		{a.datagrams && lacks(verbs.Datagrams), "-c UD", "has no datagrams, which roce0 has"},
		{a.immediate && lacks(verbs.ImmediateData), a.immediateFlag(), "has no immediate data, which roce0 has"},
		{a.sharesReceives && lacks(verbs.SharedReceiveQueue), "--use-srq", "has no shared receive queues"},
		{a.linkType != "" && !strings.EqualFold(a.linkType, linkTypeOf(info)),
			"--force-link " + a.linkType, "has the link layer " + linkTypeOf(info)},
		{!a.byCM && lacks(verbs.ManualConnect), "a test without -R", "is iWARP, which connects only through the connection manager"},
		{a.size > info.Limits.MessageSize, fmt.Sprint("-s ", a.size), fmt.Sprint("takes at most ", info.Limits.MessageSize)},
		{a.txDepth > info.Limits.QueueDepth-otherSends, fmt.Sprint("-t ", a.txDepth), fmt.Sprint("takes at most ", info.Limits.QueueDepth-otherSends)},
		{a.rxDepth > info.Limits.QueueDepth && a.given["-r"], fmt.Sprint("-r ", a.rxDepth), fmt.Sprint("takes at most ", info.Limits.QueueDepth)},
		{a.rxDepth < leastCreditDepth && a.usesCredits(info), fmt.Sprint("-r ", a.rxDepth), fmt.Sprint("is iWARP, which needs at least ", leastCreditDepth)},
	} {
		if rule.broken {
			return errno.Errorf(unix.EOPNOTSUPP, "cannot do %s: device %s %s", rule.what, info.Name, rule.why)
		}
	}
	return nil
}

func linkTypeOf(info verbs.DeviceInfo) string {
	return either(info.Transport == verbs.InfiniBand, "IB", "Ethernet")
}

// portOf returns the one that -i names, if it can be used.
func portOf(device verbs.Device, number int) (verbs.Port, error) {
	name := device.Info().Name
	ports, err := device.Ports()
	switch {
	case err != nil:
		return verbs.Port{}, err
	case number > len(ports):
		return verbs.Port{}, errno.Errorf(unix.ENODEV, "cannot do -i %d: the last port of %s is %d", number, name, len(ports))
	case ports[number-1].State != "active":
		return verbs.Port{}, errno.Errorf(unix.ENETDOWN, "port %d of %s is %s: check its cable, and on InfiniBand its subnet manager, or give -d or -i", number, name, ports[number-1].State)
	}
	return ports[number-1], nil
}

// gidAt returns the entry that -x names.
func gidAt(port verbs.Port, index int) (verbs.GID, error) {
	i := slices.IndexFunc(port.GIDs, func(gid verbs.GID) bool { return gid.Index == index })
	if i < 0 {
		return verbs.GID{}, errno.Errorf(unix.ENODEV, "cannot do -x %d: port %d has no such GID; 'krpingd devices' lists those that it has", index, port.Number)
	}
	return port.GIDs[i], nil
}

// chooseGID is for QPs that are connected by hand. It returns none for InfiniBand, unless -x asks for one.
func (t *test) chooseGID() (verbs.GID, error) {
	side := t.side.local.Addr()
	// perftest wants IPv4 whatever its side channel has.
	wantsIPv6 := t.ipv6GID || t.peer.isKrpingd() && side.Is6() && !side.IsLoopback()
	switch {
	case t.isSoftware():
		addr, err := t.softwareGID(wantsIPv6)
		return verbs.GID{Index: max(t.gidIndex, 0), Addr: addr}, err
	case t.gidIndex != unset:
		return gidAt(t.localPort, t.gidIndex)
	case t.info.Transport == verbs.InfiniBand:
		return verbs.GID{}, nil
	case len(t.localPort.GIDs) == 0:
		return verbs.GID{}, errno.Errorf(unix.ENODEV, "port %d of %s has no GID: give its network interface an address", t.devicePort, t.info.Name)
	}
	score := func(gid verbs.GID) (points int) {
		for _, merit := range []bool{gid.Addr.Is4In6() != wantsIPv6, gid.Type != "RoCE v1", !gid.Addr.IsLinkLocalUnicast(), gid.Addr.Unmap() == side} {
			points *= 2
			if merit {
				points++
			}
		}
		return points
	}
	return slices.MaxFunc(t.localPort.GIDs, func(a, b verbs.GID) int { return score(a) - score(b) }), nil
}

// softwareGID is the side channel's own address, or its interface's of the other family.
func (t *test) softwareGID(wantsIPv6 bool) (netip.Addr, error) {
	local := t.side.local.Addr()
	switch {
	case t.sideByCM:
		return local, nil
	case t.side.staysOnHost() && !t.ipv6GID: // where each process needs an address of its own, which the device picks
		way, err := t.device.Resolve(t.stop, netip.Addr{}, netip.MustParseAddrPort("127.64.0.1:1"))
		return way.Source, err
	case local.Is6() == wantsIPv6:
		return local, nil
	}
	others := route.Addrs(cmp.Or(route.Owners(local)...))
	if i := slices.IndexFunc(others, func(addr netip.Addr) bool { return addr.Is6() == wantsIPv6 }); i >= 0 {
		return others[i], nil
	}
	return local, nil
}

// largestMTU is what this end announces. iWARP has none, and perftest shows what its interface would carry on RoCE.
func (t *test) largestMTU() int {
	const headers = 96
	mtu := t.localPort.MTU
	if mtu == 0 {
		link := route.MTU(route.Interface(t.side.local.Addr(), t.side.remote.Addr()))
		for mtu = 4096; mtu > 256 && mtu+headers > link; {
			mtu /= 2
		}
	}
	return min(mtu, cmp.Or(t.mtu, mtu))
}

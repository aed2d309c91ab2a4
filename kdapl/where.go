package kdapl

// The forms of WHERE in field 7 of dat.conf, other than a device.

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// lookUpLimit bounds the look-up of the machine's own name.
const lookUpLimit = 5 * time.Second

// addressesOf returns the addresses of this machine that where stands for. IPv4 comes first.
func addressesOf(where string) ([]netip.Addr, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(interfaces, func(iface net.Interface) bool { return iface.Name == where }); i >= 0 {
		if addrs := addressesOn(interfaces[i]); len(addrs) > 0 {
			return addrs, nil
		}
		return nil, fmt.Errorf("interface %s has no address", where)
	}
	meant, err := addressesMeant(where)
	if err != nil {
		return nil, err
	}
	var own []netip.Addr
	for _, iface := range interfaces {
		// A link-local address may lack its interface.
		for _, addr := range addressesOn(iface) {
			if !addr.IsLoopback() && (slices.Contains(meant, addr) || slices.Contains(meant, addr.WithZone(""))) && !slices.Contains(own, addr) {
				own = append(own, addr)
			}
		}
	}
	if own == nil {
		own = slices.Compact(slices.DeleteFunc(slices.Clone(meant), func(addr netip.Addr) bool { return !addr.IsLoopback() }))
	}
	if len(own) == 0 {
		return nil, fmt.Errorf("%v is not an address of this machine", meant[0])
	}
	slices.SortStableFunc(own, ipv4First)
	return own, nil
}

func ipv4First(a, b netip.Addr) int { return a.BitLen() - b.BitLen() }

// addressesMeant takes an address, the label of one such as eth0:1, or a host name.
func addressesMeant(where string) ([]netip.Addr, error) {
	if addr, err := netip.ParseAddr(where); err == nil {
		return []netip.Addr{addr.Unmap()}, nil
	}
	for _, find := range []func(string) netip.Addr{parseLooseIPv4, addressLabeled} {
		if addr := find(where); addr.IsValid() {
			return []netip.Addr{addr}, nil
		}
	}
	// A stock file has dozens of absent devices, so a name server is asked only for the machine's own name.
	resolver := &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) { return nil, errors.ErrUnsupported }}
	hostname, _ := os.Hostname()
	if strings.EqualFold(where, hostname) {
		resolver = net.DefaultResolver
	}
	ctx, cancel := context.WithTimeout(context.Background(), lookUpLimit)
	defer cancel()
	addrs, err := resolver.LookupNetIP(ctx, "ip", where)
	switch {
	case err != nil && resolver == net.DefaultResolver:
		return nil, fmt.Errorf("this machine's name has no address: %w", err)
	case err != nil:
		return nil, fmt.Errorf("there is no device or interface %s", where)
	}
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	return addrs, nil
}

// parseLooseIPv4 takes what inet_aton does, such as 10.1, 0x0a000001 and 012.0.0.1.
func parseLooseIPv4(text string) netip.Addr {
	parts := strings.Split(text, ".")
	var number uint32
	for i, part := range parts {
		bits, shift := 8, 24-8*i
		if i == len(parts)-1 { // which fills the rest
			bits, shift = 32-8*i, 0
		}
		n, err := strconv.ParseUint(part, 0, bits)
		if len(parts) > 4 || err != nil || leadingNumber.FindString(part) != part {
			return netip.Addr{}
		}
		number |= uint32(n) << shift
	}
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, number)))
}

// addressLabeled asks as the DAT library does, since package net knows no labels.
func addressLabeled(label string) netip.Addr {
	request, err := unix.NewIfreq(label)
	if err != nil || !strings.Contains(label, ":") {
		return netip.Addr{}
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return netip.Addr{}
	}
	defer func() { _ = unix.Close(fd) }()
	if unix.IoctlIfreq(fd, unix.SIOCGIFADDR, request) != nil {
		return netip.Addr{}
	}
	bytes, _ := request.Inet4Addr() // and none is no address
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

func addressesOn(iface net.Interface) (addrs []netip.Addr) {
	withMasks, _ := iface.Addrs() // an interface that has gone has none
	for _, withMask := range withMasks {
		if prefix, err := netip.ParsePrefix(withMask.String()); err == nil && prefix.Addr().IsLinkLocalUnicast() {
			addrs = append(addrs, prefix.Addr().WithZone(iface.Name))
		} else if err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	slices.SortStableFunc(addrs, ipv4First)
	return addrs
}

package roce

// A link-local address means nothing without its interface, and packets do not carry one. So a path
// keeps bare addresses and the interface's index. Tables have that index as the zone, and users its name.

import (
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// A link is the index of an interface, or 0 where no address is link-local.
type link uint32

func needsLink(addr netip.Addr) bool {
	return addr.Is6() && !addr.Is4In6() && addr.IsLinkLocalUnicast()
}

// linkOf returns the interface that the link-local ones among addrs name.
func linkOf(addrs ...netip.Addr) (l link, err error) {
	for _, addr := range addrs {
		if !needsLink(addr) {
			continue
		}
		if addr.Zone() == "" {
			return 0, errno.Errorf(unix.EOPNOTSUPP, "the link-local address %v needs its interface, as in %[1]v%%eth0", addr)
		}
		iface, err := net.InterfaceByName(addr.Zone())
		if index, notNumber := strconv.Atoi(addr.Zone()); err != nil && notNumber == nil {
			iface, err = net.InterfaceByIndex(index)
		}
		switch {
		case err != nil:
			return 0, errno.Errorf(unix.EINVAL, "%v names no interface of this machine", addr)
		case l != 0 && l != link(iface.Index):
			return 0, errno.Errorf(unix.EINVAL, "%v and %v are on different interfaces", addrs[0], addr)
		}
		l = link(iface.Index)
	}
	return l, nil
}

// key returns addr as the device's tables have it.
func (l link) key(addr netip.Addr) netip.Addr {
	if !needsLink(addr) {
		return addr.WithZone("")
	}
	return addr.WithZone(strconv.Itoa(int(l)))
}

func (l link) keyWithPort(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(l.key(addr.Addr()), addr.Port())
}

// linkInKey undoes key.
func linkInKey(key netip.Addr) link {
	index, _ := strconv.Atoi(key.Zone())
	return link(index)
}

// named returns addr as users see it.
func (l link) named(addr netip.AddrPort) netip.AddrPort {
	if needsLink(addr.Addr()) {
		if iface, err := net.InterfaceByIndex(int(l)); err == nil {
			return netip.AddrPortFrom(addr.Addr().WithZone(iface.Name), addr.Port())
		}
	}
	return l.keyWithPort(addr)
}

// Package inet looks up hosts, and has what every user of sockets needs.
package inet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
)

// ParseAddr reads an IP address, which for IPv6 may stand in square brackets.
func ParseAddr(text string) (netip.Addr, error) {
	if len(text) > 2 && text[0] == '[' && text[len(text)-1] == ']' {
		text = text[1 : len(text)-1]
	}
	return netip.ParseAddr(text)
}

// CheckHost accepts an IP address or a host name. It turns away what can only be a mistyped address,
// such as 10.0.0 or 10.0.0.256.
func CheckHost(text string) error {
	if _, err := ParseAddr(text); err == nil {
		return nil
	}
	if both, err := netip.ParseAddrPort(text); err == nil {
		return fmt.Errorf("%q has a port in it: give %v and the port apart", text, both.Addr())
	}
	labels := strings.Split(strings.TrimSuffix(strings.ToLower(text), "."), ".")
	malformed := func(label string) bool {
		return label == "" || strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789-_") != ""
	}
	if slices.ContainsFunc(labels, malformed) || strings.Trim(labels[len(labels)-1], "0123456789") == "" {
		return fmt.Errorf("%q is neither an IP address nor a host name", text)
	}
	return nil
}

// LookUp prefers IPv4, so that both ends make the same choice for one name. network is "ip", "ip4" or "ip6".
func LookUp(ctx context.Context, network, host string, limit time.Duration) (netip.Addr, error) {
	addrs, err := LookUpEach(ctx, network, host, limit)
	return cmp.Or(addrs...), err
}

// LookUpEach returns LookUp's address, and then one of the other family if the name has both.
func LookUpEach(ctx context.Context, network, host string, limit time.Duration) ([]netip.Addr, error) {
	if addr, err := ParseAddr(host); err == nil {
		return []netip.Addr{addr.Unmap()}, nil
	}
	ctx, cancel := timeout.Limited(ctx, limit, errno.Errorf(unix.ETIMEDOUT, "no answer in %v to the lookup of %s", limit, host))
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, network, host)
	if dns, ok := errors.AsType[*net.DNSError](err); ctx.Err() != nil {
		return nil, context.Cause(ctx)
	} else if ok && !dns.IsNotFound {
		return nil, errno.Errorf(unix.EHOSTUNREACH, "cannot look up the host %s: %s", host, dns.Err)
	} else if err != nil {
		return nil, errno.Errorf(unix.EINVAL, "the host name %s has no address that can be used", host)
	}
	var each []netip.Addr
	for _, is4 := range []bool{true, false} {
		if i := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Unmap().Is4() == is4 }); i >= 0 {
			each = append(each, addrs[i].Unmap())
		}
	}
	return each, nil
}

// ExplainZone adds to a socket's error what is wrong with the interface of a link-local address, if anything is.
func ExplainZone(err error, addrs ...netip.Addr) error {
	for _, addr := range addrs {
		if !addr.Is6() || !addr.IsLinkLocalUnicast() || !errors.Is(err, unix.EINVAL) {
			continue
		}
		if addr.Zone() == "" {
			return fmt.Errorf("%w; the link-local address %v needs its interface, as in %[2]v%%eth0", err, addr)
		}
		if _, missing := net.InterfaceByName(addr.Zone()); missing != nil {
			return fmt.Errorf("%w; %v names no interface of this machine", err, addr)
		}
	}
	return err
}

// IsUnicast reports whether addr can be the address of one host.
func IsUnicast(addr netip.Addr) bool {
	return addr.IsValid() && !addr.IsUnspecified() && !addr.IsMulticast() && !addr.Is4In6()
}

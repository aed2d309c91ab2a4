// Package inet looks up hosts, and has what every user of sockets needs.
package inet

import (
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

// CheckHost accepts an IP address or a host name. It turns away what can only be a mistyped address,
// such as 10.0.0 or 10.0.0.256.
func CheckHost(text string) error {
	if _, err := netip.ParseAddr(text); err == nil {
		return nil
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

// LookUp prefers IPv4, so that both ends make the same choice for one name. network is "ip" or "ip6".
func LookUp(ctx context.Context, network, host string, limit time.Duration) (netip.Addr, error) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr.Unmap(), nil
	}
	ctx, cancel := timeout.Limited(ctx, limit, errno.Errorf(unix.ETIMEDOUT, "no answer in %v to the lookup of %s", limit, host))
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, network, host)
	if dns, ok := errors.AsType[*net.DNSError](err); ctx.Err() != nil {
		return netip.Addr{}, context.Cause(ctx)
	} else if ok && !dns.IsNotFound {
		return netip.Addr{}, errno.Errorf(unix.EHOSTUNREACH, "cannot look up the host %s: %s", host, dns.Err)
	} else if err != nil {
		return netip.Addr{}, errno.Errorf(unix.EINVAL, "the host name %s has no address that can be used", host)
	}
	first4 := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Unmap().Is4() })
	return addrs[max(first4, 0)].Unmap(), nil
}

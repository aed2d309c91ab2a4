package inet

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// Names returns the results of reverse look-ups. An address that has no name, or whose look-up takes too long, is left out.
func Names(ctx context.Context, addrs []netip.Addr) map[netip.Addr]string {
	const limit, atOnce = 3 * time.Second, 64
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	names := make(map[netip.Addr]string)
	var mu sync.Mutex
	var lookups errgroup.Group
	lookups.SetLimit(atOnce)
	for _, addr := range slices.Compact(slices.SortedFunc(slices.Values(addrs), netip.Addr.Compare)) {
		if !addr.IsValid() || ctx.Err() != nil {
			continue
		}
		lookups.Go(func() error {
			// systemd calls this host's own router "_gateway".
			if found, _ := net.DefaultResolver.LookupAddr(ctx, addr.String()); len(found) > 0 && !strings.HasPrefix(found[0], "_") {
				mu.Lock()
				defer mu.Unlock()
				names[addr] = strings.TrimSuffix(found[0], ".")
			}
			return nil
		})
	}
	_ = lookups.Wait() // None returns an error.
	return names
}

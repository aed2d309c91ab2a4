package agent

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/verbs"
)

// maxLinks is how many links one agent may have open. It is more than the ports of a host that are checked at once.
const maxLinks = 32

var (
	errOutOfOrder = errno.New(unix.EPROTO, "that call is out of order")
	errNotCaller  = errno.New(unix.EACCES, "the listener sends only to the address that asks")
)

// A link is this host's end in the check of one link.
type link struct {
	agent *Agent
	End
	request LinkRequest
	// device is nil if no device has the address. It is not guarded, and is only asked for facts.
	device verbs.Device
	// port is zero for a software device.
	port host.Port
	// life ends when the link is closed, which also ends the call that is under way.
	life context.Context
	end  context.CancelFunc

	// mu is held for the whole of a call, and guards the fields below.
	mu     sync.Mutex
	flows  flowState
	server *linkServer
	stream *batchRun
}

// handleOnLink makes mux answer a method by calling the handler of the link that the request names.
func handleOnLink[Args, Answer any](
	a *Agent, mux rpc.Mux, method rpc.Method[On[Args], Answer], handler func(*link, context.Context, Args) (Answer, error),
) {
	method.Handle(mux, func(ctx context.Context, request On[Args]) (none Answer, _ error) {
		a.mu.Lock()
		l := a.links[request.Link]
		a.mu.Unlock()
		if l == nil {
			return none, errOutOfOrder
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(l.life, cancel)()
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.life.Err() != nil {
			return none, errOutOfOrder
		}
		return handler(l, ctx, request.Args)
	})
}

func checkAddresses(r LinkRequest) error {
	if !inet.IsUnicast(r.Addr) || !inet.IsUnicast(r.Peer) || r.Addr.Is4() != r.Peer.Is4() {
		return errno.New(unix.EINVAL, "the two addresses must be unicast, and of one family")
	}
	return nil
}

func (a *Agent) openLink(ctx context.Context, r LinkRequest) (_ End, err error) {
	if a.stranger != nil {
		if r, err = a.stranger.restrict(r, a.prober.Devices); err != nil {
			return End{}, err
		}
	}
	set := a.devicesFor(r.Device)
	snapshot := host.Take(set)
	if !r.IsFar {
		if r.Addr, err = chooseSource(ctx, set, &snapshot, r); err != nil {
			return End{Host: snapshot, NoRoute: err.Error()}, nil //nolint:nilerr // A missing route is an observation.
		}
	}
	if err := checkAddresses(r); err != nil {
		return End{}, err
	}
	l := &link{agent: a, request: r, End: End{Host: snapshot.Narrow(r.Addr), Addr: r.Addr}}
	if e, hasDevice := snapshot.EndpointAt(r.Addr); hasDevice {
		if l.device, err = set.Named(e.Device); err != nil {
			return End{}, err
		}
		l.Device, l.Transport, l.FollowsRoutes = e.Device, e.Transport, e.FollowsRoutes()
		l.HasDatagrams = l.device.Info().Features.Has(verbs.Datagrams | verbs.ManualConnect)
		if e.Kind != host.Software {
			l.port = l.Host.Devices[0].Ports[0]
		}
	}
	return a.add(l)
}

func (a *Agent) add(l *link) (End, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.stranger != nil && a.lastLink > 0:
		return End{}, errOutOfOrder
	case len(a.links) >= maxLinks:
		return End{}, errno.Errorf(unix.EAGAIN, "this host is already in the checks of %d links", maxLinks)
	case a.stranger != nil:
		a.stranger.OnLink(l.Addr)
	}
	a.lastLink++
	l.Link, a.links[a.lastLink] = a.lastLink, l
	l.life, l.end = context.WithCancel(context.Background())
	return l.End, nil
}

// chooseSource returns the address from which the near end reaches its peer. It prefers an address of the named NIC to the route's.
func chooseSource(ctx context.Context, set *devices.Set, snapshot *host.Snapshot, r LinkRequest) (netip.Addr, error) {
	resolver := set.Software[0]
	if r.Peer.IsLoopback() { // There roce0 gives each process an address of its own.
		resolver = set.Software[len(set.Software)-1]
	}
	path, err := resolver.Resolve(ctx, r.Addr, netip.AddrPortFrom(r.Peer, anyPort))
	if err != nil || r.Addr.IsValid() || snapshot.Named == "" || snapshot.SoftwareTransport != "" {
		return path.Source, err
	}
	var own []netip.Addr
	for _, e := range snapshot.Endpoints(nil) {
		for _, prefix := range e.Addrs {
			if prefix.Addr().Is4() == r.Peer.Is4() {
				own = append(own, prefix.Addr())
			}
		}
	}
	if len(own) == 0 || slices.Contains(own, path.Source) {
		return path.Source, nil
	}
	return own[0], nil
}

// anyPort is for finding a route, which does not depend on the port.
const anyPort = 1

func (a *Agent) closeLink(_ context.Context, request On[rpc.None]) (rpc.None, error) {
	a.mu.Lock()
	l := a.links[request.Link]
	delete(a.links, request.Link)
	a.mu.Unlock()
	if l != nil {
		l.close()
	}
	return rpc.None{}, nil
}

func (l *link) close() {
	l.end()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endStream()
	l.flows.close()
	if l.server != nil {
		l.agent.linkServers.leave(l.server, l.request.Peer)
	}
}

// maySend is false for a peer that a stranger has named, unless that peer is the stranger itself.
func (l *link) maySend() bool {
	return l.agent.stranger == nil || l.request.Peer == l.agent.stranger.From
}

func (l *link) readRoute(ctx context.Context, seenMAC string) (host.Route, error) {
	r := host.ReadRoute(l.Addr, l.request.Peer, seenMAC)
	r.RDMAMTU = l.port.MTU
	if r.RDMAMTU == 0 && l.Transport == verbs.RoCE {
		path, _ := l.device.Resolve(ctx, l.Addr, netip.AddrPortFrom(l.request.Peer, anyPort)) // Without a route there is no MTU.
		r.RDMAMTU = path.MTU
	}
	return r, nil
}

func (l *link) readCounters(_ context.Context, r CountersRequest) (c Counters, _ error) {
	if r.Medium == probe.PlainIP {
		c.ChecksumErrors = host.UDPChecksumErrors()
	} else if l.device != nil {
		c.Counters = host.ReadCounters(l.device, l.port.Port, r.Medium == probe.RDMA)
	}
	if l.flows.Flows != nil {
		c.Overflows += l.flows.Overflows()
	}
	if l.Transport == verbs.IWARP && r.ServerPort != 0 {
		c.Segments, c.Retransmissions = host.TCPCounts(l.Addr, l.request.Peer, r.ServerPort, l.request.IsFar)
	}
	if l.server != nil {
		c.DataMismatches = l.server.mismatchesOf(l.request.Peer)
	}
	return c, nil
}

func (l *link) serve(ctx context.Context, _ rpc.None) (port uint16, err error) {
	switch {
	case !l.request.IsFar || l.device == nil || l.server != nil:
		return 0, errOutOfOrder
	case !l.maySend():
		return 0, errNotCaller
	case l.request.Port != 0:
		port = l.request.Port + 1
	}
	l.flows.close() // They hold locked memory.
	l.server, err = l.agent.linkServers.join(ctx, serverKey{l.Device, netip.AddrPortFrom(l.Addr, port)}, l.request.Peer)
	if err != nil {
		return 0, l.hideDetails(err)
	}
	return l.server.Port, nil
}

// hideDetails shortens the error for a taken RoCE port at a far end, whose advice is not for the user at the near end.
func (l *link) hideDetails(err error) error {
	if l.request.IsFar && errors.Is(err, verbs.ErrRoCEPortTaken) {
		return errno.New(unix.EADDRINUSE, "another program has UDP port 4791, which roce0 needs")
	}
	return err
}

package agent

import (
	"context"
	"errors"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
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
// A LID cannot be checked against the address of a TCP connection, so a link by LID only answers what arrives.
func (l *link) maySend() bool {
	return l.agent.stranger == nil || l.request.Peer == l.agent.stranger.From || l.ByLID
}

// boundTo is empty if no device has the address.
func (l *link) boundTo() string {
	if l.Device == "" {
		return ""
	}
	return l.BoundTo()
}

func (l *link) readRoute(ctx context.Context, seenMAC string) (host.Route, error) {
	if l.ByLID {
		return host.Route{Interface: l.Interface, RDMAMTU: l.PathMTU}, nil
	}
	r := host.ReadRoute(l.Addr, l.request.Peer, l.boundTo(), seenMAC)
	r.RDMAMTU = l.pathMTU(ctx)
	return r, nil
}

// pathMTU asks a software device anew, because its MTU follows the route.
func (l *link) pathMTU(ctx context.Context) int {
	if l.Kind != host.Software || l.Transport != verbs.RoCE {
		return l.PathMTU
	}
	path, _ := l.device.Resolve(ctx, l.Addr, netip.AddrPortFrom(l.request.Peer, anyPort)) // Without a route there is no MTU.
	return path.MTU
}

func (l *link) readCounters(_ context.Context, r CountersRequest) (c Counters, _ error) {
	if r.Medium == probe.PlainIP {
		c.ChecksumErrors = host.UDPChecksumErrors()
	} else if l.device != nil {
		c.Counters = host.ReadCounters(l.device, l.Port, r.Medium == probe.RDMA)
	}
	if r.WithLinkErrors && l.Port != 0 && len(l.Host.Devices) > 0 {
		c.LinkErrors = host.ReadLinkErrors(l.Device, l.Port, l.Transport, l.Host.Devices[0].Ports[0].Link)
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

func (l *link) serve(ctx context.Context, _ rpc.None) (none probe.Contact, err error) {
	var port uint16
	switch {
	case !l.request.IsFar || l.device == nil || l.server != nil:
		return none, errOutOfOrder
	case !l.maySend():
		return none, errNotCaller
	case l.request.Port != 0:
		port = l.request.Port + 1
	}
	l.flows.close() // They hold locked memory.
	l.server, err = l.agent.linkServers.join(ctx, probe.ServerAt(l.Endpoint, port), l.request.Peer)
	if err != nil {
		return none, l.hideDetails(err)
	}
	return l.server.Contact, nil
}

// hideDetails shortens the error for a taken RoCE port at a far end, whose advice is not for the user at the near end.
func (l *link) hideDetails(err error) error {
	if l.request.IsFar && errors.Is(err, verbs.ErrRoCEPortTaken) {
		return errno.New(unix.EADDRINUSE, "another program has UDP port 4791, which roce0 needs")
	}
	return err
}

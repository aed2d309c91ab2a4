package agent

import (
	"context"
	"errors"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/probe"
)

// maxLinkClients is how many probes the server of a link takes at once. It is room for four checks at their busiest.
const maxLinkClients = 128

// linkServers are the servers of the far ends of links. Checks of the same address share a server, because a firewall
// may open only one port. A server runs only while a check needs it, so an idle listener does not hold UDP port 4791.
type linkServers struct {
	prober  *probe.Prober
	mu      sync.Mutex
	running map[serverKey]*linkServer
}

type serverKey struct {
	device string
	addr   netip.AddrPort
}

// A linkServer takes probes only from the peers of its links.
type linkServer struct {
	*probe.Server
	key serverKey

	mu    sync.Mutex
	peers map[netip.Addr]peerCounts
}

type peerCounts struct {
	links      int
	mismatches uint64
}

func newLinkServers(prober *probe.Prober) *linkServers {
	return &linkServers{prober: prober, running: make(map[serverKey]*linkServer)}
}

// join returns a server that takes the probes of peer, until the caller calls leave.
func (all *linkServers) join(ctx context.Context, spec probe.ServerSpec, peer netip.Addr) (s *linkServer, err error) {
	key := serverKey{spec.Device, spec.Addr}
	all.mu.Lock()
	defer all.mu.Unlock()
	s = all.running[key]
	if s == nil {
		if s, err = all.start(ctx, key, spec); err != nil {
			return nil, err
		}
		all.running[key] = s
	}
	s.change(peer, func(c *peerCounts) { c.links++ })
	return s, nil
}

func (all *linkServers) start(ctx context.Context, key serverKey, spec probe.ServerSpec) (s *linkServer, err error) {
	s = &linkServer{key: key, peers: make(map[netip.Addr]peerCounts)}
	spec.MaxClients, spec.MaxSize = maxLinkClients, MaxProbeSize
	spec.Admits = func(peer netip.Addr) bool { return s.countsOf(peer).links > 0 }
	spec.OnCorruption = func(peer netip.Addr) { s.change(peer, func(c *peerCounts) { c.mismatches++ }) }
	s.Server, err = all.prober.Serve(ctx, spec)
	if errors.Is(err, unix.EADDRINUSE) { // siw keeps a port for a while after a test.
		spec.Addr = netip.AddrPortFrom(key.addr.Addr(), 0)
		s.Server, err = all.prober.Serve(ctx, spec)
	}
	return s, err
}

func (all *linkServers) leave(s *linkServer, peer netip.Addr) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if peersLeft := s.change(peer, func(c *peerCounts) { c.links-- }); peersLeft == 0 {
		s.Close()
		delete(all.running, s.key)
	}
}

// change forgets a peer that has no link any more, and returns how many peers are left.
func (s *linkServer) change(peer netip.Addr, apply func(*peerCounts)) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	counts := s.peers[peer]
	apply(&counts)
	s.peers[peer] = counts
	if counts.links == 0 {
		delete(s.peers, peer)
	}
	return len(s.peers)
}

func (s *linkServer) countsOf(peer netip.Addr) peerCounts {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.peers[peer]
}

func (s *linkServer) mismatchesOf(peer netip.Addr) uint64 { return s.countsOf(peer).mismatches }

package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/devices"
)

// A Target is the far end of a link.
type Target struct {
	Addr netip.Addr
	// Port, unless 0, is that of a listener or of a plain server.
	Port uint16
	// Source and Via may be invalid. Via is another address of the same host, for when nothing comes back from Addr.
	Source, Via netip.Addr
}

func (t Target) check() error {
	switch {
	case !isUnicast(t.Addr):
		return fmt.Errorf("%v is not the address of one host", t.Addr)
	case t.Addr.Is6() && t.Addr.IsLinkLocalUnicast() && route.MTU(t.Addr.Zone()) == 0:
		return fmt.Errorf("the link-local address %v needs an interface of this machine, as in %v%%eth0", t.Addr, t.Addr.WithZone(""))
	case !t.Source.IsValid():
	case t.Source.Is4() != t.Addr.Is4():
		return fmt.Errorf("%v and %v are not of one address family", t.Source, t.Addr)
	case !isUnicast(t.Source) || !t.Source.IsLoopback() && len(route.Owners(t.Source)) == 0:
		return fmt.Errorf("%v is not an address of this machine", t.Source)
	}
	return nil
}

// checkLimit leaves time to end the tests within 20 s.
const checkLimit = 17 * time.Second

var errOutOfTime = fmt.Errorf("the check was not over in %v", checkLimit)

// observations are all that an examination has seen.
type observations struct {
	target Target
	// noRoute is why nothing could be sent.
	noRoute error
	here    endFacts
	// there is nil without a listener. So is the second route zero.
	there  *endFacts
	routes [2]routeFacts
	contact

	ip, rdma *survey
	// flows has one or two rounds of small pings, and sizes the large ones.
	flows   []pingRound
	sizes   pingRound
	repairs []repairRound
	// spoiled counts the pings in which the listener got wrong data.
	spoiled uint64
	// failure is what cut the examination short.
	failure error
}

// contact is who has answered.
type contact struct {
	// port is the listener's, and serverPort that of whichever server the pings went to.
	port, serverPort uint16
	// tcpAnswers and udpAnswers say that those got there and back. isVia says that only Target.Via did.
	tcpAnswers, udpAnswers, isVia bool
	// isRelayed says that the two ends talk by another way, so the link has yet to show that it carries anything.
	isRelayed bool
	// hearsBack says that packets come from the tested address, though none may get there.
	hearsBack bool
	// isPlain says that the server is no listener's. isMute says that something took a connection, and said nothing.
	isPlain, isMute bool
	// rejection is the ICMP error that TCP has drawn, if any.
	rejection error
	// search has the first pings of the ports on which a plain server might be.
	search pingRound
}

type examination struct {
	observations
	local *agent
	pace  time.Duration
	// ends has the listener second, if there is one.
	ends [2]asker
}

// Link checks the link to a target. Its error is that of ctx, or says why the command cannot be carried out.
func Link(ctx context.Context, set *devices.Set, target Target) (*Report, error) {
	limited, cancel := context.WithTimeoutCause(ctx, checkLimit, errOutOfTime)
	defer cancel()
	if err := target.check(); err != nil {
		return nil, err
	}
	e := &examination{observations: observations{target: target}, local: &agent{set: set}}
	defer e.local.close()
	e.ends[out] = e.local
	e.failure = e.examine(limited)
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return e.diagnose(), nil
}

// chooseSource prefers an address of the named NIC to the route's.
func (e *examination) chooseSource(ctx context.Context) (netip.Addr, error) {
	set, to := e.local.set, netip.AddrPortFrom(e.target.Addr, 1)
	resolver := set.Software[0]
	if to.Addr().IsLoopback() { // where roce0 gives each process an address of its own
		resolver = set.Software[len(set.Software)-1]
	}
	way, err := resolver.Resolve(ctx, e.target.Source, to)
	if err != nil || e.target.Source.IsValid() || set.Default == "" || set.IsSoftware(set.Default) {
		return way.Source, err
	}
	var own []netip.Addr
	for _, d := range gatherHost(set, set.Default).Devices {
		for _, p := range d.Ports {
			own = append(own, slices.DeleteFunc(p.Addrs, func(a netip.Addr) bool { return a.Is4() != to.Addr().Is4() })...)
		}
	}
	if len(own) == 0 || slices.Contains(own, way.Source) {
		return way.Source, nil
	}
	return own[0], nil
}

func (e *examination) describeHere(ctx context.Context, source netip.Addr) error {
	a, err := e.local.ask(ctx, question{Op: opDescribe, Addr: source, Peer: e.target.Addr})
	e.here = a.Facts
	return err
}

func (e *examination) examine(ctx context.Context) error {
	source, err := e.chooseSource(ctx)
	if err != nil {
		e.noRoute, e.here = err, endFacts{Host: gatherHost(e.local.set, e.local.set.Default), IsNamed: true}
		return nil
	}
	if err := e.describeHere(ctx, source); err != nil {
		return err
	}
	ports := slices.Compact([]uint16{cmp.Or(e.target.Port, DefaultPort), DefaultPort})
	found := dial(ctx, source, e.target.Addr, ports, 1200*time.Millisecond)
	if found.conn == nil {
		e.tcpAnswers = found.hasAnswered
		if err := e.searchServer(ctx); err != nil {
			return err
		}
		if e.serverPort != 0 {
			return e.examineServer(ctx)
		}
		found = dial(ctx, source, e.target.Addr, ports, 3*time.Second)
		if found.conn == nil && found.hasConnected { // heavy loss can look like a listener that says nothing
			if again := dial(ctx, source, e.target.Addr, ports, 3*time.Second); again.conn != nil {
				found = again
			}
		}
		e.tcpAnswers, e.isMute, e.rejection = e.tcpAnswers || found.hasAnswered, found.hasConnected, found.rejection
	}
	if err := e.readRoutes(ctx); err != nil {
		return err
	}
	if found.conn == nil && !e.tcpAnswers {
		e.udpAnswers = echoes(ctx, source, netip.AddrPortFrom(e.target.Addr, ports[0]))
	}
	if found.conn == nil && !e.tcpAnswers && !e.udpAnswers && !e.isRejectedByPeer() && e.target.Via.IsValid() {
		found, e.isVia = dial(ctx, netip.Addr{}, e.target.Via, ports, 2*time.Second), true
	}
	if found.conn == nil {
		e.port = ports[0]
		return nil
	}
	defer func() { _ = found.conn.Close() }()
	e.port, e.search, e.ends[back] = found.port, nil, &remoteAgent{conn: found.conn}
	return e.examineListener(ctx)
}

// isRejectedByPeer is true of a neighbour, since no router can have sent the error, nor a failure of ARP.
func (o *observations) isRejectedByPeer() bool {
	return o.rejection != nil && o.routes[out].PeerMAC != ""
}

// readRoutes tells each end the MAC that the other has for it.
func (e *examination) readRoutes(ctx context.Context) error {
	for _, dir := range []direction{out, back, out} {
		if e.ends[dir] == nil {
			break
		}
		a, err := e.ends[dir].ask(ctx, question{Op: opRoute, SeenMAC: e.routes[1-dir].PeerMAC})
		if err != nil {
			return err
		}
		e.routes[dir] = a.Route
	}
	return nil
}

func (e *examination) pinger(port uint16) pinger {
	return pinger{device: e.local.device, source: e.here.Addr, addr: e.target.Addr, port: port, pace: e.pace}
}

// searchServer tries the user's port, or else those of the manual's krping server and of rping.
func (e *examination) searchServer(ctx context.Context) error {
	ports := []uint16{9999, 7174}
	if e.target.Port != 0 {
		ports = []uint16{e.target.Port}
	}
	if e.local.device == nil {
		return nil
	}
	for _, attempts := range []int{1, 6} { // the first may take a bad path
		var pings []ping
		for _, port := range ports {
			pings = append(pings, slices.Repeat([]ping{e.pinger(port).ping(pingSize, 2*time.Second, "count=1")}, attempts)...)
		}
		round, err := e.pinger(0).run(ctx, pings...)
		e.search = round
		if i := slices.IndexFunc(round, func(p pingResult) bool { return p.isConnected }); i >= 0 {
			e.serverPort, e.isPlain = round[i].port, true
		}
		if i := slices.IndexFunc(round, pingResult.passed); i >= 0 { // one that has timed out says nothing of the pace
			e.pace = round[i].took
		}
		if err != nil || e.serverPort != 0 || round.count(pingResult.isSilent) == 0 {
			return err
		}
	}
	return nil
}

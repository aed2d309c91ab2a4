package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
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

func (e *examination) describeHere(ctx context.Context, source netip.Addr, wanted verbs.Transport) error {
	e.local.peer = netip.Addr{}
	a, err := e.local.ask(ctx, question{Op: opDescribe, Addr: source, Peer: e.target.Addr, Transport: wanted})
	e.here = a.Facts
	return err
}

func (e *examination) examine(ctx context.Context) error {
	source, err := e.chooseSource(ctx)
	if err != nil {
		e.noRoute, e.here = err, endFacts{Host: gatherHost(e.local.set, e.local.set.Default), IsNamed: true}
		return nil
	}
	if err := e.describeHere(ctx, source, ""); err != nil {
		return err
	}
	ports := slices.Compact([]uint16{cmp.Or(e.target.Port, DefaultPort), DefaultPort})
	found := dial(ctx, source, e.target.Addr, ports, 1200*time.Millisecond)
	if found.conn == nil {
		e.tcpAnswers = found.hasAnswered
		if err := e.searchServer(ctx); err != nil || e.serverPort != 0 {
			return cmp.Or(err, e.examineServer(ctx))
		}
		found = dial(ctx, source, e.target.Addr, ports, 3*time.Second)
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
			e.serverPort, e.pace, e.isPlain = round[i].port, round[i].took, true
		}
		if err != nil || e.serverPort != 0 || round.count(pingResult.isSilent) == 0 {
			return err
		}
	}
	return nil
}

func (e *examination) examineServer(ctx context.Context) error {
	if err := e.readRoutes(ctx); err != nil {
		return err
	}
	return e.examineConnections(ctx)
}

func (e *examination) examineListener(ctx context.Context) error {
	a, err := e.ends[back].ask(ctx, question{Op: opDescribe, Addr: e.target.Addr, Peer: e.here.Addr, Transport: e.here.Transport})
	if err != nil {
		return err
	}
	e.there, e.tcpAnswers = new(a.Facts), !e.isVia
	e.there.Addr = e.target.Addr
	if e.here.IsFallback && e.there.Transport != e.here.Transport {
		err = e.describeHere(ctx, e.here.Addr, e.there.Transport)
	}
	if err = cmp.Or(err, e.readRoutes(ctx)); err != nil {
		return err
	}
	if err := e.surveyIP(ctx); err != nil || e.isVia || e.ip.isHopeless {
		return err
	}
	if e.here.Problem+e.there.Problem != "" || e.here.Transport != e.there.Transport || e.diagnose().has(PortDown, GIDMismatch, NoAddress) {
		return nil
	}
	if e.here.HasDatagrams && e.there.HasDatagrams {
		err := e.surveyRDMA(ctx)
		if errors.Is(err, errPortTaken) && e.searchServer(ctx) == nil && e.isPlain { // which may be what has the port
			return e.examineConnections(ctx)
		}
		// Connections would only fail for the same cause, and take long to.
		if err != nil || e.diagnose().has(Blocked, BadPath, Loss, Corruption) || e.rdma.hole != nil {
			return err
		}
	}
	e.local.closeFlows()
	if a, err = e.ends[back].ask(ctx, question{Op: opServe}); err != nil {
		return err
	}
	e.serverPort = a.Port
	if err := e.examineConnections(ctx); err != nil {
		return err
	}
	a, err = e.ends[back].ask(ctx, question{Op: opCounters})
	e.spoiled = a.Counters.Spoiled
	if err == nil && e.rdma == nil && e.ip.good() != 0 && !e.diagnose().has(Loss, Blocked, Corruption) { // for large packets, and for a NIC that hides its TCP
		err = e.surveyIPLoss(ctx)
	}
	return err
}

func (e *examination) allowedIP() int {
	return min(max(min(e.routes[out].PathMTU, e.routes[back].PathMTU), smallSize), largestSize)
}

func (e *examination) surveyIP(ctx context.Context) error {
	t, err := openTrack(ctx, e.ends, plainIP, largestSize)
	if err != nil {
		return err
	}
	s := surveyor{t, &survey{allowed: e.allowedIP()}}
	e.ip = s.survey
	if err := s.mapFlows(ctx, e.isVia); err != nil || e.isVia {
		e.hearsBack = err == nil && e.target.Via.Is4() == e.here.Addr.Is4() && echoes(ctx, e.here.Addr, netip.AddrPortFrom(e.target.Via, e.port))
		return err
	}
	if s.good() == 0 || s.isHopeless {
		return nil
	}
	// A router that says that a packet is too large lowers the path MTU, and is no black hole.
	if _, err := s.arrives(ctx, s.allowed, 1); err != nil {
		return err
	}
	if err := e.readRoutes(ctx); err != nil {
		return err
	}
	s.allowed = e.allowedIP()
	sizes := make([]int, s.allowed-smallSize+1)
	for i := range sizes {
		sizes[i] = smallSize + i
	}
	if err := s.findHole(ctx, sizes); err != nil {
		return err
	}
	return s.findNarrowFlows(ctx)
}

func (e *examination) surveyIPLoss(ctx context.Context) error {
	t, err := openTrack(ctx, e.ends, plainIP, largestSize)
	if err != nil {
		return err
	}
	s := surveyor{t, &survey{allowed: e.ip.allowed, hole: e.ip.hole}}
	err = s.mapFlows(ctx, false) // these have other ports than the first
	if err == nil && e.ip.narrow != [2]flowSet{} {
		err = s.findNarrowFlows(ctx)
	}
	if err == nil && s.good() != 0 && !s.isHopeless {
		err = s.measureLoss(ctx)
	}
	e.ip.loss = s.loss
	return err
}

func (e *examination) surveyRDMA(ctx context.Context) error {
	allowed := min(e.routes[out].RDMAMTU, e.routes[back].RDMAMTU)
	if !slices.Contains(rdmaSizes, allowed) {
		return errors.New("the two ends have no path MTU in common")
	}
	t, err := openTrack(ctx, e.ends, rdma, allowed)
	if err != nil {
		return err
	}
	s := surveyor{t, &survey{allowed: allowed}}
	e.rdma = s.survey
	if err := s.examineRDMA(ctx); err != nil || !e.diagnose().has(Loss) || e.ip.good() == 0 {
		return err
	}
	return e.surveyIPLoss(ctx) // which tells a bad cable from a class of traffic
}

func (e *examination) examineConnections(ctx context.Context) error {
	p := e.pinger(e.serverPort)
	flows := min(max(int(2*time.Second/p.turn()), 8), 32)
	if e.rdma != nil {
		flows = 4
	}
	if err := p.tryFlows(ctx, flows, &e.observations); err != nil {
		return err
	}
	last := e.flows[len(e.flows)-1]
	if last.count(pingResult.passed) == 0 {
		return nil
	}
	if last.allPassed() && !e.diagnose().has(MTUBlackHole, BadPath) {
		if err := p.trySizes(ctx, &e.observations); err != nil {
			return err
		}
	}
	if e.rdma != nil {
		return nil
	}
	return e.measureRepairs(ctx, p, max(e.largestPing(), pingSize))
}

// largestPing is the largest size that has passed, or 0.
func (o *observations) largestPing() (size int) {
	for _, p := range o.sizes {
		if p.pings > 0 {
			size = max(size, p.size)
		}
	}
	return size
}

package doctor

// The experiments on a link whose far end has been found, in the order that suits what each has shown.

import (
	"context"
	"errors"
	"net/netip"
	"slices"
)

func (e *examination) examineServer(ctx context.Context) error {
	if err := e.readRoutes(ctx); err != nil {
		return err
	}
	return e.examineConnections(ctx)
}

func (e *examination) examineListener(ctx context.Context) error {
	describe := question{Op: opDescribe, Addr: e.target.Addr, Peer: e.here.Addr}
	if e.local.set.IsSoftware(e.here.Device) {
		describe.Software = e.here.Device
	}
	a, err := e.ends[back].ask(ctx, describe)
	if err != nil {
		return err
	}
	e.there, e.tcpAnswers = new(a.Facts), !e.isVia
	e.there.Addr = e.target.Addr
	if err := e.readRoutes(ctx); err != nil {
		return err
	}
	if e.isRelayed && slices.ContainsFunc(e.routes[:], routeFacts.isUnplugged) {
		return nil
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
		if err != nil || e.diagnose().has(Blocked, BadPath, Loss, Corruption) || e.rdma.good() == 0 || e.rdma.hole != nil {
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
	flows := 32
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

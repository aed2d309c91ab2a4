package doctor

// This file carries out the steps of the plan. A step only stores what it has seen.

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

func (c *check) take(ctx context.Context, s step) error {
	return map[step]func(context.Context) error{
		readRoutes: c.readRoutes, mapIP: c.mapIP, testDatagrams: c.testDatagrams, usePlainServer: c.usePlainServer,
		startServer: c.startServer, smallPings: c.smallPings, largePings: c.largePings,
		countRetransmissions: c.countRetransmissions, readMismatches: c.readMismatches, measureIPLoss: c.measureIPLoss,
		comparePaths: c.comparePaths, readLinkErrors: c.readLinkErrors,
	}[s](ctx)
}

// readRoutes tells each end the MAC address that the other end has for it, so the near end is asked twice.
func (c *check) readRoutes(ctx context.Context) (err error) {
	for _, dir := range []direction{out, back, out} {
		if c.agents[dir] == nil {
			break
		}
		route, err := call(ctx, c.agents[dir], agent.ReadRoute, c.routes[dir.reverse()].PeerMAC)
		if err != nil {
			return err
		}
		c.routes[dir] = route
	}
	return nil
}

// allowedIP is the largest IP packet that both ends would send.
func (r *results) allowedIP() int {
	return min(max(min(r.routes[out].PathMTU, r.routes[back].PathMTU), probe.SmallestPacket), probe.LargestPacket)
}

func (c *check) openFlows(ctx context.Context, medium probe.Medium, largest int, class host.Class) (*flowSet, error) {
	return openFlowSet(ctx, c.agents,
		probe.FlowSpec{Medium: medium, Largest: largest, Count: probe.FlowCount, Depth: probe.FlowDepth, Class: class})
}

// mapIP uses the default class, so that plain IP shows whether a fault is that of one class.
func (c *check) mapIP(ctx context.Context) error {
	flows, err := c.openFlows(ctx, probe.PlainIP, probe.LargestPacket, host.Class{})
	if err != nil {
		return err
	}
	c.ip = &lossTest{allowed: c.allowedIP()}
	t := lossTester{flows: flows, lossTest: c.ip}
	if err := t.mapFlows(ctx, c.isVia); err != nil {
		return err
	}
	if c.isVia {
		c.hearsBack = c.target.Via.Is4() == c.here.Addr.Is4() && echoes(ctx, c.here.Addr, netip.AddrPortFrom(c.target.Via, c.port))
		return nil
	}
	if t.good() == 0 || t.lossTooHigh {
		return nil
	}
	// A router that reports a packet as too large lowers the path MTU, and is no black hole.
	if _, err := t.arrives(ctx, t.allowed, 1); err != nil {
		return err
	}
	if err := c.readRoutes(ctx); err != nil {
		return err
	}
	t.allowed = c.allowedIP()
	sizes := make([]int, t.allowed-probe.SmallestPacket+1)
	for i := range sizes {
		sizes[i] = probe.SmallestPacket + i
	}
	if err := t.findHole(ctx, sizes); err != nil {
		return err
	}
	return t.findNarrowFlows(ctx)
}

func (c *check) measureIPLoss(ctx context.Context) error {
	flows, err := c.openFlows(ctx, probe.PlainIP, probe.LargestPacket, host.Class{})
	if err != nil {
		return err
	}
	t := lossTester{flows: flows, lossTest: &lossTest{allowed: c.ip.allowed, hole: c.ip.hole}}
	err = t.mapFlows(ctx, false) // These flows have other ports than those of mapIP.
	if err == nil && c.ip.narrow != [2]probe.FlowMask{} {
		err = t.findNarrowFlows(ctx)
	}
	if err == nil && t.good() != 0 && !t.lossTooHigh {
		err = t.measureLoss(ctx)
	}
	c.ip.rounds, c.ip.fullSizeSent = t.rounds, t.fullSizeSent
	return err
}

func (c *check) testDatagrams(ctx context.Context) error {
	allowed := min(c.routes[out].RDMAMTU, c.routes[back].RDMAMTU)
	if !slices.Contains(probe.PathMTUs(), allowed) {
		return errors.New("the two ends have no path MTU in common")
	}
	flows, err := c.openFlows(ctx, probe.RDMA, allowed, c.class().Class)
	if errors.Is(err, errAtFarEnd) && errors.Is(err, unix.EADDRINUSE) {
		c.portTaken = err
		return nil
	} else if err != nil {
		return err
	}
	c.rdma = &lossTest{allowed: allowed}
	return lossTester{flows: flows, lossTest: c.rdma}.testRDMA(ctx, !c.class().IsOptional)
}

// usePlainServer is for a far end whose RoCE port is taken. The program that has the port may be a server that answers pings.
func (c *check) usePlainServer(ctx context.Context) error {
	if c.searchServer(ctx) != nil || !c.isPlain {
		return c.portTaken
	}
	return nil
}

func (c *check) startServer(ctx context.Context) error {
	server, err := call(ctx, c.agents[back], agent.ServeLink, rpc.None{})
	c.serverPort, c.mailbox = server.Addr.Port(), server.Mailbox
	return err
}

func (c *check) readLinkErrors(ctx context.Context) error {
	for dir := range c.ends() {
		counters, err := call(ctx, c.agents[dir], agent.ReadCounters, agent.CountersRequest{WithLinkErrors: true})
		if err != nil {
			return err
		}
		c.linkErrors[dir] = counters.LinkErrors
	}
	return nil
}

func (c *check) readMismatches(ctx context.Context) error {
	counters, err := call(ctx, c.agents[back], agent.ReadCounters, agent.CountersRequest{})
	c.serverMismatches = counters.DataMismatches
	return err
}

package fabric

// This file has the agents trace the flows of a chart.

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/topology"
	"github.com/krpingd/krpingd/verbs"
)

// traceRail leaves the chart without a graph if all endpoints are in one subnet.
func (r *run) traceRail(ctx context.Context, c *chart) {
	var subnets []netip.Prefix
	for _, e := range c.ends {
		subnets = append(subnets, e.Addrs[0])
	}
	var traces []topology.Trace
	names, isLookedUp := make(map[netip.Addr]string), make(map[netip.Addr]bool)
	for round := 0; round < mostRounds && ctx.Err() == nil && (round == 0 || !c.isCovered()); round++ {
		added := c.nextBundles(round)
		if added == nil {
			return
		}
		r.traceBundles(ctx, c.rail, added)
		var unnamed []netip.Addr
		for f := range flowsOf(added) {
			traces = append(traces, topology.Trace{From: c.index[f.from()], To: c.index[f.to()], Hops: f.hops, IsReached: f.isReached})
			for _, hop := range f.hops {
				if !isLookedUp[hop] {
					isLookedUp[hop], unnamed = true, append(unnamed, hop)
				}
			}
		}
		maps.Copy(names, r.cluster.Names(ctx, unnamed))
		c.Graph, c.isTraced = topology.FromTraces(subnets, traces, names), true
		c.bundles = slices.DeleteFunc(append(c.bundles, added...), func(b *bundle) bool { return !c.areApart(b.pair[0], b.pair[1]) })
		c.follow(c.bundles)
	}
}

// traceBundles fills in the hops of the flows. A host that cannot trace leaves its flows without hops.
func (r *run) traceBundles(ctx context.Context, rail *rail, bundles []*bundle) {
	// tracersAtOnce keeps a large cluster from flooding the processors of its switches.
	const tracersAtOnce = 64
	if rail.load == nil { // The loads show a progress of their own.
		r.Progress("tracing paths in "+rail.name, 0, 0)
	}
	leaving := make(map[*endpoint][][]flow)
	for _, b := range bundles {
		for direction, e := range b.pair {
			leaving[e] = append(leaving[e], b.flows[direction])
		}
	}
	var tracers errgroup.Group
	tracers.SetLimit(tracersAtOnce)
	for e, targets := range leaving {
		tracers.Go(func() error {
			for some := range slices.Chunk(targets, probe.MaxTracedFlows/probe.FlowCount) {
				r.traceFrom(ctx, e, some)
			}
			return nil
		})
	}
	_ = tracers.Wait() // None returns an error.
}

func (r *run) traceFrom(ctx context.Context, e *endpoint, targets [][]flow) {
	spec := probe.TraceSpec{From: e.Addr(), BoundTo: e.BoundTo(), Class: e.rail.class.Class}
	for _, flows := range targets {
		const roceHeaders, ipHeaders = 32, 48
		peer := flows[0].to()
		target := probe.TraceTarget{To: peer.Addr()}
		target.Size = min(min(e.packetSize(), peer.packetSize())+roceHeaders, min(e.MTU, peer.MTU, probe.LargestPacket)-ipHeaders)
		for _, f := range flows {
			ports := probe.FlowPorts{Source: f.port(), Destination: probe.RoCEPort}
			if e.Transport == verbs.IWARP { // Its flows are plain UDP, between equal ports.
				ports.Destination = ports.Source
			}
			target.Flows = append(target.Flows, ports)
		}
		spec.Targets = append(spec.Targets, target)
	}
	traced, err := r.cluster.Trace(ctx, e.host.name, spec)
	if err != nil {
		return
	}
	for i, one := range traced[:min(len(traced), len(targets))] {
		for number, hops := range one.Paths[:min(len(one.Paths), len(targets[i]))] {
			targets[i][number].hops, targets[i][number].isReached = hops, one.IsReached
			targets[i][number].isNarrow = slices.Contains(one.Narrow, number) && e.Transport == verbs.RoCE
		}
		targets[i][0].bundle.narrowAt[targets[i][0].direction] = one.NarrowAt
	}
}

func (r *run) addBundles(ctx context.Context, c *chart, bundles []*bundle) {
	if c.isTraced && bundles != nil {
		r.traceBundles(ctx, c.rail, bundles)
	}
	c.follow(bundles)
	c.bundles = append(c.bundles, bundles...)
}

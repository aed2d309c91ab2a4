package fabric

// This file says who sends to whom in each pattern.

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/locate"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// A stream is the traffic from one port to another in one round.
type stream struct {
	from, to *port
	strands  []*strand
	// gbps is what the receiver has counted. seconds is 0 if the receiver could not be read.
	gbps, seconds float64
}

// A strand is one probe of a stream. flow is nil unless its path is known. gbps is what the sender has had acknowledged.
type strand struct {
	spec probe.Spec
	flow *flow
	gbps float64
	agent.StreamReading
}

func (s *stream) crossesLeaves() bool { return pair{s.from.endpoint, s.to.endpoint}.crossesLeaves() }

// A loadPlan is what the planning of one round leaves for the next.
type loadPlan struct {
	streams []*stream
	rounds  map[report.Pattern]int
	// matchings has the bisections whose flows have been traced, for that many ports. They are reused, to spare the switches.
	matchings    [][]*stream
	matchedPorts int
	// lastPartner is each port's receiver in the latest bisection.
	lastPartner map[*port]*port
	// incasts counts the times that each port has been the receiver.
	incasts map[*port]int
}

func newLoadPlan() loadPlan {
	return loadPlan{rounds: make(map[report.Pattern]int), lastPartner: make(map[*port]*port), incasts: make(map[*port]int)}
}

const (
	// mostInIncast is one receiver and its senders, and mostPartners is how many ports one port sends to in alltoall.
	mostInIncast, mostPartners = 64, 16
	// keptMatchings is enough to give each port several partners.
	keptMatchings = 4
	// loadTimeout is how long a probe under load may go without an answer.
	loadTimeout = 5 * time.Second
)

func (l *loadedRail) plan(ctx context.Context, pattern report.Pattern) {
	ports := l.livePorts()
	if len(ports) < 2 {
		return
	}
	switch pattern {
	case report.Bisection:
		l.streams = l.planBisection(ctx, ports)
	case report.Incast:
		l.streams = l.planIncast(ports)
	case report.AllToAll:
		l.streams = l.planAllToAll(ports)
	}
	for _, s := range l.streams {
		for _, one := range s.strands {
			if l.run.LoadsGPUs {
				one.spec.Memory.GPU = s.from.withGPU().GPU
			}
		}
	}
	l.rounds[pattern]++
	l.narrowToTrial(pattern)
}

// newStream makes one of so many streams that share a port. Together they have enough QPs to fill the port, on several paths.
func newStream(from, to *port, sharing int) *stream {
	qps, depth := leastNICQPs, softwareDepth
	if from.Kind == host.NIC || from.leaf != to.leaf {
		qps = agent.MaxProbeQPs
	}
	spec := probe.Spec{Path: probe.PathTo(to.server, from.Endpoint, from.rail.class.Class)}
	if from.Kind == host.NIC {
		depth, spec.AckTimeout = nicDepth, nicAckTimeout
	}
	// Sends are used because the receiver sees each of them arrive.
	spec.Kind, spec.Op, spec.Size, spec.Timeout = krping.Bandwidth, verbs.OpSend, agent.MaxProbeSize, loadTimeout
	spec.QPs, spec.Depth = max(qps/sharing, 1), depth
	return &stream{from: from, to: to, strands: []*strand{{spec: spec}}}
}

// shuffledByLeaf keeps the ports of each leaf together, and those of each host.
func (l *loadedRail) shuffledByLeaf(ports []*port) []*port {
	leafRanks, hostRanks := make(map[string]uint64), make(map[*node]uint64)
	for _, p := range ports {
		leafRanks[p.leaf], hostRanks[p.host] = l.random.Uint64(), l.random.Uint64()
	}
	return slices.SortedStableFunc(slices.Values(ports), func(a, b *port) int {
		return cmp.Or(cmp.Compare(leafRanks[a.leaf], leafRanks[b.leaf]), cmp.Compare(hostRanks[a.host], hostRanks[b.host]))
	})
}

// match has each port send to the port that is half of the list away, which is at another leaf unless one leaf has most ports.
// With an even number of ports, the two send to each other. Of several orders it takes the one that repeats the last round least.
func (l *loadedRail) match(ports []*port) (streams []*stream) {
	const tries = 8
	var best []*port
	n, fewest := len(ports), 0
	for range tries {
		order, repeats := l.shuffledByLeaf(ports), 0
		for i, from := range order {
			if to, last := order[(i+n/2)%n], l.lastPartner[from]; last == to {
				repeats += 2
			} else if last != nil && last.leaf == to.leaf {
				repeats++
			}
		}
		if best == nil || repeats < fewest {
			best, fewest = order, repeats
		}
	}
	for i, from := range best {
		if to := best[(i+n/2)%n]; to.host != from.host {
			streams, l.lastPartner[from] = append(streams, newStream(from, to, 1)), to
		}
	}
	return streams
}

func (l *loadedRail) planBisection(ctx context.Context, ports []*port) []*stream {
	// A suspect needs new paths, or it could be blamed for a collision that is only repeated.
	isStale := func(s *stream) bool { return !s.from.isUp() || s.from.isCutOff() }
	if l.matchedPorts != len(ports) || l.hasLongSuspect() || len(l.matchings) > 0 && slices.ContainsFunc(l.matchings[0], isStale) {
		l.matchings, l.matchedPorts = nil, len(ports)
	}
	if len(l.matchings) == keptMatchings {
		streams := l.matchings[l.rounds[report.Bisection]%keptMatchings]
		for _, s := range streams {
			s.seconds = 0
		}
		return streams
	}
	streams := l.match(ports)
	if l.chart != nil && l.transport() != verbs.IWARP && ports[0].Transport != verbs.IWARP {
		l.choosePaths(ctx, streams)
		if l.chart.isTraced {
			l.matchings = append(l.matchings, streams)
		}
	}
	return streams
}

// choosePaths gives each stream between two leaves the flows that keep all links most evenly loaded.
func (l *loadedRail) choosePaths(ctx context.Context, streams []*stream) {
	const candidatesPerUplink = 16
	c, bundles := l.chart, make(map[pair]*bundle)
	var added []*bundle
	for _, s := range streams {
		key := pair{s.from.endpoint, s.to.endpoint}.key()
		if bundles[key] != nil || !c.joins(key) {
			continue
		}
		width := 1 // On InfiniBand, the path depends only on the destination.
		if c.isTraced {
			width = min(candidatesPerUplink*max(c.UplinkCount(c.index[key[0]]), 1), probe.FlowCount)
		}
		bundles[key] = c.newBundle(key, width)
		added = append(added, bundles[key])
	}
	if c.isTraced {
		l.run.traceBundles(ctx, l.rail, added)
	}
	c.follow(added)
	uses := make(map[locate.Part]int)
	for _, s := range streams {
		if b := bundles[pair{s.from.endpoint, s.to.endpoint}.key()]; b != nil {
			s.takeFlows(c, b.flows[slices.Index(b.pair[:], s.from.endpoint)], uses)
		}
	}
}

// joins reports whether both endpoints are on the chart, at different leaves.
func (c *chart) joins(p pair) bool {
	_, hasFirst := c.index[p[0]]
	_, hasSecond := c.index[p[1]]
	return hasFirst && hasSecond && c.areApart(p[0], p[1])
}

func (c *chart) linksOf(f *flow) (links []locate.Part) {
	for _, crossing := range f.crossings {
		if c.isLink(crossing.Part) {
			links = append(links, crossing.Part)
		}
	}
	return links
}

// takeFlows leaves the stream as it is if no path is known. uses counts the flows that each link has been given.
func (s *stream) takeFlows(c *chart, flows []flow, uses map[locate.Part]int) {
	var known []*flow
	for i := range flows {
		if flows[i].isCertain {
			known = append(known, &flows[i])
		}
	}
	if known == nil {
		return
	}
	if !c.isTraced {
		s.strands[0].flow = known[0]
		return
	}
	costOf := func(f *flow) (cost int) {
		for _, link := range c.linksOf(f) {
			cost += uses[link] * uses[link]
		}
		return cost
	}
	spec, count := s.strands[0].spec, c.UplinkCount(c.index[s.from.endpoint])
	if count > 0 && count < agent.MaxProbeQPs { // Each uplink gets as many flows as there is room for.
		count *= agent.MaxProbeQPs / count
	}
	s.strands = nil
	for range min(max(count, 1), agent.MaxProbeQPs, len(known)) {
		best := slices.MinFunc(known, func(a, b *flow) int { return costOf(a) - costOf(b) })
		known = slices.DeleteFunc(known, func(f *flow) bool { return f == best })
		for _, link := range c.linksOf(best) {
			uses[link]++
		}
		spec.QPs, spec.SourcePort = 1, best.port()
		s.strands = append(s.strands, &strand{spec: spec, flow: best})
	}
}

// planIncast deals the ports into groups, so that each group has ports of many leaves. The receiver of a group is a
// suspect if there is one, and otherwise a port that has had the fewest turns.
func (l *loadedRail) planIncast(ports []*port) (streams []*stream) {
	groups := make([][]*port, (len(ports)+mostInIncast-1)/mostInIncast)
	for i, p := range ports {
		groups[i%len(groups)] = append(groups[i%len(groups)], p)
	}
	suspects := l.suspectReceivers()
	rank := func(p *port) int {
		if suspects[p] {
			return -1
		}
		return l.incasts[p]
	}
	for _, group := range groups {
		l.random.Shuffle(len(group), func(i, j int) { group[i], group[j] = group[j], group[i] })
		to := slices.MinFunc(group, func(a, b *port) int { return rank(a) - rank(b) })
		l.incasts[to]++
		for _, from := range group {
			if from.host != to.host {
				streams = append(streams, newStream(from, to, len(group)-1))
			}
		}
	}
	return streams
}

// planAllToAll gives each port the same number of partners. In a large rail they are a sample, from the other leaves if possible.
func (l *loadedRail) planAllToAll(ports []*port) (streams []*stream) {
	order, n, nearest := l.shuffledByLeaf(ports), len(ports), 1
	if _, largestLeaf := commonest(ports, func(p *port) string { return p.leaf }); n-2*largestLeaf+1 >= mostPartners {
		nearest = max(largestLeaf, 1)
	}
	shifts := l.random.Perm(n - 2*nearest + 1)
	shifts = shifts[:min(len(shifts), mostPartners)]
	for _, shift := range shifts {
		for i, from := range order {
			if to := order[(i+nearest+shift)%n]; to.host != from.host {
				streams = append(streams, newStream(from, to, len(shifts)))
			}
		}
	}
	return streams
}

package fabric

// This file learns the switches of a rail, and chooses flows until every link between them has several.

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"iter"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/internal/locate"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/topology"
	"github.com/krpingd/krpingd/verbs"
)

// A chart is the switches of a rail, with flows between its leaves.
type chart struct {
	*topology.Graph
	rail    *rail
	options *Options
	// ends has the endpoints in the order in which the graph knows them.
	ends     []*endpoint
	index    map[*endpoint]int
	bundles  []*bundle
	isTraced bool
	random   *rand.Rand
	// isPaired has the pairs that have a bundle.
	isPaired map[pair]bool
	// ports counts the source ports that the bundles have taken.
	ports int
}

// A bundle is flows between two endpoints. Their source ports follow each other, and are the same at both ends.
type bundle struct {
	pair
	firstPort uint16
	// flows has first those from pair[0].
	flows [2][]flow
	// retests counts the careful counts of its loss, and corrupted the packets that arrived changed in them.
	retests, corrupted int
	// failures counts the connections on its flows that have failed.
	failures int
	// narrowAt has, for each direction, a router that has reported a full-size packet as too large.
	narrowAt [2]netip.Addr
}

// A flow is one direction of one source port.
type flow struct {
	bundle            *bundle
	direction, number int
	hops              []netip.Addr
	// isNarrow says that a router has reported a full-size packet of the flow as too large.
	isReached, isNarrow bool
	// isCertain says that its whole path is known.
	isCertain bool
	crossings []locate.Crossing
	// screened is counted beside other traffic, and careful at a gentle rate.
	screened, careful doctor.FlowCount
	speed             flowSpeed
}

func (f *flow) from() *endpoint { return f.bundle.pair[f.direction] }
func (f *flow) to() *endpoint   { return f.bundle.pair[1-f.direction] }
func (f *flow) port() uint16    { return f.bundle.firstPort + uint16(f.number) }

// crosses is true of a part that the flow probably passes through.
func (f *flow) crosses(part locate.Part) bool { return locate.ChanceOf(f.crossings, part) >= 0.5 }

func flowsOf(bundles []*bundle) iter.Seq[*flow] {
	return func(yield func(*flow) bool) {
		for _, b := range bundles {
			for _, flows := range b.flows {
				for i := range flows {
					if !yield(&flows[i]) {
						return
					}
				}
			}
		}
	}
}

func (c *chart) newBundle(p pair, width int) *bundle {
	const room = math.MaxUint16 - probe.FlowCount - probe.FirstChosenPort
	b := &bundle{pair: p, firstPort: uint16(probe.FirstChosenPort + c.ports%room)}
	c.ports, c.isPaired[p.key()] = c.ports+width, true
	for direction := range b.flows {
		b.flows[direction] = make([]flow, width)
		for number := range width {
			b.flows[direction][number] = flow{bundle: b, direction: direction, number: number}
		}
	}
	return b
}

func (c *chart) isInfiniBand() bool { return c.ends[0].Transport == verbs.InfiniBand }

// areApart goes by the subnets until there is a graph.
func (c *chart) areApart(a, b *endpoint) bool {
	if c.Graph == nil {
		return a.host != b.host && !a.Addrs[0].Contains(b.Addr()) && !b.Addrs[0].Contains(a.Addr())
	}
	return a.host != b.host && c.AreApart(c.index[a], c.index[b])
}

// randomPairs gives each endpoint a partner at another leaf, and a new partner if it can. An endpoint has several only if it must.
func (c *chart) randomPairs() (pairs []pair) {
	const mostWaiting = 16
	var waiting []*endpoint
	for _, i := range c.random.Perm(len(c.ends)) {
		e, first := c.ends[i], max(len(waiting)-mostWaiting, 0)
		if j := slices.IndexFunc(waiting[first:], func(other *endpoint) bool { return c.isNew(pair{e, other}) }); j >= 0 {
			pairs, waiting = append(pairs, pair{waiting[first+j], e}), slices.Delete(waiting, first+j, first+j+1)
		} else {
			waiting = append(waiting, e)
		}
	}
	for _, e := range waiting {
		if partner := c.partnerFor(e); partner != nil {
			pairs = append(pairs, pair{e, partner})
		}
	}
	return pairs
}

func (c *chart) isNew(p pair) bool { return c.areApart(p[0], p[1]) && !c.isPaired[p.key()] }

// partnerFor returns nil if it soon finds none. That is so if nearly all endpoints are at one leaf.
func (c *chart) partnerFor(e *endpoint) (partner *endpoint) {
	const mostTries = 32
	for range mostTries {
		other := c.ends[c.random.IntN(len(c.ends))]
		if c.isNew(pair{e, other}) {
			return other
		} else if c.areApart(e, other) {
			partner = other
		}
	}
	return partner
}

// follow works out the parts that the flows of some bundles pass through.
func (c *chart) follow(bundles []*bundle) {
	for f := range flowsOf(bundles) {
		from, to := c.index[f.from()], c.index[f.to()]
		var path topology.Path
		if c.isTraced {
			path = c.Follow(from, to, f.hops)
		} else {
			path = c.Route(from, to, f.to().LID)
		}
		f.isCertain, f.crossings = path.IsCertain(), c.Crossings(from, to, path)
	}
}

// isLink is true of one direction of a cable between switches.
func (c *chart) isLink(id locate.Part) bool {
	part := c.Part(id)
	return part.Kind == topology.SwitchLink && part.Direction != topology.Both
}

// flowCounts returns how many flows probably cross each part.
func (c *chart) flowCounts() []int {
	counts := make([]int, c.PartCount())
	for f := range flowsOf(c.bundles) {
		for _, crossing := range f.crossings {
			counts[crossing.Part] += int(math.Round(float64(crossing.Chance)))
		}
	}
	return counts
}

const (
	// flowsPerLink is enough to tell a link from the others on its flows' paths. If the rarest link has that many,
	// it is also unlikely that some link has not been seen at all.
	flowsPerLink = 4
	// flowsPerLeaf is for a leaf whose uplinks cannot be traced. It meets each of 16 uplinks in 99 of 100 runs.
	flowsPerLeaf = 120
)

func (c *chart) isCovered() bool {
	counts, covered := c.flowCounts(), 0
	for id, count := range counts {
		if c.isLink(locate.Part(id)) && count >= flowsPerLink {
			covered++
		} else if c.Part(locate.Part(id)).Kind == topology.Uplinks && count < flowsPerLeaf && c.LinkCount() == 0 {
			return false
		}
	}
	return covered >= c.LinkCount()
}

// chartOf returns nil unless the rail's healthy endpoints are known to have several leaves.
func (r *run) chartOf(ctx context.Context, rail *rail) *chart {
	c := &chart{rail: rail, options: &r.Options, index: make(map[*endpoint]int), isPaired: make(map[pair]bool)}
	c.random = rand.New(rand.NewPCG(1, uint64(rail.surveys)))
	var slurmLeaves []string
	for _, e := range rail.endpoints {
		if e.isUp() && e.group == nil {
			c.index[e], c.ends = len(c.ends), append(c.ends, e)
			slurmLeaves = append(slurmLeaves, cmp.Or(r.Topology.LeafOf(e.host.name), e.host.SlurmLeaf))
		}
	}
	if len(c.ends) < 2 || rail.isCable {
		return nil
	}
	if c.isInfiniBand() {
		c.Graph = r.Topology.InfiniBand(portGUIDs(c.ends))
	} else {
		r.traceRail(ctx, c)
	}
	if c.Graph == nil || c.LeafCount() < 2 {
		c.Graph, c.bundles, c.isTraced = topology.FromLeafNames(slurmLeaves), nil, false
	}
	if c.LeafCount() < 2 || ctx.Err() != nil {
		return nil
	}
	if c.isTraced {
		c.NameLeaves(slurmLeaves)
	} else {
		c.chooseWithoutTraces()
	}
	c.nameAll()
	return c
}

func portGUIDs(ends []*endpoint) (guids []uint64) {
	for _, e := range ends {
		gid := e.Local.GID.Addr.As16()
		guids = append(guids, binary.BigEndian.Uint64(gid[8:]))
	}
	return guids
}

// checkTopology refuses the output of ibnetdiscover unless it has most ports of some rail.
func (r *model) checkTopology() error {
	if !r.Topology.HasInfiniBand() || r.endpoints == nil {
		return nil
	}
	for _, rail := range r.rails {
		leaves := r.Topology.InfiniBand(portGUIDs(rail.endpoints)).Leaves
		if known := slices.DeleteFunc(leaves, func(leaf int) bool { return leaf == topology.Unknown }); 2*len(known) > len(rail.endpoints) {
			return nil
		}
	}
	return errors.New("the topology describes another cluster: the output of ibnetdiscover lacks the GUIDs of most of these hosts' ports")
}

const unnamedLeaf = "the leaf of "

// nameAll describes a leaf that has no name by its hosts, and makes every name safe to print.
func (c *chart) nameAll() {
	members := make(map[int][]*endpoint)
	for i, leaf := range c.Leaves {
		members[leaf] = append(members[leaf], c.ends[i])
	}
	for i := range c.Switches {
		s := &c.Switches[i]
		s.Name = escape.Line(cmp.Or(s.Name, unnamedLeaf+hostlist.Compress(hostNames(members[i]))))
		for _, e := range members[i] {
			e.leaf = s.Name
		}
	}
}

// The first flows give each endpoint firstPartners. Each further round adds one partner, with twice as many flows.
const firstPartners, firstWidth, mostRounds = 3, 8, 6

func (c *chart) nextBundles(round int) (bundles []*bundle) {
	partners := 1
	if round == 0 {
		partners = firstPartners
	}
	for range partners {
		for _, p := range c.randomPairs() {
			bundles = append(bundles, c.newBundle(p, min(firstWidth<<round, probe.FlowCount)))
		}
	}
	return bundles
}

// chooseWithoutTraces varies the partner on InfiniBand, where the path depends only on the destination.
func (c *chart) chooseWithoutTraces() {
	const partnersWithoutRoutes, mostPartners = 8, 128
	for round := 0; !c.isInfiniBand() && round < mostRounds && (round == 0 || !c.isCovered()); round++ {
		added := c.nextBundles(round)
		c.follow(added)
		c.bundles = append(c.bundles, added...)
	}
	counts, isTaken := make(map[locate.Part]int), make(map[pair]bool)
	for round := 0; c.isInfiniBand() && round < mostPartners && (round < partnersWithoutRoutes || c.HasRoutes() && !c.isCovered()); round++ {
		for _, p := range c.randomPairs() {
			added, isNeeded := []*bundle{c.newBundle(p, 1)}, round < partnersWithoutRoutes
			c.follow(added)
			for f := range flowsOf(added) {
				for _, crossing := range f.crossings {
					if !isTaken[p.key()] && c.isLink(crossing.Part) {
						isNeeded = isNeeded || counts[crossing.Part] < flowsPerLink
						counts[crossing.Part]++
					}
				}
			}
			if isNeeded && !isTaken[p.key()] {
				isTaken[p.key()], c.bundles = true, append(c.bundles, added...)
			}
		}
	}
}

package doctor

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
)

// maxSentBytes is several times what one check sends.
const maxSentBytes = 256 << 20

// An agent is one end of one check. It trusts no question, since a listener's come from the network.
type agent struct {
	set *devices.Set
	// name, unless empty, stands for the host's own.
	name string
	// listener is nil at the asker. Otherwise askedAt and askedFrom are the ends of the TCP connection.
	listener           *Listener
	askedAt, askedFrom netip.Addr

	facts  endFacts
	device verbs.Device
	peer   netip.Addr
	server *server

	flows     flows
	isJoined  bool
	largest   int
	train     uint32
	tally     tally
	sentBytes int
}

var (
	errOutOfOrder = errors.New("that question is out of order")
	errNotAsker   = errors.New("the listener sends only to the address that asks")
)

func (a *agent) ask(ctx context.Context, q question) (reply answer, err error) {
	if a.peer.IsValid() == (q.Op == opDescribe) {
		return reply, errOutOfOrder
	}
	switch q.Op {
	case opDescribe:
		err = a.describe(q)
		reply.Facts = a.facts
	case opRoute:
		reply.Route = a.gatherRoute(ctx, q.SeenMAC)
	case opOpen:
		reply.Flows, err = a.open(q.Medium, q.Largest)
	case opJoin:
		err = a.join(q.Flows)
	case opExchange:
		err = a.exchange(ctx, q.Train, q.Burst)
		reply.Tally = a.tally
	case opCounters:
		reply.Counters = a.readCounters(q.Medium, q.Port)
	case opServe:
		reply.Port, err = a.serve(ctx)
	default:
		err = errors.New("the listener does not know that question: upgrade it")
	}
	return reply, err
}

func (a *agent) describe(q question) error {
	addr, peer := q.Addr, q.Peer
	if a.listener != nil { // whose own interface a link-local address needs, and not the asker's
		addr, peer = addr.WithZone(a.askedAt.Zone()), peer.WithZone(a.askedFrom.Zone())
	}
	switch {
	case !isUnicast(addr) || !isUnicast(peer) || addr.Is4() != peer.Is4():
		return errors.New("the two addresses must be unicast, and of one family")
	case a.listener != nil && addr != a.askedAt && len(route.Owners(addr)) == 0:
		return errors.New("the listener's host does not have that address: is there a NAT on the way?")
	}
	a.peer = peer
	a.facts, a.device = chooseDevice(followCaller(a.set, q.Software, addr, peer), addr)
	a.facts.Host.Name = cmp.Or(a.name, a.facts.Host.Name)
	return nil
}

func isUnicast(addr netip.Addr) bool {
	return addr.IsValid() && !addr.IsUnspecified() && !addr.IsMulticast() && !addr.Is4In6()
}

// maySend is true of a peer that has shown, by TCP's handshake, that it has its address.
func (a *agent) maySend() bool { return a.listener == nil || a.peer == a.askedFrom }

func (a *agent) open(m medium, largest int) (addrs flowAddrs, err error) {
	a.closeFlows()
	switch {
	case m == plainIP && largest >= smallSize && largest <= largestSize:
		var port uint16
		if a.listener != nil {
			port = a.listener.port
		}
		a.flows, err = newUDPFlows(netip.AddrPortFrom(a.facts.Addr, port), a.peer)
	case m == rdma && !a.maySend():
		err = errNotAsker
	case m == rdma && a.facts.HasDatagrams && slices.Contains(rdmaSizes, largest):
		local, peer := a.datagramPath()
		a.flows, err = newDatagramFlows(a.device, local, peer, largest)
	default:
		err = errors.New("there are no such flows")
	}
	if m == rdma && a.listener != nil && errors.Is(err, unix.EADDRINUSE) {
		return addrs, errPortTaken
	} else if err != nil {
		return addrs, err
	}
	a.largest = largest
	return a.flows.addrs(), nil
}

func (a *agent) datagramPath() (local verbs.LocalPath, peer netip.Addr) {
	port := a.facts.port()
	local.Port = max(port.Number, 1)
	if a.facts.Transport == verbs.InfiniBand {
		return local, netip.Addr{}
	}
	local.GID.Addr = a.facts.Addr
	for i, gid := range port.GIDs {
		if i == 0 || gid.Type == roceV2 {
			local.GID = verbs.GID(gid)
		}
	}
	return local, a.peer
}

func (a *agent) join(peer flowAddrs) error {
	if a.flows == nil || a.isJoined {
		return errOutOfOrder
	}
	err := a.flows.join(peer)
	if err != nil {
		a.closeFlows()
	}
	a.isJoined = err == nil
	return err
}

func (a *agent) exchange(ctx context.Context, train uint32, b burst) error {
	if !a.isJoined {
		return errOutOfOrder
	}
	if train != a.train {
		a.train, a.tally = train, tally{}
	}
	err := a.flows.receive(func(flow int, payload []byte) { a.tally.add(train, flow, payload) })
	if err != nil || b.Count == 0 {
		return err
	}
	if err := b.check(a.largest); err != nil {
		return err
	}
	a.sentBytes += b.bytes()
	switch {
	case !a.maySend():
		return errNotAsker
	case a.sentBytes > maxSentBytes:
		return errors.New("that is more than one check may send")
	}
	return a.flows.send(ctx, train, b)
}

func (a *agent) serve(ctx context.Context) (port uint16, err error) {
	switch {
	case a.listener == nil || a.device == nil || a.server != nil:
		return 0, errOutOfOrder
	case !a.maySend():
		return 0, errNotAsker
	}
	a.closeFlows() // which hold locked memory
	if a.server, err = a.listener.servers.join(ctx, a.device, netip.AddrPortFrom(a.facts.Addr, a.listener.serverPort()), a.peer); err != nil {
		return 0, err
	}
	return a.server.port, nil
}

func (a *agent) closeFlows() {
	if a.flows != nil {
		a.flows.close()
	}
	a.flows, a.isJoined = nil, false
}

func (a *agent) close() {
	a.closeFlows()
	if a.server != nil {
		a.listener.servers.leave(a.server, a.peer)
	}
}

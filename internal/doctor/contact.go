package doctor

// This file finds the far end of a link that is in no cluster: a listener, a plain server, or nothing.

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// firstDial is long enough for TCP to send its SYN a second time. It makes one connection, because the port may be a plain server's.
func firstDial() effort { return effort{limit: 1200 * time.Millisecond, connections: 1} }

// laterDial allows for a link that loses most packets. Such loss can look like a listener that says nothing.
func laterDial() effort { return effort{limit: 3 * time.Second, connections: 10} }

// viaDial is for the far host's other address, whose network is expected to work.
func viaDial() effort { return effort{limit: 2 * time.Second, connections: 1} }

const (
	searchTimeout = 2 * time.Second
	// searchFlows is how many connections look for a server after one has had no answer, as it may on a bad path.
	searchFlows = 6
	// These are the ports of the manual's krping server, and of rping.
	krpingPort, rpingPort = 9999, 7174
)

// contact is who has answered.
type contact struct {
	// port is the listener's. serverPort is that of whichever server the pings go to.
	port, serverPort uint16
	// mailbox is that of the server, if the link is checked without IP.
	mailbox verbs.QPAddress
	// tcpAnswers and udpAnswers say that such packets got there and back. isVia says that only Target.Via has answered.
	tcpAnswers, udpAnswers, isVia bool
	// isInCluster says that the agents are reached by other means, so the link has yet to show that it carries anything.
	isInCluster bool
	// hearsBack says that packets come from the tested address, although none may get there.
	hearsBack bool
	// isPlain says that the server is not a listener's. isMute says that something took a connection and sent no hello.
	isPlain, isMute bool
	// rejection is the ICMP error that TCP has drawn, if any.
	rejection error
	// search has the first pings of the ports on which a plain server might be.
	search pingRound
}

// isRejectedByPeer is true only of a neighbour, because then neither a router nor a failure of ARP can have caused the error.
func (r *results) isRejectedByPeer() bool { return r.rejection != nil && r.routes[out].PeerMAC != "" }

func (c *check) findAndExamine(ctx context.Context) error {
	if err := c.openNear(ctx); err != nil || c.here.NoRoute != "" || c.here.LIDPorts != nil {
		return err
	}
	far := agent.LinkRequest{LIDPort: c.lidPort, IsOnlyPort: c.here.PortCount == 1}
	if c.here.Host.SoftwareTransport != "" {
		far.Device = c.here.Device
	}
	if c.agents[back] != nil {
		far.Port = c.target.Port
		return c.examineWith(ctx, far)
	}
	ports := slices.Compact([]uint16{cmp.Or(c.target.Port, DefaultPort), DefaultPort})
	found := dial(ctx, c.origin(), c.target.Addr, ports, firstDial())
	if found.conn == nil {
		c.tcpAnswers = found.hasAnswered
		if err := c.searchServer(ctx); err != nil {
			return err
		}
		if c.isPlain {
			return c.followPlan(ctx)
		}
		var err error
		found, err = c.dialHarder(ctx, ports)
		if err != nil || found.conn == nil {
			c.port = ports[0]
			return err
		}
	}
	defer found.conn.Close()
	c.port, c.search, c.agents[back] = found.port, nil, &remote{caller: found.conn, isListener: true}
	return c.examineWith(ctx, far)
}

// origin returns where the connection to the listener starts.
func (r *results) origin() origin {
	switch {
	case r.here.ByLID:
		return origin{addr: r.target.Source}
	case r.here.Device == "":
		return origin{addr: r.here.Addr}
	}
	return origin{addr: r.here.Addr, boundTo: r.here.BoundTo()}
}

// dialHarder looks for a listener again, and then finds out what else gets through to the far host.
func (c *check) dialHarder(ctx context.Context, ports []uint16) (dialOutcome, error) {
	source, addr := c.origin(), c.target.Addr
	found := dial(ctx, source, addr, ports, laterDial())
	c.tcpAnswers, c.isMute, c.rejection = c.tcpAnswers || found.hasAnswered, found.hasConnected, found.rejection
	if found.conn != nil {
		return found, nil
	}
	if err := c.readRoutes(ctx); err != nil || c.tcpAnswers {
		return found, err
	}
	c.udpAnswers = echoes(ctx, source.addr, netip.AddrPortFrom(addr, ports[0]))
	if !c.udpAnswers && !c.isRejectedByPeer() && c.target.Via.IsValid() {
		found, c.isVia = dial(ctx, origin{}, c.target.Via, ports, viaDial()), true
	}
	return found, nil
}

// searchServer looks for a plain server on the user's port, or else on the usual ports.
func (c *check) searchServer(ctx context.Context) error {
	if c.here.Device == "" || c.here.ByLID {
		return nil
	}
	ports := []uint16{krpingPort, rpingPort}
	if c.target.Port != 0 {
		ports = []uint16{c.target.Port}
	}
	for _, flows := range []int{1, searchFlows} {
		var specs []probe.Spec
		for _, port := range ports {
			specs = append(specs, slices.Repeat([]probe.Spec{c.ping(port, smallPing, 1, searchTimeout)}, flows)...)
		}
		round, err := c.runPings(ctx, specs)
		c.search = round
		if i := slices.IndexFunc(round, func(p pingResult) bool { return p.IsConnected }); i >= 0 {
			c.serverPort, c.isPlain = round[i].port, true
		}
		if i := slices.IndexFunc(round, pingResult.Passed); i >= 0 {
			c.firstPingTook = round[i].Took
		}
		if err != nil || c.isPlain || round.count(pingResult.isSilent) == 0 {
			return err
		}
	}
	return nil
}

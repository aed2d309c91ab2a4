package agent

import (
	"errors"
	"net/netip"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// A Stranger is a caller that has come to a doctor's listener from the network.
type Stranger struct {
	// At and From are the two ends of its TCP connection. The handshake has shown that the caller has the address From.
	At, From netip.Addr
	// Port is the listener's.
	Port uint16
	// OnLink is told the address of this host whose link the caller checks.
	OnLink func(addr netip.Addr)
}

// A Reception makes the agents of one listener, which share their servers.
type Reception struct{ linkServers *linkServers }

// NewReception returns the reception of a listener.
func NewReception(prober *probe.Prober) Reception { return Reception{newLinkServers(prober)} }

// Admit returns an agent that can only be the far end of one link, and that sends only to the stranger's own address.
// The caller must call Close.
func (r Reception) Admit(stranger Stranger) *Agent {
	return &Agent{prober: r.linkServers.prober, linkServers: r.linkServers, stranger: &stranger, links: make(map[int]*link)}
}

// restrict returns the request that a stranger may make in the place of r.
func (s *Stranger) restrict(r LinkRequest, set *devices.Set) (LinkRequest, error) {
	if r.LIDPort != "" {
		return LinkRequest{LIDPort: r.LIDPort, Peer: r.Peer, IsFar: true}, nil
	}
	// A link-local address needs an interface of this host, and not one of the caller's.
	allowed := LinkRequest{Addr: r.Addr.WithZone(s.At.Zone()), Peer: r.Peer.WithZone(s.From.Zone()), IsFar: true, Port: s.Port}
	if err := checkAddresses(allowed); err != nil {
		return r, err
	}
	if allowed.Addr != s.At && len(route.Owners(allowed.Addr)) == 0 {
		return r, errors.New("the listener's host does not have that address: is there a NAT on the path?")
	}
	if set.Default == "" && set.IsSoftware(r.Device) && !isTakenByNIC(set, r.Device, allowed) {
		allowed.Device = r.Device
	}
	return allowed, nil
}

// isTakenByNIC reports whether a RoCE NIC would take the packets of another host's roce0 before this host's roce0 saw them.
func isTakenByNIC(set *devices.Set, software string, r LinkRequest) bool {
	if software != devices.SoftwareRoCE || r.Peer.IsLoopback() || len(route.Owners(r.Peer)) > 0 {
		return false
	}
	snapshot := host.TakePorts(set)
	e, _ := snapshot.EndpointAt(r.Addr)
	return e.Transport == verbs.RoCE
}

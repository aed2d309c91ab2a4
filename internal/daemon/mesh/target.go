package mesh

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/probe/bylid"
	"github.com/krpingd/krpingd/verbs"
)

// A target describes one probe.
type target struct {
	labels
	link
	about
}

// labels name the series of a watch. class is empty for the first class.
type labels struct {
	peer, device, class string
	// isLong says that the probe makes long Reads.
	isLong bool
}

func (l labels) port() string {
	if l.class == "" {
		return l.device
	}
	return l.device + " in the class " + l.class
}

// A link is where the packets of a probe go. If it changes, the probe must connect again.
type link struct {
	deviceName   string
	transport    verbs.Transport
	source, addr netip.Addr
	inClass      host.Class
	// If isByLID is set, the connection takes the route byLID, and source and addr are GIDs.
	isByLID bool
	byLID   bylid.Route
	// problem says why there is no addr.
	problem string
}

// about has the facts that only describe a probe.
type about struct {
	// seat is the entry by which the peer was chosen, and rank is its place after this node in the ring, from 0.
	seat string
	rank int
	// host is the peer's name. peerDevice is empty unless the peer has told its ports.
	host, peerDevice string
	// portAddr is the first address of the peer's port, if the peer has told it.
	portAddr netip.Addr
	// rail is the subnet that the two ports share, or else the name of this node's port.
	rail                   string
	leavesBy               string
	isOptional, isSoftware bool
}

func (l link) path(port uint16) probe.Path {
	path := probe.Path{Device: l.deviceName, From: l.source, To: netip.AddrPortFrom(l.addr, port), Class: l.inClass}
	if l.isByLID {
		path.ByLID = &l.byLID
		if level := l.inClass.Get(host.SL); level != nil {
			path.ByLID.Local.ServiceLevel = int(*level)
		}
	}
	return path
}

// address identifies the peer's port among all its watchers.
func (t target) address() string {
	if !t.addr.IsValid() {
		return t.peer
	}
	return cmp.Or(t.portAddr, t.addr).String()
}

// doctorArgs returns the arguments with which krpingd doctor, on this node, checks the link of the probe.
func (t target) doctorArgs() string {
	to := t.addr.String()
	if t.isByLID || !t.addr.IsValid() { // The doctor finds such a port through the listener at the host's listed address.
		to = hostOf(t.seat)
	}
	return fmt.Sprintf("--device %s%s %s", t.deviceName, t.inClass.Flag(), to)
}

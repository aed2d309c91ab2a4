package krping

// What a client and a server do alike on their way to a connection.

import (
	"net/netip"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/pingstep"
	"github.com/krpingd/krpingd/verbs"
)

// locate turns the command's address into one that is ready to use, and chooses its device.
func (r *run) locate() (netip.AddrPort, verbs.Device, error) {
	c, network := r.config, "ip"
	if c.ipv6Only || c.role == Client && c.source.Is6() {
		network = "ip6"
	}
	addr, err := inet.LookUp(r.stop, network, c.host, c.Timeout)
	if err != nil {
		return netip.AddrPort{}, nil, pingstep.Mark(pingstep.LookUp, err)
	}
	served := addr
	if c.role == Client && c.source.IsValid() && !addr.IsLoopback() {
		served = c.source
	}
	device, err := r.env.Device(c.device, served)
	if err == nil {
		device, err = r.faults.Open(device)
	}
	return netip.AddrPortFrom(addr, uint16(c.port)), device, err
}

func (r *run) connParams(privateData []byte) verbs.ConnParams {
	return verbs.ConnParams{PrivateData: privateData, IRD: 1, ORD: 1, TOS: uint8(r.config.tos), CRC: r.config.crc}
}

// noteEstablished takes the request that a server has accepted, or nil.
func (r *run) noteEstablished(conn verbs.ConnInfo, peer peerKind, request verbs.Request) {
	c := r.config
	if c.validate && peer == foreignPeer && c.kind() == WriteLatency {
		c.validate = false
		r.log.print("validate is off: wlat can check only the data of a krpingd peer, since another's may still be arriving")
	}
	r.progress.update(func(s *Status) {
		s.Connected, s.Local, s.Peer, s.Validate = true, conn.Local, conn.Remote, c.validate
	})
	r.log.traceEvent(established, request)
	r.log.trace("ESTABLISHED")
}

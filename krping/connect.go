package krping

// What a client and a server do alike on their way to a connection.

import (
	"net/netip"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/pingstep"
	"github.com/krpingd/krpingd/verbs"
	"golang.org/x/sys/unix"
)

// lookUp returns the addresses that the command's host stands for, the usual one first.
func (r *run) lookUp() ([]netip.Addr, error) {
	c, network := r.config, "ip"
	if c.ipv6Only || c.role == Client && c.source.Is6() {
		network = "ip6"
	}
	addrs, err := inet.LookUpEach(r.stop, network, c.host, c.Timeout)
	return addrs, pingstep.Mark(pingstep.LookUp, err)
}

// deviceFor chooses the device on which to listen at addr, or to reach it.
func (r *run) deviceFor(addr netip.Addr) (verbs.Device, error) {
	c := r.config
	if c.role == Client && c.source.IsValid() && !addr.IsLoopback() {
		addr = c.source
	}
	device, err := r.env.Device(c.device, addr)
	if err != nil {
		return nil, err
	}
	if name := device.Info().Name; c.device != "" && name != c.device {
		return nil, errno.Errorf(unix.ENODEV, "the command says dev=%s, but the program's Env.Device gave %s", c.device, name)
	}
	return device, nil
}

// open readies the device that deviceFor chooses.
func (r *run) open(addr netip.Addr) (verbs.Device, error) {
	device, err := r.deviceFor(addr)
	if err != nil {
		return nil, err
	}
	return r.faults.Open(device)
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

package krping

// What a client and a server do alike on their way to a connection.

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
)

// lookUp returns the addresses that the command's host stands for, the usual one first.
func (r *run) lookUp() ([]netip.Addr, error) {
	c, network := r.config, "ip"
	if c.ipv6Only || c.role == Client && c.source.Is6() {
		network = "ip6"
	}
	addrs, err := inet.LookUpEach(r.stop, network, c.host, c.Timeout)
	return addrs, atStep(StepLookUp, err)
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
	switch info := device.Info(); {
	case c.device != "" && info.Name != c.device:
		return nil, errno.Errorf(unix.ENODEV, "the command says dev=%s, but the program's Env.Device gave %s", c.device, info.Name)
	case r.kernelDevice != "" && info.Provider != kernelProvider:
		return nil, errno.Errorf(unix.ENODEV, "device %s has gone, and %s would not test it", r.kernelDevice, info.Name)
	}
	return device, nil
}

const kernelProvider = "ibverbs"

// open readies the device that deviceFor chooses.
func (r *run) open(addr netip.Addr) (verbs.Device, error) {
	device, err := r.deviceFor(addr)
	if err != nil {
		return nil, err
	}
	if info := device.Info(); info.Provider == kernelProvider {
		r.kernelDevice = info.Name
	}
	return r.faults.Open(device)
}

// modeOn checks that the device can do the test.
func (r *run) modeOn(device verbs.Device) (MemMode, error) {
	info := device.Info()
	mode, err := r.config.modeOn(info)
	if err != nil {
		return "", err
	}
	r.progress.update(func(s *Status) { s.Device, s.MemMode = info.Name, mode })
	if mode == FastReg {
		r.log.trace(fmt.Sprintf("Fastreg supported - device_cap_flags %#x", uint32(info.Features)))
	}
	return mode, nil
}

func (e *endpoint) connParams(privateData []byte) verbs.ConnParams {
	c, reads := e.config, 1
	if c.op == verbs.OpRead {
		reads = e.memory.info.Limits.Reads
	}
	params := verbs.ConnParams{
		PrivateData: privateData, IRD: reads, ORD: reads, TOS: c.tos, ServiceLevel: c.serviceLevel, AckTimeout: c.ackTimeout,
		MTU: c.mtu, CRC: c.crc,
	}
	if c.sourcePort != 0 {
		params.SourcePort = c.sourcePort + uint16(e.index)
	}
	return params
}

// noteEstablished takes the request that a server has accepted, or nil.
func (r *run) noteEstablished(conn verbs.ConnInfo, peer peerKind, request verbs.Request) {
	c := r.config
	if c.validate && peer == foreignPeer && c.kind() == WriteLatency {
		c.validate = false
		r.log.print("validate is off: wlat can check only the data of a krpingd peer, since another's may still be arriving")
	}
	r.progress.update(func(s *Status) {
		s.Connected, s.Local, s.Peer, s.Validate = true, conn.Local, conn.Remote, c.checksData()
		s.Path = conn.Path
	})
	r.log.traceEvent(established, request)
	r.log.trace("ESTABLISHED")
}

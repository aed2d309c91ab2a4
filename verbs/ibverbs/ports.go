//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

func (d *device) queryPort(number int) (attr C.struct_ibv_port_attr, err error) {
	if err := d.acquire(); err != nil {
		return attr, err
	}
	defer d.usage.Release()
	if err := codeError(C.krp_query_port(d.context, C.uint8_t(number), &attr)); err != nil {
		return attr, fmt.Errorf("cannot query port %d of %s: %w", number, d.info.Name, err)
	}
	return attr, nil
}

func stateOf(attr *C.struct_ibv_port_attr) string {
	return cmp.Or(map[uint32]string{C.IBV_PORT_ACTIVE: "active", C.IBV_PORT_INIT: "init", C.IBV_PORT_ARMED: "armed"}[attr.state], "down")
}

// checkPort returns an ENETDOWN with the cure, unless the port is active.
func (d *device) checkPort(number int) error {
	attr, err := d.queryPort(number)
	state := stateOf(&attr)
	if err != nil || state == "active" {
		return err
	}
	cure := "check its cable, and bring its network interface up"
	if state != "down" {
		cure = "the fabric needs a subnet manager, such as opensm"
	}
	return errno.Errorf(unix.ENETDOWN, "port %d of %s is %s: %s", number, d.info.Name, state, cure)
}

// checkAnyPort begins at port 1, since a switchdev NIC has hundreds, and the first is its uplink.
func (d *device) checkAnyPort() error {
	first := d.checkPort(1)
	for number := 2; first != nil && number <= d.ports; number++ {
		if d.checkPort(number) == nil {
			return nil
		}
	}
	return first
}

// checkAnyAddress also gives an ENODEV with the cure for a device that the connection manager cannot use.
func (d *device) checkAnyAddress() error {
	if err := d.checkAnyPort(); err != nil {
		return err
	}
	for _, local := range localAddrs() {
		if server, _ := d.provider.probe(local.addr); server == d && !local.addr.IsLinkLocalUnicast() {
			return nil
		}
	}
	cure := "give its network interface one"
	if d.info.Transport == verbs.InfiniBand {
		cure = "load ib_ipoib, and give its IPoIB interface one"
	}
	return errno.Errorf(unix.ENODEV, "%s has no IP address: %s", d.info.Name, cure)
}

func (d *device) Ports() ([]verbs.Port, error) {
	ports := make([]verbs.Port, d.ports)
	for i := range ports {
		attr, err := d.queryPort(i + 1)
		if err != nil {
			return nil, err
		}
		ports[i] = verbs.Port{Number: i + 1, State: stateOf(&attr), MTU: d.mtuOf(&attr), Gbps: d.gbpsOf(i+1, &attr), GIDs: d.gidsOf(i+1, &attr)}
		if d.info.Transport == verbs.InfiniBand {
			ports[i].LID = int(attr.lid)
		}
	}
	for _, local := range localAddrs() {
		if server, number := d.provider.probe(local.addr); server == d {
			ports[number-1].Addrs = append(ports[number-1].Addrs, local.addr)
		}
	}
	return ports, nil
}

type localAddr struct {
	addr   netip.Addr
	subnet netip.Prefix
}

func localAddrs() (all []localAddr) {
	interfaces, _ := net.Interfaces()
	for _, iface := range interfaces {
		addrs, _ := iface.Addrs()
		for _, withMask := range addrs {
			prefix, err := netip.ParsePrefix(withMask.String())
			if err != nil {
				continue
			}
			addr := prefix.Addr()
			if addr.IsLinkLocalUnicast() {
				addr = addr.WithZone(iface.Name)
			}
			all = append(all, localAddr{addr: addr, subnet: prefix})
		}
	}
	return all
}

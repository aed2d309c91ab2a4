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

func (d *device) portState(number int) (string, error) {
	if err := d.acquire(); err != nil {
		return "", err
	}
	defer d.usage.Release()
	var attr C.struct_ibv_port_attr
	if err := codeError(C.krp_query_port(d.context, C.uint8_t(number), &attr)); err != nil {
		return "", fmt.Errorf("cannot query port %d of %s: %w", number, d.info.Name, err)
	}
	state := map[uint32]string{C.IBV_PORT_ACTIVE: "active", C.IBV_PORT_INIT: "init", C.IBV_PORT_ARMED: "armed"}[attr.state]
	return cmp.Or(state, "down"), nil
}

// checkPort returns an ENETDOWN with the cure, unless the port is active.
func (d *device) checkPort(number int) error {
	state, err := d.portState(number)
	if err != nil || state == "active" {
		return err
	}
	cure := "check its cable, and bring its network interface up"
	if state != "down" {
		cure = "the fabric needs a subnet manager, such as opensm"
	}
	return errno.Errorf(unix.ENETDOWN, "port %d of %s is %s: %s", number, d.info.Name, state, cure)
}

func (d *device) checkAnyPort() (err error) {
	for number := d.ports; number > 0; number-- {
		if err = d.checkPort(number); err == nil {
			break
		}
	}
	return err
}

func (d *device) Ports() ([]verbs.Port, error) {
	ports := make([]verbs.Port, d.ports)
	for i := range ports {
		state, err := d.portState(i + 1)
		if err != nil {
			return nil, err
		}
		ports[i] = verbs.Port{Number: i + 1, State: state}
	}
	for _, addr := range localAddrs() {
		if server, number := d.provider.probe(addr); server == d {
			ports[number-1].Addrs = append(ports[number-1].Addrs, addr)
		}
	}
	return ports, nil
}

func localAddrs() (all []netip.Addr) {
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
			all = append(all, addr)
		}
	}
	return all
}
